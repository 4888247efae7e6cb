"""Every run, adapter and dataset in one zip file. `restoring.py` reads it back.

Only what is named here goes in, so tokens and keys never do.
"""

import sqlite3
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel
from sqlmodel import select

from .. import __version__
from ..completions import completions_file
from ..errors import InputError, TuneloftError
from ..settings import Home
from ..verdict import ANSWERS
from .database import Store, known_revisions
from .tables import Dataset, Run, Scoring, Status

LABEL, DATABASE = "tuneloft-backup.json", "tuneloft.db"
FORMAT = 1


class Contents(BaseModel):
    runs: int
    datasets: int
    notes: list[str] = []


class Label(BaseModel):
    format: int
    tuneloft: str
    # Of the tables.
    revision: str
    runs: int


def write_backup(store: Store, file: Path, weights: bool = False) -> Contents:
    """Safe while jobs are at work. The file gets its name only when it is whole."""
    file = file.expanduser().absolute()
    try:
        if file.exists() and not _is_backup(file):
            raise InputError(f"{file} exists and is not a backup, so it is left alone. Choose another name.")
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".tuneloft-backup-") as name:
            scratch = Path(name)
            with closing(sqlite3.connect(store.home.database)) as connection:
                connection.execute("VACUUM INTO ?", [str(scratch / DATABASE)])
            contents = _write_zip(store, scratch, weights)
            (scratch / "zip").chmod(0o600)
            (scratch / "zip").replace(file)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {file}: {error}. Check its folder, and try again.") from None
    except (OSError, sqlite3.OperationalError) as error:
        raise TuneloftError(f"Cannot write {file}: {error}. Choose a disk with more room.") from None
    return contents


def _is_backup(file: Path) -> bool:
    if not file.is_file() or not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return LABEL in archive.namelist()


def _write_zip(store: Store, scratch: Path, weights: bool) -> Contents:
    copy = Store(Home(scratch, scratch))
    with copy.read() as session:
        runs = session.exec(select(Run)).all()
        datasets = session.exec(select(Dataset.id).where(Dataset.status == Status.finished)).all()
        scorings = session.exec(select(Scoring).where(Scoring.status == Status.finished)).all()
    copy.engine.dispose()
    in_jobs = [place for run in runs for place in _kept_of(store, run, weights)]
    in_jobs += [store.folder(scoring).path / ANSWERS.parent for scoring in scorings]
    label = Label(format=FORMAT, tuneloft=__version__, revision=known_revisions()[-1], runs=len(runs))
    with zipfile.ZipFile(scratch / "zip", "w", strict_timestamps=False) as archive:
        archive.writestr(LABEL, label.model_dump_json())
        archive.write(scratch / DATABASE, DATABASE)
        for id in datasets:
            _add(archive, store.home.datasets / id, store.home.datasets, "datasets")
        for place in in_jobs:
            _add(archive, place, store.home.jobs, "jobs")
    return Contents(runs=len(runs), datasets=len(datasets), notes=list(_left_out(runs, weights)))


def _kept_of(store: Store, run: Run, weights: bool) -> Iterator[Path]:
    folder = store.folder(run)
    yield from (folder.log, folder.path / ANSWERS.parent, completions_file(folder.path, 0).parent)
    if run.status == Status.finished and not run.adapter_stored and (weights or run.method != "full"):
        yield folder.result
    if weights or (folder.start / "adapter_config.json").exists():
        yield folder.start


def _add(archive: zipfile.ZipFile, place: Path, root: Path, prefix: str) -> None:
    for path in sorted(place.rglob("*")) if place.is_dir() else [place]:
        if path.is_file() and not path.is_symlink():
            # Weights do not compress.
            how = zipfile.ZIP_STORED if path.suffix == ".safetensors" else zipfile.ZIP_DEFLATED
            archive.write(path, Path(prefix, path.relative_to(root)), how, compresslevel=1)


def _left_out(runs: Sequence[Run], weights: bool) -> Iterator[str]:
    if not weights and any(run.status == Status.finished and run.method == "full" for run in runs):
        yield "Fully tuned weights are left out. Add --weights to carry them."
    if any(run.status != Status.finished and run.step for run in runs):
        yield "Checkpoints are left out: once restored, an unfinished run resumes from its first step."
