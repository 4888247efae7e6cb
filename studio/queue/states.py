"""How a job moves between queued, running and its three ends. Each move is announced on its stream."""

from itertools import compress
from typing import Any, NamedTuple, TypeGuard

import sqlalchemy
from sqlmodel import Session, col, select

from ..errors import ConflictError, InputError, TuneloftError
from ..planning.plan import Note
from ..protocol.specs import STAGES
from ..store import history
from ..store.database import UNREADABLE_ROW, Store
from ..store.tables import ACTIVE, JOB_TABLES, Chat, Job, Run, Status, now

ON_DEVICE = tuple(name for name, stage in STAGES.items() if stage.needs_device)
# Built once: the dispatcher asks many times a second, and most tables have nothing.
_ACTIVE_IN = [select(table).where(col(table.status).in_(ACTIVE)) for table in JOB_TABLES]
_ANY_ACTIVE_IN = sqlalchemy.select(*(query.exists() for query in _ACTIVE_IN))
_OF_THE_WORKER = ("launched_at", "pid", "process_started", "ending", "kill_at", "progress", "cards")


class UnreadableJob(NamedTuple):
    table: type[Job]
    id: str
    cause: str


def active_jobs(session: Session) -> list[Job]:
    """Oldest first. One whose row cannot be read is left out, until the dispatcher fails it."""
    return read_active_jobs(session)[0]


def read_active_jobs(session: Session) -> tuple[list[Job], list[UnreadableJob]]:
    jobs: list[Job] = []
    unreadable = []
    has_any = session.execute(_ANY_ACTIVE_IN).one()
    for table, query in compress(zip(JOB_TABLES, _ACTIVE_IN, strict=True), has_any):
        try:
            jobs += session.exec(query).all()
        except UNREADABLE_ROW:
            for id in session.exec(select(table.id).where(col(table.status).in_(ACTIVE))).all():
                try:
                    jobs.append(session.get_one(table, id))
                except UNREADABLE_ROW as error:
                    unreadable.append(UnreadableJob(table, id, str(error).partition("\n")[0]))
    return sorted(jobs, key=lambda job: job.queued_at), unreadable


def fail_unreadable(session: Session, job: UnreadableJob) -> None:
    """Without loading its row."""
    values: dict[str, Any] = dict.fromkeys(_OF_THE_WORKER)
    values |= {"status": Status.failed, "stopping": False, "ended_at": now()}
    values["error"] = f"The stored record of this job cannot be read ({job.cause}). Start it anew."
    session.execute(sqlalchemy.update(job.table).filter_by(id=job.id).values(values))


def users_of_dataset(session: Session, dataset_id: str) -> list[Job]:
    return [job for job in active_jobs(session) if dataset_id in job.dataset_ids]


def on_cluster(job: Job) -> TypeGuard[Run]:
    """Only training goes there. Everything before and after it is done on this machine."""
    return isinstance(job, Run) and job.stage == "train" and job.recipe.cluster is not None


def on_this_device(job: Job) -> bool:
    return job.stage in ON_DEVICE and not on_cluster(job)


def ranks_of(job: Job) -> int | None:
    """None for a worker that needs no torchrun."""
    if isinstance(job, Run) and job.stage == "train" and job.recipe.is_distributed:
        return job.recipe.processes
    return None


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
    _forget_worker(job)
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


def stop_if_active(store: Store, table: type[Job], id: str) -> None:
    with store.write() as session:
        if (job := session.get(table, id)) and job.active:
            request_stop(session, job)


def end(
    session: Session, job: Job, status: Status, error: str | None = None, bad_input: bool = False
) -> None:
    _forget_worker(job)
    job.status, job.stopping, job.ended_at = status, False, now()
    job.error, job.bad_input = error, bad_input
    if isinstance(job, Run):
        job.seconds_left = None
    history.record_status(session, job)


def warn(session: Session, job: Job, text: str, passing: bool = False) -> None:
    history.record(session, job, "note", Note(text=text, level="warning", passing=passing).model_dump())


def raise_unless_finished(job: Job) -> None:
    """For whoever waited for a job: its failure, as the error that it was in the worker."""
    if job.status == Status.failed:
        raise (InputError if job.bad_input else TuneloftError)(job.error)
    if job.status != Status.finished:
        raise ConflictError("The job was stopped before it finished. Ask for it again.")


def _forget_worker(job: Job) -> None:
    for name in _OF_THE_WORKER:
        setattr(job, name, None)
    _close_socket(job)


def _close_socket(job: Job) -> None:
    if isinstance(job, Chat):
        job.socket = None
