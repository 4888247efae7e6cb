"""Every run, adapter, dataset and generation in one zip file, and back into a home.

Only what is named here goes in, so tokens and keys never do. All of a backup is unpacked and checked
before anything is added.
"""

import hashlib
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session, col, select

from .. import __version__
from ..data.images.marks import images_in
from ..data.images.store import IMAGES
from ..data.records import Records
from ..errors import InputError, TuneloftError
from ..files import NO_ROOM, files_in, link_or_copy, rename_whole, stays_inside, typed_path
from ..home import Home
from ..protocol.generation import REPLIES_FILE, REPORT_FILE, rows_file
from ..protocol.job_folder import JobFolder
from ..protocol.rewards import completions_file
from ..protocol.verdict import ANSWERS
from ..units import size
from .database import BUSY_SECONDS, DAMAGED, LACK_OF_ROOM, Store, StoreError, code_of, known_revisions
from .json_columns import UnreadableRecipe
from .restoring import NOTES, add_dataset, add_generation, refuse_if_at_work, renumbered_among, restore_run
from .tables import JOB_ID, AdapterChunk, Dataset, Evaluation, Generation, Run, Status

LABEL, DATABASE = "tuneloft-backup.json", "tuneloft.db"
FORMAT = 1
# Ends the name of a file that versions of a dataset share. It holds the id of the one that has its bytes.
SHARED = ".shared"
MAX_LABEL_BYTES = 10_000
# What reading a broken zip, database or row raises.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SQLAlchemyError, ValueError, LookupError)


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
    # Recipes that could not be read when it was made. Any more are damage to the backup.
    unreadable: int = 0


def write_backup(store: Store, file: Path, weights: bool = False) -> Contents:
    """Safe while jobs are at work. The file gets its name only when it is whole."""
    file = typed_path(file).absolute()
    try:
        if file.exists() and not _is_backup(file):
            raise InputError(f"{file} exists and is not a backup, so it is left alone. Choose another name.")
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".tuneloft-backup-") as name:
            scratch = Path(name)
            _copy_database(store, scratch / DATABASE, file)
            contents = _write_zip(store, scratch, weights)
            (scratch / "zip").chmod(0o600)
            rename_whole(scratch / "zip", file)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise _no_room_for(file, error.strerror) from None
        # It may also be one of the home's files that cannot be read.
        is_ours = error.filename and not str(error.filename).startswith(
            str(file.parent / ".tuneloft-backup-")
        )
        cause = f"{error.strerror}: {error.filename}" if is_ours else error.strerror
        raise InputError(f"Cannot write {file}: {cause}. Check its folder, or choose another.") from None
    return contents


def _copy_database(store: Store, copy: Path, file: Path) -> None:
    """A damaged one is refused, since its copy might replace a good backup."""
    database = store.home.database
    with store.explained(), closing(sqlite3.connect(database, timeout=BUSY_SECONDS)) as connection:
        try:
            connection.execute("VACUUM INTO CAST(? AS TEXT)", [bytes(copy)])
        except sqlite3.DatabaseError as error:
            # Damage can pass for a full disk, or for a broken constraint.
            if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise StoreError(f"Cannot copy {database}. {DAMAGED}") from None
            if code_of(error) in LACK_OF_ROOM:
                raise _no_room_for(file, str(error)) from None
            raise
        chunks = connection.execute("SELECT run_id, sha256, CAST(content AS BLOB) FROM adapterchunk")
        for run_id, digest, content in chunks:
            if hashlib.sha256(content).hexdigest() != digest:
                raise StoreError(f"The adapter of run {run_id} fails its checksum in {database}. {DAMAGED}")


def _no_room_for(file: Path, cause: str | None) -> TuneloftError:
    return TuneloftError(f"Cannot write {file}: {cause}. Choose a disk with more room.")


def _is_backup(file: Path) -> bool:
    if not file.is_file() or not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return LABEL in archive.namelist()


