"""Finding, stopping and forgetting a job, whatever its kind."""

import shutil
from typing import TypeVar

from sqlmodel import Session, col, select

from ..errors import NotFoundError
from ..store import history
from ..store.database import Store
from ..store.tables import Dataset, DataUser, Export, Job, Preview, Push, Scoring, Trial
from . import states

AnyJob = TypeVar("AnyJob", bound=Job)

# Of previews and of trials.
KEPT = 20
NOT_FOUND: dict[type[Job], str] = {
    Dataset: "There is no dataset {}. It may have been deleted.",
    Export: "There is no export {}. Export the run again.",
    Preview: f"There is no review {{}}: only the newest {KEPT} are kept. Review the recipe again.",
    Push: "There is no push {}. Its run may have been deleted.",
    Scoring: "There is no scoring {}. Score the run again.",
    Trial: f"There is no trial {{}}: only the newest {KEPT} are kept. Try the rewards again.",
}


def find(session: Session, table: type[AnyJob], id: str) -> AnyJob:
    if job := session.get(table, id):
        return job
    raise NotFoundError(NOT_FOUND[table].format(id))


def get(store: Store, table: type[AnyJob], id: str) -> AnyJob:
    with store.read() as session:
        return find(session, table, id)


def stop(store: Store, table: type[AnyJob], id: str) -> AnyJob:
    with store.write() as session:
        if (job := find(session, table, id)).active:
            stop_with_imports(session, job)
    return job


def stop_with_imports(session: Session, job: Job) -> None:
    """An import goes on if another job waits for it."""
    states.request_stop(session, job)
    for id in job.dataset_ids if isinstance(job, DataUser) else ():
        dataset = session.get(Dataset, id)
        if dataset and dataset.active and not states.users_of_dataset(session, id):
            states.request_stop(session, dataset)


def prune(store: Store, table: type[Preview] | type[Trial]) -> None:
    with store.write() as session:
        beyond = select(table).order_by(col(table.created_at).desc()).offset(KEPT)
        old = [job for job in session.exec(beyond) if not job.active]
        for job in old:
            history.forget(session, job)
            session.delete(job)
    for job in old:
        shutil.rmtree(store.folder(job).path, ignore_errors=True)
