"""How a job moves between queued, running and its three ends. Each move is announced on its stream."""

from itertools import compress
from typing import TypeGuard

import sqlalchemy
from sqlmodel import Session, col, select

from ..errors import ConflictError, InputError, TuneloftError
from ..store import history
from ..store.tables import ACTIVE, JOB_TABLES, Chat, DataUser, Job, Run, Status, now

ON_DEVICE = ("train", "evaluate", "export", "sample", "chat")
# Built once: the dispatcher asks many times a second, and most tables have nothing.
_ACTIVE_IN = [select(table).where(col(table.status).in_(ACTIVE)) for table in JOB_TABLES]
_ANY_ACTIVE_IN = sqlalchemy.select(*(query.exists() for query in _ACTIVE_IN))


def active_jobs(session: Session) -> list[Job]:
    """Oldest first."""
    queries = compress(_ACTIVE_IN, session.execute(_ANY_ACTIVE_IN).one())
    jobs = [job for query in queries for job in session.exec(query)]
    return sorted(jobs, key=lambda job: job.queued_at)


def users_of_dataset(session: Session, dataset_id: str) -> list[DataUser]:
    jobs = active_jobs(session)
    return [job for job in jobs if isinstance(job, DataUser) and dataset_id in job.dataset_ids]


def on_cluster(job: Job) -> TypeGuard[Run]:
    """Only training goes there. Everything before and after it is done on this machine."""
    return isinstance(job, Run) and job.stage == "train" and job.recipe.cluster is not None


def enqueue(session: Session, job: Job) -> None:
    """Put a new job, or one that ended, at the back of the queue."""
    session.add(job)
    job.queued_at, job.ended_at, job.restarts = now(), None, 0
    job.error, job.bad_input = None, False
    wait(session, job, job.stage)


def wait(session: Session, job: Job, stage: str) -> None:
    """Wait for a worker of this kind, in the place in the queue that the job already has."""
    _forget_worker(job)
    job.status, job.stage = Status.queued, stage
    if isinstance(job, Run):
        job.cluster_job = None
    history.record_status(session, job)


def claim(session: Session, job: Job, cards: list[str] | None) -> None:
    job.launched_at, job.cards = now(), cards
    if on_cluster(job):
        history.record_status(session, job)
    elif not isinstance(job, Run) or job.stage in ON_DEVICE:
        job.status, job.started_at = Status.running, job.started_at or job.launched_at
        history.record_status(session, job)


def request_stop(session: Session, job: Job) -> None:
    if job.launched_at is None:
        end(session, job, Status.stopped)
    elif not job.stopping:
        job.stopping = True
        _close_socket(job)
        history.record_status(session, job)


def end(
    session: Session, job: Job, status: Status, error: str | None = None, bad_input: bool = False
) -> None:
    _forget_worker(job)
    job.status, job.stopping, job.ended_at = status, False, now()
    job.error, job.bad_input = error, bad_input
    if isinstance(job, Run):
        job.seconds_left = None
    history.record_status(session, job)


def warn(session: Session, job: Job, text: str) -> None:
    history.record(session, job, "note", {"text": text, "level": "warning", "fix": None})


def raise_unless_finished(job: Job) -> None:
    """For whoever waited for a job: its failure, as the error that it was in the worker."""
    if job.status == Status.failed:
        raise (InputError if job.bad_input else TuneloftError)(job.error)
    if job.status != Status.finished:
        raise ConflictError("The job was stopped before it finished. Ask for it again.")


def _forget_worker(job: Job) -> None:
    job.launched_at = job.pid = job.process_started = job.ending = job.kill_at = job.progress = None
    job.cards = None
    _close_socket(job)


def _close_socket(job: Job) -> None:
    if isinstance(job, Chat):
        job.socket = None