def _write_zip(store: Store, scratch: Path, weights: bool) -> Contents:
    copy = Store(Home(scratch, scratch))
    # A row that cannot be read is the home's, and not the copy's.
    with store.explaining_rows(), Session(copy.engine) as session:
        runs = session.exec(select(Run)).all()
        datasets = session.exec(select(Dataset.id).where(Dataset.status == Status.finished)).all()
        evaluations = session.exec(select(Evaluation).where(Evaluation.status == Status.finished)).all()
        generations = session.exec(select(Generation).filter_by(trial=False)).all()
    copy.engine.dispose()
    in_jobs = [place for run in runs for place in _kept_of(store, run, weights)]
    in_jobs += [store.folder(evaluation).path / ANSWERS.parent for evaluation in evaluations]
    in_jobs += [place for generation in generations for place in _paid_for(store.folder(generation))]
    without_data = [run for run in runs if not set(run.dataset_ids) <= set(datasets)]
    in_jobs += [image for run in without_data for image in _images_in_answers(store.folder(run))]
    in_jobs += _kept_bases(store) if weights else []
    label = Label(format=FORMAT, tuneloft=__version__, revision=known_revisions()[-1], runs=len(runs))
    label.unreadable = len(_without_recipes(runs))
    with zipfile.ZipFile(scratch / "zip", "w", strict_timestamps=False) as archive:
        archive.writestr(LABEL, label.model_dump_json())
        archive.write(scratch / DATABASE, DATABASE)
        _add_datasets(archive, store.home.datasets, datasets)
        for place in in_jobs:
            _add(archive, place, store.home.jobs, "jobs")
    return Contents(runs=len(runs), datasets=len(datasets), notes=list(_left_out(store, runs, weights)))


def _without_recipes(runs: Sequence[Run]) -> list[str]:
    return [run.id for run in runs if isinstance(run.recipe, UnreadableRecipe)]


def _kept_of(store: Store, run: Run, weights: bool) -> Iterator[Path]:
    folder = store.folder(run)
    yield from (
        folder.log,
        folder.inherited,
        folder.path / ANSWERS.parent,
        completions_file(folder.path, 0).parent,
    )
    if run.status == Status.finished and not run.adapter_stored and (weights or run.method != "full"):
        yield folder.result
    if weights or (folder.start / "adapter_config.json").exists():
        yield folder.start


def _paid_for(generation: JobFolder) -> list[Path]:
    """With these, a generation goes on without asking its teacher again."""
    return [generation.path / REPLIES_FILE, generation.path / REPORT_FILE, rows_file(generation.result)]


def _images_in_answers(run: JobFolder) -> list[Path]:
    """Once its dataset is deleted, a run has the only copies of the images that its answers show."""
    if not (run.data / IMAGES).is_dir():
        return []
    lines = (line.decode(errors="replace") for _, line in Records(run.path / ANSWERS).lines())
    return sorted({run.data / IMAGES / image.id for line in lines for image in images_in(line)})


def _add(archive: zipfile.ZipFile, place: Path, root: Path, prefix: str) -> None:
    for path in sorted(place.rglob("*")) if place.is_dir() else [place]:
        if path.is_file() and not path.is_symlink():
            # Weights do not compress.
            how = zipfile.ZIP_STORED if path.suffix == ".safetensors" else zipfile.ZIP_DEFLATED
            archive.write(path, Path(prefix, path.relative_to(root)), how, compresslevel=1)


def _add_datasets(archive: zipfile.ZipFile, root: Path, ids: Sequence[str]) -> None:
    holders: dict[tuple[int, Path], str] = {}
    for id in ids:
        for file in files_in(root / id):
            stat, name = file.stat(), file.relative_to(root / id)
            if stat.st_nlink > 1 and (holder := holders.setdefault((stat.st_ino, name), id)) != id:
                archive.writestr(f"datasets/{id}/{name}{SHARED}", holder)
            else:
                _add(archive, file, root, "datasets")


def _link_shared(root: Path) -> None:
    for note in list(root.glob(f"*/**/*{SHARED}")):
        file = note.with_suffix("")
        holder = note.read_text() if note.stat().st_size < 100 else ""
        source = root.joinpath(holder, *file.relative_to(root).parts[1:])
        if not (JOB_ID.fullmatch(holder) and source.is_file()) or file.exists():
            raise ValueError(f"the rows of {file.relative_to(root)} are missing")
        link_or_copy(source, file)
        note.unlink()


def _kept_bases(store: Store) -> list[Path]:
    """Deleted runs' weights that others were trained on."""
    folders = (path for path in store.home.jobs.glob("*") if JOB_ID.fullmatch(path.name))
    return [path for path in folders if JobFolder(path).kept_as_base.exists()]


