"""Adding, finding and deleting datasets. Adding returns at once; an import job then reads the file."""

import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO, Protocol

import httpx
from pydantic import BaseModel
from sqlmodel import Session, col, select

from ..data.content_ids import id_of, id_of_file
from ..data.importing import with_its_images
from ..data.readers import folders
from ..data.samples import find_sample
from ..errors import InputError
from ..files import as_text, typed_path
from ..models.catalog import HUB_ID
from ..queue import kinds, states
from ..store.database import Store, table_folder
from ..store.tables import Dataset, Run, RunSummary, Status, run_summaries
from . import records, versions
from .dependents import Dependents
from .removals import Removals

LOOKS_LIKE_FILE = re.compile(
    r".*\.(jsonl?|ndjson|csv|tsv|xlsx?|parquet|txt|md|gz|zip|pdf|docx|html?)|[./].*", re.IGNORECASE
)
LOOKS_LIKE_ID = re.compile(r"[0-9a-f]{12}")
HUB_SECONDS = 10


def add_dataset(store: Store, source: str, config: str | None = None, split: str | None = None) -> Dataset:
    """What a recipe's `dataset:` names: an id, `NAME@VERSION`, `sample:NAME`, a path or a Hub id."""
    config, split = config and as_text(config), split and as_text(split)
    with store.read() as session:
        known = session.get(Dataset, as_text(source))
        if known is None and "@" in source and not existing_path(source):
            known = versions.named_version(session, as_text(source))
    if known and (known.active or known.status == Status.finished):
        return _part_of(store, known, config, split)
    if known or LOOKS_LIKE_ID.fullmatch(source):
        raise InputError(f"The dataset {source} is not in this studio. Add its file again.")
    sample = find_sample(source)
    if path := sample.path if sample else existing_path(source):
        _check_is_whole(path.name, split)
        return _add_file(store, path)
    if LOOKS_LIKE_FILE.fullmatch(source) or not HUB_ID.fullmatch(source):
        raise InputError(f"There is no file {source}. Check the path, or give a Hub id such as owner/name.")
    return _add_from_hub(store, source, config, split)


def read_again(store: Store, id: str) -> None:
    """Queue an import that was stopped or failed, for a job that knows the dataset by its id alone."""
    with store.read() as session:
        known = session.get(Dataset, id)
    if known is None or known.active or known.status == Status.finished:
        return
    again: Dataset | None
    if known.from_hub:
        again = _add_from_hub(store, known.source, known.hub_config, known.hub_split, known.hub_revision)
    else:
        again = _add_file(store, path) if (path := existing_path(known.source)) else None
    if again is None or again.id != id:
        raise InputError(
            f"{known.name} was never read to its end, and has gone or changed since. "
            "Put it back as it was, or start a new run."
        )


def _part_of(store: Store, known: Dataset, config: str | None, split: str | None) -> Dataset:
    """A Hub dataset's id with another config or split means that part of the same commit."""
    wanted = config or known.hub_config, split or known.hub_split
    if not known.from_hub:
        _check_is_whole(known.name, split)
    elif wanted != (known.hub_config, known.hub_split):
        return _add_from_hub(store, known.source, *wanted, known.hub_revision)
    return known


def _check_is_whole(name: str, split: str | None) -> None:
    if split and "[" in split:
        raise InputError(
            f"{name} is a file, and {split} takes a part only of a Hub dataset. "
            "Leave the split out, and give a file with just the rows that you want."
        )


def existing_path(text: str) -> Path | None:
    """Absolute, because a worker has a working directory of its own."""
    try:
        return typed_path(text).resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        return None


def upload_dataset(store: Store, filename: str, content: BinaryIO, version_of: str | None = None) -> Dataset:
    """It is the next version of the dataset with the id `version_of`, or else of one with the same name."""
    earlier = records.get(store, Dataset, version_of) if version_of else None
    return _add_copy(store, _plain_name(filename), content, earlier=earlier)


