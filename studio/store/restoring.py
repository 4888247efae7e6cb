"""Adds the datasets, runs and generations of an unpacked backup to a home, and what its own runs lack."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Table
from sqlmodel import Session, SQLModel, col, or_, select

from ..errors import ConflictError
from ..files import files_in, remove
from ..protocol.job_folder import JobFolder
from .adapters import cache_folder
from .database import Store
from .tables import Dataset, Evaluation, Generation, Job, Run, Status, Sweep, now

TABLES = SQLModel.metadata.tables
Restored = Literal["added", "finished", "weights added", "no weights", "unchanged"]
NOTES: dict[Restored, str] = {
    "finished": "{} was unfinished here and is finished in the backup, so it now has the backup's result.",
    "weights added": "The weights of {} were missing here, and are now back.",
    "no weights": (
        "{} is finished in the backup, which lacks its weights, so it stays unfinished here. "
        "Resume it, or restore a backup that was made with --weights."
    ),
}


def add_dataset(store: Store, backup: Store, dataset: Dataset) -> bool:
    with store.write() as session:
        here = session.get(Dataset, dataset.id)
        if here and (here.active or here.status == Status.finished):
            return False
        _move(backup.home.datasets / dataset.id, store.home.datasets / dataset.id)
        if here:
            # An import that failed here keeps its place in its event stream.
            here.status, here.error, here.table = Status.finished, None, dataset.table
        else:
            values: dict[str, Any] = {**_at_rest(dataset), "version": _free_number(session, dataset)}
            session.add(Dataset(**values))
            session.flush()
        with backup.read() as old:
            _copy_rows(old, session, TABLES["unsavedrow"], 100, dataset_id=dataset.id)
    return True


def _free_number(session: Session, dataset: Dataset) -> int:
    """Its own, unless this home has made another version with that number."""
    related = or_(col(Dataset.first_id) == dataset.family, col(Dataset.id) == dataset.family)
    family = session.exec(
        select(Dataset).where(related, col(Dataset.status).not_in([Status.failed, Status.stopped]))
    ).all()
    if all(one.version != dataset.version for one in family):
        return dataset.version
    return 1 + max(max(one.version, one.retired_version) for one in family)


def renumbered_among(store: Store, added: Sequence[Dataset]) -> Iterator[str]:
    with store.read() as session:
        for dataset in added:
            if (here := session.get_one(Dataset, dataset.id)).version != dataset.version:
                yield f"The backup's version {dataset.version} of {here.name} is {here.version} here."


def _has_weights(store: Store, run: Run) -> bool:
    return run.status == Status.finished and (run.adapter_stored or store.folder(run).result.is_dir())


def refuse_if_at_work(store: Store, backup: Store, run: Run) -> None:
    with store.read() as session:
        here = session.get(Run, run.id)
    if here and here.active and _has_weights(backup, run):
        raise ConflictError(
            f"{here.name} is {here.status} here and finished in the backup. Stop it, and restore again."
        )


def restore_run(store: Store, backup: Store, old: Session, run: Run) -> Restored:
    """In one transaction, so that a run is here whole or not at all."""
    with store.write() as session:
        here = session.get(Run, run.id)
        outcome: Restored = "unchanged"
        if here is None:
            _add_run(store, backup, old, session, run)
            outcome = "added"
        elif not _has_weights(backup, run):
            if run.status == Status.finished and here.status != Status.finished:
                return "no weights"
        elif here.status != Status.finished:
            refuse_if_at_work(store, backup, run)
            _finish_run(store, backup, old, session, run, here)
            outcome = "finished"
        elif not _has_weights(store, here):
            # An earlier backup may have been made without them.
            _add_weights(store, backup, old, session, run, here)
            outcome = "weights added"
        for evaluation in old.exec(select(Evaluation).filter_by(run_id=run.id, status=Status.finished)):
            if outcome != "unchanged" and not session.get(Evaluation, evaluation.id):
                _add_job(store, backup, old, session, evaluation)
    return outcome


def add_generation(store: Store, backup: Store, old: Session, generation: Generation) -> bool:
    with store.write() as session:
        if session.get(Generation, generation.id):
            return False
        _add_job(store, backup, old, session, generation)
    return True


def _add_job(store: Store, backup: Store, old: Session, session: Session, job: Job) -> None:
    folder = store.folder(job)
    _move(backup.folder(job).path, folder.path)
    values: dict[str, Any] = {**_at_rest(job), **_read_to_the_end(folder)}
    session.add(type(job)(**values))
    _copy_rows(old, session, TABLES["event"], 2000, job_id=job.id)


def _add_run(store: Store, backup: Store, old: Session, session: Session, run: Run) -> None:
    folder = store.folder(run)
    _move(backup.folder(run).path, folder.path)
    values: dict[str, Any] = {**_at_rest(run), **_read_to_the_end(folder), "start_key": None}
    if run.status != Status.finished:
        # Its tokens and checkpoints are not in the backup.
        values["stage"] = "import"
    if dataset := session.get(Dataset, run.dataset_id):
        values["dataset_version"] = dataset.version
    session.add(Run(**values))
    if run.sweep_id and not session.get(Sweep, run.sweep_id) and (sweep := old.get(Sweep, run.sweep_id)):
        session.add(Sweep(**sweep.model_dump(exclude={"start_key"})))
    session.flush()
    _copy_history(old, session, run)
    _copy_rows(old, session, TABLES["adapterchunk"], 1, run_id=run.id)


def _finish_run(store: Store, backup: Store, old: Session, session: Session, run: Run, here: Run) -> None:
    """Its name, notes, checkpoints and exports stay."""
    folder = store.folder(run)
    _add_weights(store, backup, old, session, run, here)
    _move(backup.folder(run).path, folder.path)
    values = {**_at_rest(run), **_read_to_the_end(folder), "name": here.name, "start_key": here.start_key}
    values["user_notes"] = here.user_notes or run.user_notes
    for name, value in values.items():
        setattr(here, name, value)
    _copy_history(old, session, run)


def _add_weights(store: Store, backup: Store, old: Session, session: Session, run: Run, here: Run) -> None:
    # Half of a result, from a worker that was stopped while writing it, must not be mixed in.
    remove(store.folder(run).result)
    remove(cache_folder(store, run))
    _move(backup.folder(run).result, store.folder(run).result)
    _copy_rows(old, session, TABLES["adapterchunk"], 1, run_id=run.id)
    here.adapter_stored = run.adapter_stored


def _copy_history(old: Session, new: Session, run: Run) -> None:
    _copy_rows(old, new, TABLES["metric"], 2000, run_id=run.id)
    _copy_rows(old, new, TABLES["event"], 2000, job_id=run.id)


def _read_to_the_end(folder: JobFolder) -> dict[str, int]:
    """So that what an earlier worker left in the folder is not taken for news."""
    files = {"log_offset": folder.log, "events_offset": folder.events}
    return {name: file.stat().st_size if file.exists() else 0 for name, file in files.items()}


def _at_rest(job: Job) -> dict[str, Any]:
    """Its columns, without the worker that it had on another machine or at another time."""
    values = {name: getattr(job, name) for name in type(job).model_fields}
    values |= dict.fromkeys(
        ["pid", "cards", "progress", "launched_at", "process_started", "ending", "kill_at"]
    )
    values |= {"stopping": False, "events_offset": 0, "log_offset": 0}
    if job.active:
        values |= {"status": Status.stopped, "ended_at": now()}
    return values


def _copy_rows(old: Session, new: Session, table: Table, at_once: int, **which: str) -> None:
    """In place of those that are there."""
    new.connection().execute(table.delete().filter_by(**which))
    rows = old.connection().execute(table.select().filter_by(**which)).mappings()
    for some in rows.partitions(at_once):
        new.connection().execute(table.insert(), [dict(row) for row in some])


def _move(source: Path, target: Path) -> None:
    """Over whatever an interrupted restore, or a lost database, left there."""
    for file in files_in(source):
        place = target / file.relative_to(source)
        place.parent.mkdir(parents=True, exist_ok=True)
        file.replace(place)
