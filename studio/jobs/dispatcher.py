"""Launches queued jobs and follows those at work. All its state is in the database, so any process can."""

import errno
import logging
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil
from filelock import FileLock, Timeout
from pydantic import ValidationError

from ..cluster import ClusterJob
from ..errors import InputError, TuneloftError
from ..job_folder import JobFolder
from ..store.database import ChangeWatcher, Store
from ..store.tables import Chat, DataUser, Job, Run, Status, now
from . import cards, chat, follower, stages, states, turns
from .clusters.attendant import Attendant
from .launcher import LocalLauncher, Worker

TICK_SECONDS = 0.04
MAX_RESTARTS = 3
# Only a training run has something to save, and the checkpoint of a large model takes minutes.
TIME_TO_CHECKPOINT = timedelta(minutes=5)
TIME_TO_EXIT = timedelta(seconds=10)

log = logging.getLogger(__name__)


class Dispatcher:
    """With `only`, it launches just the jobs with those ids, as a command does when there is no server."""

    def __init__(self, store: Store, only: Collection[str] | None = None) -> None:
        self._store = store
        self._launcher = LocalLauncher(store.home)
        self._attendant = Attendant(store, patient=only is not None)
        self._only = only
        self._lock = FileLock(store.home.root / "dispatcher.lock", thread_local=False)
        self._database = ChangeWatcher(store)
        self._at_work: list[Job] = []
        self._seen: object = None

    def tick(self) -> None:
        """Do whatever is due, unless another process is the dispatcher."""
        if not self._lock.is_locked:
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                return
        try:
            if self._has_news():
                self._dispatch()
        finally:
            # A server keeps the lock. A command lets go, so that it holds up no server and no other command.
            if self._only is not None:
                self._lock.release()

    @contextmanager
    def in_background(self) -> Iterator[None]:
        leaving = threading.Event()

        def keep_ticking() -> None:
            pause = TICK_SECONDS
            while not leaving.wait(pause):
                started = time.thread_time()
                try:
                    self.tick()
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
            self._lock.release(force=True)

    def _has_news(self) -> bool:
        """Cheap enough to ask many times a second. Deadlines are looked at once a second."""
        workers = [(follower.sizes(self._store.folder(job)), self._is_alive(job)) for job in self._at_work]
        before, self._seen = self._seen, (workers, int(time.monotonic()))
        return self._database.changed() or self._seen != before

    def _dispatch(self) -> None:
        jobs = self._active_jobs()
        if launched := [job for job in jobs if job.launched_at]:
            # Those that have gone first: on a full disk, nothing can be stored until they are cleared up.
            for job in sorted(launched, key=self._is_alive):
                self._supervise(job)
            jobs = self._active_jobs()
        if importing := [job for job in jobs if isinstance(job, DataUser) and job.stage == "import"]:
            with self._store.write() as session:
                for job in importing:
                    current = session.get(type(job), job.id)
                    if current and current.active:
                        stages.check_datasets(session, current)
            jobs = self._active_jobs()
        if any(isinstance(job, Chat) and not job.stopping for job in jobs) and cards.rivals_of_chat(jobs):
            chat.unload(self._store)
            jobs = self._active_jobs()
        self._at_work = [job for job in jobs if job.launched_at]
        ours = [job for job in jobs if self._only is None or job.id in self._only]
        for job, given in turns.due(jobs, ours):
            self._launch(job, given)

    def _active_jobs(self) -> list[Job]:
        with self._store.read() as session:
            return states.active_jobs(session)

    def _launch(self, queued: Job, given: list[str] | None) -> None:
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
            folder.write_spec(stages.spec_for(self._store, job))
            folder.stop_request.unlink(missing_ok=True)
            if states.on_cluster(job):
                self._attendant.submit(job)
                return
            if isinstance(job, Run):
                cards.check_enough(job.recipe)
            worker = self._launcher.launch(folder, cards.in_sight_of(job), _ranks(job))
        except TuneloftError as error:
            self._end(job, Status.failed, str(error), isinstance(error, InputError))
        except OSError as error:
            fix = "Free some space" if error.errno == errno.ENOSPC else "Put that right"
            problem = f"The job could not start in {folder.path}: {error.strerror}. {fix} and try again."
            self._end(job, Status.failed, problem)
        else:
            self._remember(job, worker)

    def _remember(self, job: Job, worker: Worker) -> Job:
        with self._store.write() as session:
            job = session.get_one(type(job), job.id)
            job.pid, job.process_started = worker.pid, worker.started
        return job

    def _is_alive(self, job: Job) -> bool:
        worker = _worker_of(job)
        return worker is not None and self._launcher.is_alive(worker)

    def _supervise(self, job: Job) -> None:
        if states.on_cluster(job):
            if ended := self._attendant.attend(job):
                self._conclude(ended, stages.drop_half_written(self._store.folder(job)))
            return
        folder = self._store.folder(job)
        if job.pid is None and (found := self._launcher.find(folder)):
            job = self._remember(job, found)
        # Asked before reading, so that a dead worker's last event is never missed.
        if not self._is_alive(job):
            self._launcher.kill(folder)
            disk_was_full = stages.drop_half_written(folder)
            self._conclude(follower.follow(self._store, job), disk_was_full)
            return
        job = follower.follow(self._store, job)
        if job.kill_at is not None:
            if now() > job.kill_at:
                self._launcher.kill(folder)
        elif job.stopping or job.ending:
            self._set_deadline(job)

    def _set_deadline(self, job: Job) -> None:
        if _ranks(job):
            # Told to end, torchrun would give the ranks only 30 s to save. A full disk ends them anyway.
            with suppress(OSError):
                self._store.folder(job).stop_request.touch()
        elif not job.ending and (worker := _worker_of(job)):
            self._launcher.ask_to_stop(worker)
        saving = job.stage == "train" and not job.ending
        with self._store.write() as session:
            session.get_one(type(job), job.id).kill_at = now() + (
                TIME_TO_CHECKPOINT if saving else TIME_TO_EXIT
            )

    def _conclude(self, job: Job, disk_was_full: bool) -> None:
        # safetensors removes the file that did not fit, and raises an error of its own.
        disk_was_full |= os.strerror(errno.ENOSPC) in (job.ending or {}).get("message", "")
        match job.ending:
            case {"kind": "finished", "result": result}:
                try:
                    stages.accept_result(self._store, job, result)
                except (OSError, ValidationError) as error:
                    self._end(job, Status.failed, f"The job's result could not be read: {error}")
                else:
                    self._tidy(job)
            # A worker may have had no room to say so, and libraries say it in words of their own.
            case None | {"kind": "failed", "bad_input": False} if disk_was_full:
                again = "resume the run" if isinstance(job, Run) else "try again"
                problem = f"The disk that holds {self._store.home.jobs} is full. Free some space and {again}."
                self._end(job, Status.failed, problem)
            case {"kind": "failed", "message": message, "bad_input": bad_input}:
                self._end(job, Status.failed, message, bad_input)
            case _ if states.on_cluster(job) and job.cluster_job and job.cluster_job.cancelled:
                self._end(job, Status.stopped, note="" if job.stopping else _cancelled(job.cluster_job))
            case {"kind": "stopped"} if _was_stopped_on_purpose(job):
                self._end(job, Status.stopped)
            case _:
                self._restart(job)

    def _restart(self, job: Job) -> None:
        """The worker was killed, the machine went down, or the cluster took its nodes back."""
        folder = self._store.folder(job)
        with self._store.write() as session:
            job = session.get_one(type(job), job.id)
            what, advice = _interruption(job, folder)
            if job.stopping:
                states.end(session, job, Status.stopped)
            elif isinstance(job, Chat):
                states.end(session, job, Status.failed, f"The playground's worker was cut off. {advice}")
            elif job.restarts >= MAX_RESTARTS:
                states.end(session, job, Status.failed, f"{what} {job.restarts + 1} times in a row. {advice}")
            else:
                job.restarts += 1
                where = (
                    "from its newest checkpoint, if it has one" if job.stage == "train" else "from the start"
                )
                attempt = f"attempt {job.restarts} of {MAX_RESTARTS}"
                states.warn(session, job, f"{what}. It goes on {where} ({attempt}).")
                states.wait(session, job, job.stage)
        self._tidy(job)

    def _end(
        self, job: Job, status: Status, error: str | None = None, bad_input: bool = False, note: str = ""
    ) -> None:
        with self._store.write() as session:
            job = session.get_one(type(job), job.id)
            if note:
                states.warn(session, job, note)
            states.end(session, job, status, error, bad_input)
        self._tidy(job)

    def _tidy(self, job: Job) -> None:
        # While writing, so that nobody queues the job again in between.
        with self._store.write() as session:
            if (current := session.get(type(job), job.id)) and not current.active:
                stages.tidy(self._store, session, current)