class Upload(Protocol):
    filename: str | None
    file: BinaryIO


def upload_files(store: Store, uploads: Upload | Sequence[Upload]) -> Dataset:
    """As one dataset. A browser names a folder's files by paths that begin with the folder's name."""
    uploads = uploads if isinstance(uploads, Sequence) else [uploads]
    names = [upload.filename or "" for upload in uploads]
    if len(uploads) == 1:
        return upload_dataset(store, names[0], uploads[0].file)
    folder = names[0].partition("/")[0]
    is_folder = folder.strip(".") and all(name.startswith(folder + "/") for name in names)
    members = folders.checked(
        _member(name.removeprefix(folder + "/") if is_folder else name, upload.file)
        for name, upload in zip(names, uploads, strict=True)
    )
    first = min(name.rpartition("/")[2] for name in names)
    with folders.packed(members, store.home.jobs) as content:
        return upload_dataset(store, folder if is_folder else f"{first} and {len(names) - 1:,} more", content)


def _member(name: str, content: BinaryIO) -> folders.Member:
    size = content.seek(0, 2)
    content.seek(0)
    return folders.Member(name, size, lambda: nullcontext(content))


def members_of(path: Path) -> list[folders.Member] | None:
    """What is packed into one dataset: a folder's files, or a table and its images. None for a lone file."""
    if path.is_dir():
        return folders.in_folder(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file or a folder. Name the data itself, such as train.jsonl.")
    return with_its_images(path) or None


def _add_file(store: Store, path: Path) -> Dataset:
    if (members := members_of(path)) is not None:
        with folders.packed(members, store.home.jobs) as packed:
            return _add_copy(store, _plain_name(as_text(path.name)), packed, as_text(str(path)))
    id = id_of_file(path)
    with store.read() as session:
        known = session.get(Dataset, _id_beyond_doubt(session, id))
    if known and _is_usable(store, known):
        return known
    with path.open("rb") as content:
        return _add_copy(store, _plain_name(as_text(path.name)), content, as_text(str(path)))


def _add_copy(
    store: Store, name: str, content: BinaryIO, source: str | None = None, earlier: Dataset | None = None
) -> Dataset:
    """The id and the rows both come from one private copy, whatever becomes of the original."""
    with tempfile.TemporaryDirectory(dir=store.home.jobs, prefix="upload-") as scratch:
        path = Path(scratch, name)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, 2**20)
        id = id_of_file(path)
        with store.write() as session:
            wanted = Dataset(id=_id_beyond_doubt(session, id), name=name, source="")
            kept = kinds.copy_of(store, wanted)
            wanted.source = source or str(kept)
            if (known := session.get(Dataset, wanted.id)) and _is_usable(store, known):
                return known
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.replace(kept)
            # Files of one name in two folders are two datasets.
            alike = {"source": source} if source else {"name": name}
            return _enqueue(
                store, session, wanted, earlier or versions.last_like(session, from_hub=False, **alike)
            )


def add_version(store: Store, wanted: Dataset, earlier: Dataset, keep_copy: Callable[[], None]) -> Dataset:
    """Unless it is here already. `keep_copy` leaves what its import job reads."""
    with store.write() as session:
        if (known := session.get(Dataset, wanted.id)) and _is_usable(store, known):
            return known
        keep_copy()
        return _enqueue(store, session, wanted, earlier)


def _id_beyond_doubt(session: Session, id: str) -> str:
    """One that may hold another file's rows keeps them, since runs were trained on them."""
    known = session.get(Dataset, id)
    return id_of(id) if known and known.caveat else id


def _plain_name(filename: str) -> str:
    """The last part of what the client calls the file, short enough for any file system."""
    name = "".join(filter(str.isprintable, re.split(r"[/\\]", filename)[-1]))
    return name.encode()[-200:].decode(errors="ignore").strip(". ") or "upload"


