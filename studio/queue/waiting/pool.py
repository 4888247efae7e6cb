"""A dispatcher's waiting workers: it starts those that are needed, gives them jobs, dismisses the rest."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from ...hardware import detect
from ...home import Home
from ...protocol.job_folder import MARK, TIED, JobFolder
from ...protocol.specs import Libraries
from ...protocol.waiting import BaseLoading, Order, WaitingFolder
from ...store.tables import Chat, Job, PlanJob, Run
from ...units import GIB
from .. import devices, launcher, states
from ..launcher import LocalLauncher, Worker
from . import needs, register
from .needs import Need, PlannedTraining

# Set to 0, every job gets a new process.
SETTING = "TUNELOFT_WAITING_WORKERS"
# The studio's first page comes before any import.
QUIET_START_SECONDS = 1.5
# With less RAM free, none is started; with less than half of it, all leave.
SPARE_RAM_BYTES = 3 * GIB
# What importing may take of a device that has a job.
IMPORT_BYTES = 2 * GIB
# With fewer cores, an import would slow a job down.
SPARE_CORES = 4
REST_SECONDS = 60
SECONDS_TO_DIE = 10

log = logging.getLogger(__name__)


@dataclass
class _Member:
    worker: Worker
    place: WaitingFolder
    libraries: Libraries
    card: str | None
    # All that it was started with: libraries read it as they are imported.
    environment: dict[str, str]
    free_before: int
    # The run that its base was loaded for.
    training: PlannedTraining | None = None
    job_id: str | None = None
    kept_until: float = 0
    listing: register.Listing | None = None

    @property
    def device(self) -> str:
        return self.card if self.card and self.libraries == "unsloth" else devices.CPU


class WorkerPool:
    """Every method but `close` is for the dispatcher's turn."""

    def __init__(self, home: Home) -> None:
        self.launcher, self._home = LocalLauncher(home), home
        self._members: list[_Member] = []
        self._unloadable: set[BaseLoading] = set()
        self._rests_until: dict[Libraries, float] = {}
        self._made_at = time.monotonic()

    @property
    def is_on(self) -> bool:
        return os.environ.get(SETTING) != "0" and bool(launcher.waiting_command())

    def take_stock(self, jobs: Sequence[Job]) -> None:
        """Of those that have done their job, or have gone. Another dispatcher may have seen the job end."""
        at_work = {job.id: job.pid for job in jobs if job.launched_at}
        for member in list(self._members):
            is_alive = self.launcher.is_alive(member.worker)
            if member.job_id is None:
                if not is_alive:
                    self._mourn(member)
            elif at_work.get(member.job_id, 0) not in (None, member.worker.pid):
                was_killed = self.launcher.is_at_work(
                    member.worker, JobFolder(self._home.jobs / member.job_id)
                )
                member.job_id, member.kept_until = None, time.time() + needs.SECONDS_AFTER_A_JOB
                if was_killed or not (is_alive and member.environment):
                    self._dismiss(member)
        # Another dispatcher may have given their cards away before they were listed.
        taken = {card for job in jobs if not self._is_ending(job) for card in job.cards or ()}
        for member in self._idle():
            if member.training and member.card in taken:
                self._dismiss(member)
        if self._idle() and detect.cpu().free_bytes < SPARE_RAM_BYTES // 2:
            self.give_up("RAM is short")

    def give_up(self, reason: object) -> None:
        log.warning(f"No workers will wait for {REST_SECONDS} s, so jobs start slowly: {reason}.")
        self._rests_until = dict.fromkeys(get_args(Libraries), time.monotonic() + REST_SECONDS)
        self.close()

    def card_ready_for(self, job: Job) -> str | None:
        need = needs.of_job(self._home, job) if self._members else None
        return member.card if need and (member := self._best_for(need, self._idle())) else None

    def launch(self, job: Job, folder: JobFolder) -> Worker:
        """Hand the job to a waiting worker, or else to a new one. Those in its way leave first."""
        mask, tied = devices.in_sight_of(job), isinstance(job, Chat)
        need = needs.of_job(self._home, job) if self.is_on else None
        is_there = [one for one in self._idle() if one.card is None or self._mask_suits(one, job)]
        member = self._best_for(need, is_there) if need else None
        if member and member.training and not isinstance(job, Run):
            member = None
        self._clear(job.cards or (), sparing=member)
        if need is None or (member is None and need.libraries == "torch"):
            return self.launcher.launch(folder, mask, states.ranks_of(job), tied)
        self._note(job)
        changes = {**mask, MARK: str(folder.path), TIED: "1" if tied else None}
        order = Order(kind="job", folder=folder.path, environment=changes)
        try:
            member = member or self._start(need, job.cards[0] if job.cards else None)
            (member.place.path / "listing.json").unlink(missing_ok=True)
            folder.taken_by.write_text(str(member.place.path))
            folder.log.touch()
            self.launcher.order(member.worker, order)
        except OSError as error:
            log.warning(f"No waiting worker could take a job ({error}), so it gets a new one.")
            if member:
                self._dismiss(member)
            return self.launcher.launch(folder, mask, None, tied)
        member.job_id, member.training, member.listing = job.id, need.training, None
        return member.worker

    def tend(self, jobs: Sequence[Job], ours: Sequence[Job], for_people: bool) -> None:
        """`for_people` is for a server, which also gets ready for what they may ask next."""
        if not self.is_on:
            return
        wanted = list(needs.of_queue(self._home, ours))
        if for_people:
            if any(self._is_ending(job) for job in jobs):
                register.note(self._home, "result")
            wanted += needs.of_people(self._home)
        most_pressing = {need.libraries: need for need in reversed(wanted)}
        staying: dict[int, float | None] = {}
        for need in (need for need in wanted if most_pressing[need.libraries] is need):
            if member := self._meet(need, jobs):
                is_only_kept = member.training and not need.is_soon
                staying[member.worker.pid] = member.kept_until if is_only_kept else need.until
        for member in self._idle():
            if member.worker.pid in staying:
                self._list(member, staying[member.worker.pid])
            elif time.time() < member.kept_until and not self._has_double(member, staying):
                self._list(member, staying.setdefault(member.worker.pid, member.kept_until))
            else:
                self._dismiss(member)

    def let_go(self, worker: Worker) -> None:
        """It takes no further job. Asked to stop, it may hear that only after the present one."""
        for member in self._members:
            if member.worker == worker:
                member.environment = {}

    def close(self) -> None:
        """Those that have a job finish it, and then leave."""
        for member in list(self._members):
            if member.job_id is None:
                self._dismiss(member)
            elif member.libraries != "torch":  # Those never stay, and the playground's would leave at once.
                self.launcher.untie(member.worker)
                self.let_go(member.worker)

    def _idle(self) -> list[_Member]:
        return [member for member in self._members if member.job_id is None]

    def _mourn(self, member: _Member) -> None:
        with suppress(OSError, IndexError):
            last = member.place.log.read_text(errors="replace").splitlines()[-1]
            log.warning(f"A waiting worker has gone, so the next job may start slowly. It last said: {last}")
        if member.training and member.place.readiness().doing == "loading":
            self._unloadable.add(member.training.base)
        self._rests_until[member.libraries] = time.monotonic() + REST_SECONDS
        self._dismiss(member)

    def _meet(self, need: Need, jobs: Sequence[Job]) -> _Member | None:
        idle = [
            one for one in self._idle() if need.is_soon or not one.training or time.time() < one.kept_until
        ]
        member = self._best_for(need, idle)
        if member is None and not self._will_be_met(need) and self._may_start(need, jobs):
            if need.libraries == "data":
                member = self._start(need, None)
            elif card := self._card_for(need, jobs):
                if need.libraries == "unsloth" and card in devices.unheld(jobs):
                    self._clear([card])
                member = self._start(need, card)
        if member and need.training and not member.training:
            self._load(member, need.training, jobs)
        return member

    def _suits(self, member: _Member, need: Need) -> bool:
        if member.libraries != need.libraries or not member.environment:
            return False
        if member.training and need.training and member.training.base != need.training.base:
            return False
        # Until a run's plan is known, the settings of the last one are the best guess.
        planned = need.training or member.training
        return member.environment == self._environment(member.card, planned.settings if planned else {})

    def _best_for(self, need: Need, members: Sequence[_Member]) -> _Member | None:
        suitable = (member for member in members if self._suits(member, need))
        alive = (member for member in suitable if self.launcher.is_alive(member.worker))
        return max(alive, key=lambda member: member.training is not None, default=None)

    def _mask_suits(self, member: _Member, job: Job) -> bool:
        if job.cards:
            return job.cards == [member.card]
        # An export beside a job only copies files, and hides the cards from its check.
        return job.stage == "export_now" or member.card == devices.CPU

    def _will_be_met(self, need: Need) -> bool:
        """By a worker that stays after its job."""
        return any(
            self._suits(one, need) and (one.training.keeps_its_base if one.training else one.card is None)
            for one in self._members
            if one.job_id
        )

    def _may_start(self, need: Need, jobs: Sequence[Job]) -> bool:
        now, processor = time.monotonic(), detect.cpu()
        if now < self._rests_until.get(need.libraries, 0) or processor.free_bytes < SPARE_RAM_BYTES:
            return False
        if need.until is None:
            return True
        if now - self._made_at < QUIET_START_SECONDS:
            return False
        if (processor.cores or 1) > SPARE_CORES and devices.CPU not in devices.pool():
            return True
        is_busy = any(isinstance(job, Run) or states.on_this_device(job) for job in jobs)
        is_importing = any(one.place.readiness().doing == "importing" for one in self._idle())
        return need.training is not None or not (is_importing or is_busy)

    def _card_for(self, need: Need, jobs: Sequence[Job]) -> str | None:
        unheld = devices.unheld(jobs)
        if unheld or need.libraries == "torch":
            # Without Unsloth, an import takes nothing of a card.
            return next(iter(unheld or devices.pool()))
        if need.until and not need.training:
            return None
        for job in jobs:
            for card in job.cards or ():
                if (not isinstance(job, Run) or self._is_ending(job)) and self._room(
                    card, job
                ) > IMPORT_BYTES:
                    return card
        return None

    def _load(self, member: _Member, training: PlannedTraining, jobs: Sequence[Job]) -> None:
        # A plan that is being made reads the free memory.
        if training.base in self._unloadable or any(
            job.stage == "prepare" and job.launched_at for job in jobs
        ):
            return
        assert member.card
        if holder := next((job for job in jobs if member.card in (job.cards or ())), None):
            peak = training.prepared.plan.execution.peak_bytes
            if not self._is_ending(holder) or self._room(member.card, holder) < peak:
                return
        if training.is_downloaded:
            member.free_before, member.training = self._free_on(member.card), training
            self.launcher.order(member.worker, Order(kind="load", folder=training.folder.path))

    def _is_ending(self, job: Job) -> bool:
        """Its steps are done, and it is at its verdict."""
        is_training = isinstance(job, Run) and job.stage == "train" and job.cards
        return bool(is_training) and JobFolder(self._home.jobs / job.id).result.exists()

    def _room(self, card: str, holder: Job) -> int:
        """What the holder cannot come to need."""
        if isinstance(holder, Run) and holder.prepared:
            execution = holder.prepared.plan.execution
            return self._free_on(card) - execution.peak_bytes + execution.memory.get("Model", 0)
        return self._free_on(card)

    def _free_on(self, card: str) -> int:
        return devices.free_for_jobs(self._home).get(card, 0)

    def _environment(self, card: str | None, settings: Mapping[str, str]) -> dict[str, str]:
        mask = devices.mask_for([card]) if card else {}
        return launcher.environment(self._home, {**mask, **settings, MARK: None, TIED: None})

    def _start(self, need: Need, card: str | None) -> _Member:
        self._sweep()
        place = WaitingFolder(register.folder_of(self._home) / f"worker-{secrets.token_hex(4)}")
        environment = self._environment(card, need.training.settings if need.training else {})
        free_before = self._free_on(card) if card else 0
        place.path.mkdir(parents=True)
        worker = self.launcher.start_waiting(place, need.libraries, environment)
        self._members.append(_Member(worker, place, need.libraries, card, environment, free_before))
        return self._members[-1]

    def _sweep(self) -> None:
        """The folders of workers that left with their studio."""
        ours = {member.place.path for member in self._members}
        for path in set(register.folder_of(self._home).glob("worker-*")) - ours:
            if not self.launcher.find(JobFolder(path)):
                shutil.rmtree(path, ignore_errors=True)

    def _note(self, job: Job) -> None:
        register.note(self._home, "visit")
        if isinstance(job, PlanJob):
            register.expect_run(self._home, job.id)
        elif isinstance(job, Run) and job.stage == "train":
            register.forget(self._home, "review")
            register.forget(self._home, "wizard")

    def _list(self, member: _Member, leaves_at: float | None) -> None:
        listing = register.Listing(
            worker=member.worker,
            libraries=member.libraries,
            device=member.device,
            model=member.training.prepared.model.name if member.training else None,
            free_before=member.free_before,
            leaves_at=leaves_at,
        )
        if listing != member.listing:
            member.place.write("listing", listing)
            member.listing = listing

    def _has_double(self, member: _Member, staying: Mapping[int, object]) -> bool:
        others = (one for one in self._members if one.worker.pid in staying)
        return any((one.libraries, one.card) == (member.libraries, member.card) for one in others)

    def _clear(self, cards: Sequence[str], sparing: _Member | None = None) -> None:
        """Those that hold memory on these devices leave, whichever dispatcher's they are."""

        def is_in_the_way(libraries: Libraries, device: str, has_base: bool) -> bool:
            return libraries == "unsloth" and device in cards and (has_base or device != devices.CPU)

        leaving = []
        for member in self._idle():
            if member is not sparing and is_in_the_way(
                member.libraries, member.device, bool(member.training)
            ):
                leaving.append(member.worker)
                self._dismiss(member)
        ours = {member.place for member in self._members}
        for place, listing, _ in register.listed(self._home) if cards else ():
            if place not in ours and is_in_the_way(listing.libraries, listing.device, bool(listing.model)):
                leaving.append(listing.worker)
                self.launcher.kill(JobFolder(place.path))
        deadline = time.monotonic() + SECONDS_TO_DIE
        while any(map(self.launcher.is_alive, leaving)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _dismiss(self, member: _Member) -> None:
        self._members.remove(member)
        self.launcher.kill(JobFolder(member.place.path))
        shutil.rmtree(member.place.path, ignore_errors=True)
