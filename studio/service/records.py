"""Finding, stopping and forgetting a job, whatever its kind."""

import shutil
from typing import Any

from sqlmodel import Session, col, select

from ..queue import states
from ..queue.kinds import KEPT, find
from ..store import history
from ..store.database import Store
from ..store.tables import ACTIVE, AnyJob, Dataset, Job


def get(store: Store, table: type[AnyJob], id: str) -> AnyJob:
    with store.read() as session:
        return find(session, table, id)


def under_way(session: Session, table: type[AnyJob], **columns: Any) -> AnyJob | None:
    return session.exec(select(table).filter_by(**columns).where(col(table.status).in_(ACTIVE))).first()


def stop(store: Store, table: type[AnyJob], id: str) -> AnyJob:
    with store.write() as session:
        if (job := find(session, table, id)).active:
            stop_with_imports(session, job)
    return job


def stop_with_imports(session: Session, job: Job) -> None:
    """An import goes on if another job waits for it."""
    states.request_stop(session, job)
    for id in job.dataset_ids:
        dataset = session.get(Dataset, id)
        if dataset and dataset.active and not states.users_of_dataset(session, id):
            states.request_stop(session, dataset)


def forget(session: Session, job: Job) -> None:
    history.forget(session, job)
    session.delete(job)


def prune(store: Store, table: type[Job]) -> None:
    with store.write() as session:
        beyond = select(table).order_by(col(table.created_at).desc()).offset(KEPT)
        old = [job for job in session.exec(beyond) if not job.active]
        for job in old:
            forget(session, job)
    for job in old:
        shutil.rmtree(store.folder(job).path, ignore_errors=True)