def _add_from_hub(
    store: Store, hub_id: str, config: str | None, split: str | None, commit: str | None = None
) -> Dataset:
    commit = commit or _newest_commit(store, hub_id)
    part = {"from_hub": True, "source": hub_id, "hub_config": config, "hub_split": split}
    id = id_of(hub_id, config, split, commit) if commit else id_of(hub_id, config, split)
    with store.write() as session:
        if commit is None:
            copies = select(Dataset).filter_by(**part, status=Status.finished)
            if copy := session.exec(copies.order_by(col(Dataset.ended_at).desc())).first():
                copy.caveat = (
                    f"The Hub did not give {hub_id} when it was last asked, so the rows that were read on "
                    f"{copy.created_at:%Y-%m-%d} are used. It may have changed since."
                )
                return copy
        if (known := session.get(Dataset, id)) and _is_usable(store, known):
            known.caveat = None
            return known
        wanted = Dataset.model_validate({**part, "id": id, "name": hub_id, "hub_revision": commit})
        return _enqueue(store, session, wanted, versions.last_like(session, **part))


def _newest_commit(store: Store, hub_id: str) -> str | None:
    """None if the Hub does not say. The import job then finds out why, and what to do."""
    from huggingface_hub import HfApi, errors

    try:
        api = HfApi(token=store.home.hub_token() or None)
        return api.dataset_info(hub_id, timeout=HUB_SECONDS).sha
    except (httpx.HTTPError, errors.OfflineModeIsEnabled, ValueError):
        return None


def _is_usable(store: Store, dataset: Dataset) -> bool:
    has_rows = dataset.table is not None and (table_folder(store, dataset.id) / "table.json").exists()
    return dataset.active or (dataset.status == Status.finished and has_rows)


def _enqueue(store: Store, session: Session, wanted: Dataset, earlier: Dataset | None = None) -> Dataset:
    """It becomes the next version of `earlier`, unless it has been a version before."""
    dataset = session.get(Dataset, wanted.id) or wanted
    if earlier and (dataset is wanted or dataset.status != Status.finished):
        versions.make_next(session, dataset, earlier)
    dataset.name, dataset.source, dataset.table = wanted.name, wanted.source, None
    # Nothing vouches for rows that are there already, as after a lost database.
    shutil.rmtree(table_folder(store, dataset.id), ignore_errors=True)
    states.enqueue(session, dataset)
    return dataset


def list_datasets(store: Store) -> list[Dataset]:
    """Newest first, without those whose import did not succeed."""
    usable = select(Dataset).where(versions.NOT_FAILED)
    with store.read() as session:
        return list(session.exec(usable.order_by(col(Dataset.created_at).desc())))


class DatasetUse(BaseModel):
    run: RunSummary
    dataset_id: str
    version: int


def uses_of(store: Store, id: str) -> list[DatasetUse]:
    """The runs that train on any of a dataset's versions, mix it in, or hold it out. Newest first."""
    with store.read() as session:
        dependents, uses = Dependents(store, session), []
        for one in versions.family_of(session, kinds.find(session, Dataset, id)):
            query = run_summaries().where(col(Run.id).in_([run.id for run in dependents.reading(one.id)]))
            rows = session.connection().execute(query).mappings()
            uses += [
                DatasetUse(run=RunSummary(**row), dataset_id=one.id, version=one.version) for row in rows
            ]
    return sorted(uses, key=lambda use: use.run.created_at, reverse=True)


def delete_dataset(store: Store, id: str) -> None:
    with store.write() as session:
        dataset = kinds.find(session, Dataset, id)
        Removals(store, session).of_dataset(dataset).check()
        versions.retire(session, dataset)
        records.forget(session, dataset)
        # Inside the transaction, because adding the same file again gives the same folders.
        shutil.rmtree(table_folder(store, id), ignore_errors=True)
        shutil.rmtree(store.folder(dataset).path, ignore_errors=True)