def _left_out(store: Store, runs: Sequence[Run], weights: bool) -> Iterator[str]:
    has_full_run = any(run.status == Status.finished and run.method == "full" for run in runs)
    if not weights and (has_full_run or _kept_bases(store)):
        yield "Fully tuned weights are left out. Add --weights to carry them."
    if ids := _without_recipes(runs):
        yield f"These runs' stored recipes cannot be read, and are copied as they are: {', '.join(ids)}."
    if any(run.status != Status.finished and run.step for run in runs):
        yield "Checkpoints are left out: once restored, an unfinished run resumes from its first step."


def restore_backup(store: Store, file: Path) -> Contents:
    """It only adds, so restoring twice, or after an interruption, is safe."""
    with _unpacked(store.home, typed_path(file)) as backup, backup.read() as old:
        runs = old.exec(select(Run)).all()
        datasets = [
            dataset
            for dataset in old.exec(
                select(Dataset).filter_by(status=Status.finished).order_by(col(Dataset.version))
            )
            if (backup.home.datasets / dataset.id).is_dir()
        ]
        for run in runs:
            refuse_if_at_work(store, backup, run)
        new_datasets = [dataset for dataset in datasets if add_dataset(store, backup, dataset)]
        renumbered = list(renumbered_among(store, new_datasets))
        outcomes = [(run, restore_run(store, backup, old, run)) for run in runs]
        generations = [
            one
            for one in old.exec(select(Generation)).all()
            if backup.folder(one).path.is_dir() and add_generation(store, backup, old, one)
        ]
        for folder in _kept_bases(backup):
            if not (place := store.home.jobs / folder.name).exists():
                folder.rename(place)
    new_runs = [run for run, outcome in outcomes if outcome in ("added", "finished")]
    notes = renumbered + [NOTES[outcome].format(run.name) for run, outcome in outcomes if outcome in NOTES]
    if here := sum(outcome == "unchanged" for _, outcome in outcomes):
        notes.append(f"{here} of the backup's {len(runs)} runs were here already, and stay as they are.")
    if generations:
        notes.append(f"Generations added, with their teachers' replies: {len(generations):,}.")
    if any(grader.code or grader.is_judge for one in generations for grader in one.settings.graders):
        notes.append("Some generations carry Python code or name a judge. Check those before they go on.")
    scoring = [one for run in new_runs for one in (*run.recipe.rewards, *run.recipe.graders)]
    if any(one.is_judge for one in scoring):
        notes.append("Some runs name a judge, which gets the text when they are scored. Check its address.")
    if any(run.recipe.trust_remote_code for run in new_runs) or any(one.code for one in scoring):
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
            _link_shared(scratch.datasets)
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
    of_a_job = kind in ("datasets", "jobs") and JOB_ID.fullmatch(id) and stays_inside(inner)
    if name != DATABASE and not of_a_job:
        raise ValueError(f"{name!r} does not belong in it")
    return scratch.jobs.parent if kind == "jobs" else scratch.root


def _checked(scratch: Home, label: Label) -> Store:
    """Ids and adapters' file names become paths, so they get the scrutiny of the zip's own names."""
    try:
        backup = Store(scratch)
    except TuneloftError:
        raise ValueError("its database cannot be opened") from None
    with Session(backup.engine) as session:
        if session.connection().exec_driver_sql("PRAGMA quick_check").scalar() != "ok":
            raise ValueError("its database fails its check")
        runs = session.exec(select(Run)).all()
        others = (job for table in (Evaluation, Generation, Dataset) for job in session.exec(select(table)))
        ids = [id for job in (*runs, *others) for id in (job.id, *job.dataset_ids)]
        paths = session.exec(select(AdapterChunk.path).distinct()).all()
    strays = [id for id in ids if not JOB_ID.fullmatch(id)]
    strays += [path for path in paths if not stays_inside(path)]
    if strays:
        raise ValueError(f"{strays[0]!r} does not belong in it")
    if len(_without_recipes(runs)) > label.unreadable:
        raise ValueError("a run's recipe cannot be read")
    if len(runs) != label.runs:
        raise ValueError(f"it has {len(runs)} of its {label.runs} runs")
    return backup