def _worker_of(job: Job) -> Worker | None:
    return None if job.pid is None or job.process_started is None else Worker(job.pid, job.process_started)


def _ranks(job: Job) -> int | None:
    """None for a worker that needs no torchrun."""
    if isinstance(job, Run) and job.stage == "train" and job.recipe.is_distributed:
        return job.recipe.processes
    return None


def _was_stopped_on_purpose(job: Job) -> bool:
    """And not by a shutdown, by a cluster, or by torchrun because another rank died."""
    before_boot = job.launched_at is not None and job.launched_at.timestamp() < psutil.boot_time()
    return job.stopping or not (before_boot or _ranks(job) or states.on_cluster(job))


def _cancelled(job: ClusterJob) -> str:
    return f"The job was ended on the cluster ({job.detail}). Resume the run to submit it again."


def _interruption(job: Job, folder: JobFolder) -> tuple[str, str]:
    """What happened, and what to do if it keeps happening."""
    if states.on_cluster(job) and job.cluster_job:
        return (
            f"The cluster's job ended early, as {job.cluster_job.detail}",
            "Check that the nodes see the job's folder, the model and Python at the same paths, and that the "
            f"time limit and RAM are enough to reach a checkpoint. The log is {folder.log}.",
        )
    return (
        "The worker was cut off",
        "Most often the system is short of memory: close other programs or choose a smaller model, and try "
        f"again. The log is {folder.log}.",
    )
