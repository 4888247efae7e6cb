"""Adds a backup's runs and datasets to a home. All of it is unpacked and checked before anything is added."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Table
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session, SQLModel, select

from ..disk import files_in
from ..errors import InputError, TuneloftError
from ..settings import Home
from ..units import size
from .backup import DATABASE, FORMAT, LABEL, Contents, Label
from .database import Store, known_revisions
from .tables import JOB_ID, AdapterChunk, Dataset, Job, Run, Scoring, Status, Sweep, now

MAX_LABEL_BYTES = 10_000
TABLES = SQLModel.metadata.tables
# What reading a broken zip, database or row raises.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SQLAlchemyError, ValueError, LookupError)


def restore_backup(store: Store, file: Path) -> Contents:
    """Whatever is here already stays as it is, so restoring twice, or after an interruption, is safe."""
    with _unpacked(store.home, file.expanduser()) as backup, backup.read() as old:
        runs = old.exec(select(Run)).all()
        datasets = [
            dataset
            for dataset in old.exec(select(Dataset).where(Dataset.status == Status.finished))
            if (backup.home.datasets / dataset.id).is_dir()
        ]
        new_datasets = [dataset for dataset in datasets if _add_dataset(store, backup, dataset)]
        new_runs = [run for run in runs if _add_run(store, backup, old, run)]
    notes = []
    if here := len(runs) - len(new_runs):
        notes.append(f"{here} of the backup's {len(runs)} runs were here already, and stay as they are.")
    if any(run.recipe.trust_remote_code or any(one.code for one in run.recipe.rewards) for run in new_runs):
        notes.append("Some runs carry or allow Python code. Use them only if you trust whoever made them.")
    return Contents(runs=len(new_runs), datasets=len(new_datasets), notes=notes)


@contextmanager
def _unpacked(home: Home, file: Path) -> Iterator[Store]:
    """As a home of its own, on the disks that its files will move to."""
    with (
        tempfile.TemporaryDirectory(dir=home.root, prefix="restore-") as root,
        tempfile.TemporaryDirectory(dir=home.jobs, prefix="restore-") as beside_jobs,
    ):
        scratch = Home(Path(root), Path(beside_jobs, "jobs"))
        try:
            with _open(file) as archive:
                label = _read_label(archive, file)
                _extract(archive, scratch)
            backup = _checked(scratch, label)
        except (*DAMAGE, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise InputError(
                f"{file} is damaged ({cause}), so nothing was restored. Copy it again, or make a new backup."
            ) from None
        try:
            yield backup
        finally:
            backup.engine.dispose()


def _open(file: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except zipfile.BadZipFile:
        raise _not_a_backup(file) from None


def _not_a_backup(file: Path) -> InputError:
    return InputError(f"{file} is not a backup, or only a part of one. Give a file from `tuneloft backup`.")


def _read_label(archive: zipfile.ZipFile, file: Path) -> Label:
    if not {LABEL, DATABASE} <= set(archive.namelist()):
        raise _not_a_backup(file)
    with archive.open(LABEL) as text:
        label = Label.model_validate_json(text.read(MAX_LABEL_BYTES))
    if label.format != FORMAT or label.revision not in known_revisions():
        raise InputError(f"A newer Tuneloft made {file}. Update this one to restore it.")
    return label


def _extract(archive: zipfile.ZipFile, scratch: Home) -> None:
    members = [member for member in archive.infolist() if member.filename != LABEL and not member.is_dir()]
    places = {member: _place_of(member.filename, scratch) for member in members}
    needed: dict[int, int] = {}
    for member, place in places.items():
        # The database's rows are copied once more.
        copies = 2 if member.filename == DATABASE else 1
        disk = place.stat().st_dev
        needed[disk] = needed.get(disk, 0) + copies * member.file_size
    for place in set(places.values()):
        if (need := needed[place.stat().st_dev]) > (free := shutil.disk_usage(place).free):
            raise InputError(
                f"Restoring needs {size(need)} on the disk of {place.parent}, which has {size(free)} free. "
                "Free some space first."
            )
    for member, place in places.items():
        archive.extract(member, place)


def _place_of(name: str, scratch: Home) -> Path:
    kind, _, rest = name.partition("/")
    id, _, inner = rest.partition("/")
    of_a_job = kind in ("datasets", "jobs") and JOB_ID.fullmatch(id) and _stays_inside(inner)
    if name != DATABASE and not of_a_job:
        raise ValueError(f"{name!r} does not belong in it")
    return scratch.jobs.parent if kind == "jobs" else scratch.root


def _stays_inside(path: str) -> bool:
    parts = path.split("/")
    return path.isprintable() and all(
        part not in ("", ".", "..") and len(part.encode()) < 256 for part in parts
    )


def _checked(scratch: Home, label: Label) -> Store:
    """Ids and adapters' file names become paths, so they get the scrutiny of the zip's own names."""
    try:
        backup = Store(scratch)
    except TuneloftError:
        raise ValueError("its database cannot be opened") from None
    with backup.read() as session:
        if session.connection().exec_driver_sql("PRAGMA quick_check").scalar() != "ok":
            raise ValueError("its database fails its check")
        runs, scorings = session.exec(select(Run)).all(), session.exec(select(Scoring)).all()
        jobs: list[Job] = [*runs, *scorings, *session.exec(select(Dataset))]
        ids = [job.id for job in jobs] + [id for job in (*runs, *scorings) for id in job.dataset_ids]
        paths = session.exec(select(AdapterChunk.path).distinct()).all()
    strays = [id for id in ids if not JOB_ID.fullmatch(id)]
    strays += [path for path in paths if not _stays_inside(path)]
    if strays:
        raise ValueError(f"{strays[0]!r} does not belong in it")
    if len(runs) != label.runs:
        raise ValueError(f"it has {len(runs)} of its {label.runs} runs")
    return backup


def _add_dataset(store: Store, backup: Store, dataset: Dataset) -> bool:
    with store.write() as session:
        here = session.get(Dataset, dataset.id)
        if here and (here.active or here.status == Status.finished):
            return False
        _move(backup.home.datasets / dataset.id, store.home.datasets / dataset.id)
        if here:
            # An import that failed here keeps its place in its event stream.
            here.status, here.error, here.table = Status.finished, None, dataset.table
        else:
            session.add(Dataset(**_at_rest(dataset)))
    return True


def _add_run(store: Store, backup: Store, old: Session, run: Run) -> bool:
    """In one transaction, so that a run is here whole or not at all."""
    source, folder = backup.folder(run), store.folder(run)
    with store.write() as session:
        if here := session.get(Run, run.id):
            # An earlier backup may have been made without weights.
            if here.status == Status.finished and not here.adapter_stored and not folder.result.exists():
                _move(source.result, folder.result)
            return False
        _move(source.path, folder.path)
        values: dict[str, Any] = {**_at_rest(run), "start_key": None}
        values["log_offset"] = folder.log.stat().st_size if folder.log.exists() else 0
        if run.status != Status.finished:
            # Its tokens and checkpoints are not in the backup.
            values["stage"] = "import"
        session.add(Run(**values))
        if run.sweep_id and not session.get(Sweep, run.sweep_id) and (sweep := old.get(Sweep, run.sweep_id)):
            session.add(Sweep(**sweep.model_dump(exclude={"start_key"})))
        session.flush()
        _copy_rows(old, session, TABLES["metric"], 2000, run_id=run.id)
        _copy_rows(old, session, TABLES["event"], 2000, job_id=run.id)
        _copy_rows(old, session, TABLES["adapterchunk"], 1, run_id=run.id)
        for scoring in old.exec(select(Scoring).filter_by(run_id=run.id, status=Status.finished)):
            _move(backup.folder(scoring).path, store.folder(scoring).path)
            session.add(Scoring(**_at_rest(scoring)))
    return True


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
    rows = old.connection().execute(table.select().filter_by(**which)).mappings()
    for some in rows.partitions(at_once):
        new.connection().execute(table.insert(), [dict(row) for row in some])


def _move(source: Path, target: Path) -> None:
    """Over whatever an interrupted restore, or a lost database, left there."""
    for file in files_in(source):
        place = target / file.relative_to(source)
        place.parent.mkdir(parents=True, exist_ok=True)
        file.replace(place)
