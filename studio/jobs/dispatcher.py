"""Launches queued jobs and follows those at work. All its state is in the database, so any process can."""

import logging
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
from filelock import FileLock, Timeout
from pydantic import ValidationError

from ..errors import InputError, TuneloftError
from ..store.database import ChangeWatcher, Store
from ..store.tables import Chat, DataUser, Job, Run, Status, now
from . import chat, follower, stages, states
from .launcher import LocalLauncher, Worker

TICK_SECONDS = 0.04
LIGHT_JOBS_AT_ONCE = 4
MAX_RESTARTS = 3
# Only a training run has something to save, and the checkpoint of a large model takes minutes.
TIME_TO_CHECKPOINT = timedelta(minutes=5)
TIME_TO_EXIT = timedelta(seconds=10)
# A run that is still being prepared holds its place for this long. After that, a download blocks nobody.
TIME_TO_PREPARE = timedelta(minutes=1)

log = logging.getLogger(__name__)


class Dispatcher:
    """With `only`, it launches just the jobs with those ids, as a command does when there is no server."""

    def __init__(self, store: Store, only: Collection[str] | None = None) -> None:
        self._store = store
        self._launcher = LocalLauncher(store.home)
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
            while not leaving.wait(TICK_SECONDS):
                try:
                    self.tick()
                except Exception:
                    log.exception("The queue could not be advanced. Trying again.")
                    leaving.wait(2)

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
            for job in launched:
                self._supervise(job)
            jobs = self._active_jobs()
        if importing := [job for job in jobs if isinstance(job, DataUser) and job.stage == "import"]:
            with self._store.write() as session:
                for job in importing:
                    current = session.get(type(job), job.id)
                    if current and current.active:
                        stages.check_datasets(session, current)
            jobs = self._active_jobs()
        if states.rivals_of_chat(jobs) and any(isinstance(job, Chat) and not job.stopping for job in jobs):
            chat.unload(self._store)
            jobs = self._active_jobs()
        self._at_work = [job for job in jobs if job.launched_at]
        for job in self._due(jobs):
            self._launch(job)

    def _active_jobs(self) -> list[Job]:
        with self._store.read() as session:
            return states.active_jobs(session)

    def _due(self, jobs: list[Job]) -> Iterator[Job]:
        launched = [job.stage in states.ON_DEVICE for job in jobs if job.launched_at]
        device_is_free, light_places = not any(launched), LIGHT_JOBS_AT_ONCE - launched.count(False)
        for job in jobs:
            if self._only is not None and job.id not in self._only:
                continue
            if job.stage in states.ON_DEVICE:
                if device_is_free and not job.launched_at:
                    device_is_free = False
                    yield job
                continue
            if isinstance(job, Run) and now() - job.queued_at < TIME_TO_PREPARE:
                device_is_free = False
            waits_for_data = isinstance(job, DataUser) and job.stage == "import"
            if not job.launched_at and light_places > 0 and not waits_for_data:
                light_places -= 1
                yield job

    def _launch(self, queued: Job) -> None:
        with self._store.write() as session:
            job = session.get(type(queued), queued.id)
            if job is None or not job.active:
                return
            states.claim(session, job)
        folder = self._store.folder(job)
        try:
            folder.write_spec(stages.spec_for(self._store, job))
            worker = self._launcher.launch(folder)
        except TuneloftError as error:
            self._end(job, Status.failed, str(error), isinstance(error, InputError))
        except OSError as error:
            self._end(job, Status.failed, f"The job could not start in {folder.path}: {error.strerror}.")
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
        folder = self._store.folder(job)
        if job.pid is None and (found := self._launcher.find(folder)):
            job = self._remember(job, found)
        # Asked before reading, so that a dead worker's last event is never missed.
        alive = self._is_alive(job)
        job = follower.follow(self._store, job)
        if not alive:
            self._launcher.kill(folder)
            self._conclude(job)
        elif job.kill_at is not None:
            if now() > job.kill_at:
                self._launcher.kill(folder)
        elif job.stopping or job.ending:
            self._set_deadline(job)

    def _set_deadline(self, job: Job) -> None:
        if not job.ending and (worker := _worker_of(job)):
            self._launcher.ask_to_stop(worker)
        saving = job.stage == "train" and not job.ending
        with self._store.write() as session:
            session.get_one(type(job), job.id).kill_at = now() + (
                TIME_TO_CHECKPOINT if saving else TIME_TO_EXIT
            )

    def _conclude(self, job: Job) -> None:
        match job.ending:
            case {"kind": "finished", "result": result}:
                try:
                    stages.accept_result(self._store, job, result)
                except (OSError, ValidationError) as error:
                    self._end(job, Status.failed, f"The job's result could not be read: {error}")
                else:
                    self._tidy(job)
            case {"kind": "failed", "message": message, "bad_input": bad_input}:
                self._end(job, Status.failed, message, bad_input)
            case {"kind": "stopped"} if not _was_launched_before_boot(job):
                self._end(job, Status.stopped)
            case _:
                self._restart(job)

    def _restart(self, job: Job) -> None:
        """The worker was killed, or the machine went down."""
        with self._store.write() as session:
            job = session.get_one(type(job), job.id)
            if job.stopping:
                states.end(session, job, Status.stopped)
            elif isinstance(job, Chat):
                message = (
                    "The playground's worker was cut off. Most often the system is short of memory: close "
                    f"other programs and ask again. The log is {self._store.folder(job).log}."
                )
                states.end(session, job, Status.failed, message)
            elif job.restarts >= MAX_RESTARTS:
                message = (
                    f"The worker was cut off {job.restarts + 1} times in a row. Most often the system is "
                    "short of memory: close other programs or choose a smaller model, and try again. "
                    f"The log is {self._store.folder(job).log}."
                )
                states.end(session, job, Status.failed, message)
            else:
                job.restarts += 1
                where = (
                    "from its newest checkpoint, if it has one" if job.stage == "train" else "from the start"
                )
                attempt = f"attempt {job.restarts} of {MAX_RESTARTS}"
                states.warn(session, job, f"The worker was cut off. It goes on {where} ({attempt}).")
                states.wait(session, job, job.stage)
        self._tidy(job)

    def _end(self, job: Job, status: Status, error: str | None = None, bad_input: bool = False) -> None:
        with self._store.write() as session:
            states.end(session, session.get_one(type(job), job.id), status, error, bad_input)
        self._tidy(job)

    def _tidy(self, job: Job) -> None:
        # While writing, so that nobody queues the job again in between.
        with self._store.write() as session:
            if (current := session.get(type(job), job.id)) and not current.active:
                stages.tidy(self._store, session, current)


def _worker_of(job: Job) -> Worker | None:
    return None if job.pid is None or job.process_started is None else Worker(job.pid, job.process_started)


def _was_launched_before_boot(job: Job) -> bool:
    """Then it may be the shutdown that stopped it, and not a person."""
    return job.launched_at is not None and job.launched_at.timestamp() < psutil.boot_time()
