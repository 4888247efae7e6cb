"""Launches queued jobs and follows those at work. All its state is in the database, so any process can."""

import logging
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from sqlmodel import Session

from ..errors import InputError, TuneloftError
from ..files import NO_ROOM
from ..protocol.job_folder import JobFolder
from ..protocol.specs import PrepareSpec
from ..store import history
from ..store.database import ChangeWatcher, DiskFullError, Store, StoreError
from ..store.reserve import FULL_BELOW_BYTES
from ..store.tables import Chat, Dataset, Job, Run, Status, now
from . import devices, endings, follower, stalls, states
from .clusters.attendant import Attendant
from .endings import MAX_RESTARTS as MAX_RESTARTS
from .kinds import kind_of
from .launcher import Worker
from .turns import Turns
from .waiting import register
from .waiting.pool import WorkerPool

TICK_SECONDS = 0.04
# Only a training run has something to save, and the checkpoint of a large model takes minutes.
TIME_TO_CHECKPOINT = timedelta(minutes=5)
TIME_TO_EXIT = timedelta(seconds=10)

log = logging.getLogger(__name__)


class Dispatcher:
    """With `only`, it launches just the jobs with those ids, as a command does when there is no server.

    A command's dispatchers share a `pool`, so that one job's worker can stay for the next.
    """

    def __init__(
        self, store: Store, only: Collection[str] | None = None, pool: WorkerPool | None = None
    ) -> None:
        self._store = store
        self._pool = pool or WorkerPool(store.home)
        self._launcher = self._pool.launcher
        self._attendant = Attendant(store, patient=only is not None)
        self._only = only
        # A command leaves the queue to a server, and holds up neither that nor another command.
        self._turns = Turns(store.home, is_server=only is None)
        self._database = ChangeWatcher(store)
        self._at_work: list[Job] = []
        self._seen: object = None
        # When each job on a cluster was first seen to run. Its wait for nodes is no stall.
        self._on_nodes_since: dict[str, float] = {}
        # What holds the queue up, for the user. It goes on by itself once that has passed.
        self.trouble: str | None = None

    def tick(self) -> None:
        """Do whatever is due, unless another process is the dispatcher."""
        try:
            if not self._turns.is_wanted():
                self.trouble = None
                self._pool.close()
            elif self._has_news():
                with self._turns.turn() as is_ours:
                    self.trouble = self._turns.obstacle
                    if is_ours:
                        self._dispatch()
        except StoreError as error:
            self.trouble = str(error)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        leaving = threading.Event()

        def keep_ticking() -> None:
            pause, told = TICK_SECONDS, None
            while not leaving.wait(pause):
                started = time.thread_time()
                try:
                    self.tick()
                    if self.trouble and self.trouble != told:
                        log.warning(self.trouble)
                    told = self.trouble
                    # A long queue makes ticks dear. Spacing them out leaves the CPU to training.
                    pause = min(max(TICK_SECONDS, 5 * (time.thread_time() - started)), 0.3)
                except Exception:
                    log.exception("The queue could not be advanced. Trying again.")
                    pause = 2

        thread = threading.Thread(target=keep_ticking, name="dispatcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            leaving.set()
            thread.join()
            self._pool.close()
            self._launcher.dismiss_tied()
            self._turns.leave()

    def _has_news(self) -> bool:
        """Cheap enough to ask many times a second. Deadlines are looked at once a second."""
        workers = [(follower.sizes(self._store.folder(job)), self._is_alive(job)) for job in self._at_work]
        before, self._seen = self._seen, (workers, int(time.monotonic()))
        return self._database.changed() or self._seen != before

    def _dispatch(self) -> None:
        self._store.reserve.top_up()
        jobs = self._active_jobs()
        if launched := [job for job in jobs if job.launched_at]:
            # Those that have gone first: on a full disk, nothing can be stored until they are cleared up.
            for job in sorted(launched, key=self._is_alive):
                with self._guarding(job):
                    self._supervise(job)
            jobs = self._active_jobs()
        if importing := [job for job in jobs if job.waits_for_data]:
            self._await_datasets(importing)
            jobs = self._active_jobs()
        chat = next((job for job in jobs if isinstance(job, Chat) and not job.stopping), None)
        if chat and chat.stage in states.ON_DEVICE and devices.rivals_of_chat(jobs):
            states.stop_if_active(self._store, Chat, chat.id)
            jobs = self._active_jobs()
        self._at_work = [job for job in jobs if job.launched_at]
        ours = [job for job in jobs if self._only is None or job.id in self._only]
        self._pool.take_stock(jobs)
        due = list(devices.due(jobs, ours, self._pool.card_ready_for))
        for job, given in due:
            with self._guarding(job):
                self._launch(job, given)
        self._get_workers_ready(self._active_jobs() if due else jobs)

    def _get_workers_ready(self, jobs: list[Job]) -> None:
        ours = [job for job in jobs if self._only is None or job.id in self._only]
        try:
            self._pool.tend(jobs, ours, for_people=self._only is None)
        except OSError as error:
            self._pool.give_up(error)

    def _active_jobs(self) -> list[Job]:
        with self._store.read() as session:
            jobs, unreadable = states.read_active_jobs(session)
        for job in unreadable:
            self._launcher.kill(JobFolder(self._store.home.jobs / job.id))
            with self._store.write() as session:
                states.fail_unreadable(session, job)
        return jobs

    @contextmanager
    def _guarding(self, job: Job) -> Iterator[None]:
        """Whatever goes wrong with one job holds up no other."""
        try:
            yield
        except StoreError as error:
            self.trouble = str(error)
        except Exception as error:
            self._blame(job, error)

    def _blame(self, seen: Job, error: Exception) -> None:
        with self._store.read() as session:
            job, notes = session.get(type(seen), seen.id), history.events_of(session, seen, "note")
        cause = str(error).partition("\n")[0].rstrip(".")
        problem = f"The studio could not attend to this job ({type(error).__name__}: {cause})."
        on_nodes = isinstance(job, Run) and job.cluster_job and job.cluster_job.state != "ended"
        if job is None or not job.active:
            log.error(problem, exc_info=error)
        elif seen.launched_at and not job.stopping and (on_nodes or self._is_alive(job)):
            # The fault may pass, as on a network mount, and the worker's training is sound.
            text = f"{problem} Its worker goes on, and the studio keeps trying."
            if not any(note["text"] == text for note in notes):
                log.error(problem, exc_info=error)
                with self._store.write() as session:
                    states.warn(session, session.get_one(type(job), job.id), text, passing=True)
        elif not (job.kill_at and self._is_alive(job)):
            log.error(problem, exc_info=error)
            self._launcher.kill(self._store.folder(job))
            cancel = " Check that the cluster has no job left of it." if on_nodes else ""
            endings.end(self._store, job, Status.failed, f"{problem}{cancel} Put that right and try again.")

    def _await_datasets(self, jobs: list[Job]) -> None:
        for job in jobs:
            with self._guarding(job), self._store.write() as session:
                if (current := session.get(type(job), job.id)) and current.active:
                    check_datasets(session, current)
                    if not current.active:
                        kind_of(current).tidy(self._store, session, current)

    def _launch(self, queued: Job, given: list[str] | None) -> None:
        jobs_folder = self._store.home.jobs
        if self._store.reserve.is_full(jobs_folder):
            endings.fail_for_lack_of_room(self._store, queued, jobs_folder)
            return
        # What a full disk kept out of the database. Read later, an old ending would be the new worker's.
        follower.follow(self._store, queued)
        with self._store.write() as session:
            job = session.get(type(queued), queued.id)
            if job is None or not job.active:
                return
            if states.on_cluster(job):
                self._attendant.claim(job)
            follower.rewind_to_files(self._store, job)
            states.claim(session, job, given)
        folder = self._store.folder(job)
        try:
            spec = kind_of(job).spec(self._store, job)
            if isinstance(spec, PrepareSpec) and not spec.card and register.has_trainers(self._store.home):
                spec.free_bytes = max(devices.free_for_jobs(self._store.home).values())
            folder.write_spec(spec)
            folder.stop_request.unlink(missing_ok=True)
            if states.on_cluster(job):
                self._attendant.submit(job)
                return
            if isinstance(job, Run):
                devices.check_enough(job.recipe)
            worker = self._pool.launch(job, folder)
        except TuneloftError as error:
            endings.end(self._store, job, Status.failed, str(error), isinstance(error, InputError))
        except OSError as error:
            fix = "Free some space" if error.errno in NO_ROOM else "Put that right"
            problem = f"The job could not start in {folder.path}: {error.strerror}. {fix} and try again."
            endings.end(self._store, job, Status.failed, problem)
        else:
            self._remember(job, worker)

    def _remember(self, job: Job, worker: Worker) -> Job:
        with self._store.write() as session:
            job = session.get_one(type(job), job.id)
            job.pid, job.process_started = worker.pid, worker.started
        return job

    def _is_alive(self, job: Job) -> bool:
        worker = _worker_of(job)
        return worker is not None and self._launcher.is_at_work(worker, self._store.folder(job))

    def _supervise(self, job: Job) -> None:
        if states.on_cluster(job):
            self._supervise_on_cluster(job)
            return
        folder = self._store.folder(job)
        if job.pid is None and (found := self._launcher.find(folder)):
            job = self._remember(job, found)
        # Asked before reading, so that a dead worker's last event is never missed.
        if not self._is_alive(job):
            self._launcher.kill(folder)
            self._clear_up(job)
            return
        try:
            job = follower.follow(self._store, job)
        finally:
            # A job that cannot be followed can still be stopped.
            if job.kill_at is None and (job.stopping or job.ending):
                self._set_deadline(job)
            elif job.kill_at and now() > job.kill_at:
                self._launcher.kill(folder)
        stalls.watch(self._store, job, since=(job.launched_at or now()).timestamp())

    def _supervise_on_cluster(self, run: Run) -> None:
        if run.status == Status.running:
            stalls.watch(self._store, run, since=self._on_nodes_since.setdefault(run.id, time.time()))
        else:
            self._on_nodes_since.pop(run.id, None)
        if ended := self._attendant.attend(run):
            self._on_nodes_since.pop(run.id, None)
            endings.conclude(self._store, ended, drop_half_written(self._store.folder(run)))

    def _clear_up(self, job: Job) -> None:
        store = self._store
        disk_was_full = store.reserve.is_full(store.home.jobs) | drop_half_written(store.folder(job))
        store.reserve.make_room()
        try:
            job = follower.follow(store, job)
        except DiskFullError:
            endings.fail_for_lack_of_room(store, job, store.home.root)
        else:
            endings.conclude(store, job, disk_was_full)

    def _set_deadline(self, job: Job) -> None:
        if states.ranks_of(job):
            # Told to end, torchrun would give the ranks only 30 s to save. A full disk ends them anyway.
            with suppress(OSError):
                self._store.folder(job).stop_request.touch()
        elif not job.ending and (worker := _worker_of(job)):
            self._pool.let_go(worker)
            self._launcher.ask_to_stop(worker)
        saving = job.stage == "train" and not job.ending
        with self._store.write() as session:
            session.get_one(type(job), job.id).kill_at = now() + (
                TIME_TO_CHECKPOINT if saving else TIME_TO_EXIT
            )


def check_datasets(session: Session, job: Job) -> None:
    """Move a job on once its datasets are imported, and until then show their progress as its own."""
    for id in job.dataset_ids:
        dataset = session.get_one(Dataset, id)
        if dataset.active:
            if dataset.progress and dataset.progress != job.progress:
                job.progress = dataset.progress
                history.record(session, job, "progress", dataset.progress)
            return
        if dataset.status != Status.finished:
            states.end(session, job, dataset.status, dataset.error, dataset.bad_input)
            return
    states.wait(session, job, kind_of(job).stage_after_import(job))


def drop_half_written(folder: JobFolder) -> bool:
    """Once a worker has gone. Tells whether the disk was full, in which case the database needs the room."""
    was_full = folder.path.exists() and shutil.disk_usage(folder.path).free < FULL_BELOW_BYTES
    for path in (folder.checkpoints / "unfinished", folder.path / "work"):
        shutil.rmtree(path, ignore_errors=True)
    return was_full


def _worker_of(job: Job) -> Worker | None:
    return None if job.pid is None or job.process_started is None else Worker(job.pid, job.process_started)
