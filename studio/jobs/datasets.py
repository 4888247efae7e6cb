"""Adding, finding and deleting datasets. Adding returns at once; an import job then reads the file."""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from sqlmodel import Session, col, select

from ..catalog import HUB_ID
from ..data.limits import check_file_size
from ..data.samples import find_sample
from ..errors import ConflictError, InputError
from ..store import history
from ..store.database import Store
from ..store.tables import Dataset, Status
from . import records, states

LOOKS_LIKE_FILE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|xlsx?|parquet|txt|md|gz|zip)|[./].*", re.IGNORECASE)
LOOKS_LIKE_ID = re.compile(r"[0-9a-f]{12}")


def table_folder(store: Store, dataset_id: str) -> Path:
    return store.home.datasets / dataset_id


def add_dataset(store: Store, source: str, config: str | None = None, split: str | None = None) -> Dataset:
    """The dataset that a recipe's `dataset:` names: an id, `sample:NAME`, a path or a Hub id."""
    with store.read() as session:
        known = session.get(Dataset, source)
    if known and (known.active or known.status == Status.finished):
        return known
    if known or LOOKS_LIKE_ID.fullmatch(source):
        raise InputError(f"The dataset {source} is not in this studio. Add its file again.")
    if sample := find_sample(source):
        return _add_file(store, sample.path)
    if path := existing_path(source):
        return _add_file(store, path)
    if LOOKS_LIKE_FILE.fullmatch(source) or not HUB_ID.fullmatch(source):
        raise InputError(f"There is no file {source}. Check the path, or give a Hub id such as owner/name.")
    id = hashlib.sha256(repr((source, config, split)).encode()).hexdigest()[:12]
    with store.write() as session:
        return _enqueue(
            session,
            Dataset(id=id, name=source, source=source, from_hub=True, hub_config=config, hub_split=split),
        )


def existing_path(text: str) -> Path | None:
    """Absolute, because a worker has a working directory of its own."""
    try:
        return Path(text).expanduser().resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        return None


def upload_dataset(store: Store, filename: str, content: BinaryIO) -> Dataset:
    name = _plain_name(filename)
    with tempfile.TemporaryDirectory(dir=store.home.jobs, prefix="upload-") as scratch:
        path = Path(scratch, name)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, 2**20)
        dataset = Dataset(id=_content_id(path), name=name, source="")
        kept = store.folder(dataset).path / "upload" / name
        dataset.source = str(kept)
        with store.write() as session:
            dataset = _enqueue(session, dataset)
            if dataset.active and dataset.source == str(kept) and not kept.exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                path.rename(kept)
    return dataset


def _plain_name(filename: str) -> str:
    """The last part of what the client calls the file, short enough for any file system."""
    name = "".join(filter(str.isprintable, re.split(r"[/\\]", filename)[-1]))
    return name.encode()[-200:].decode(errors="ignore").strip(". ") or "upload"


def _add_file(store: Store, path: Path) -> Dataset:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name the data file itself, such as train.jsonl.")
    dataset = Dataset(id=_content_id(path), name=path.name, source=str(path))
    with store.write() as session:
        return _enqueue(session, dataset)


def _content_id(path: Path) -> str:
    check_file_size(path.stat().st_size)
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    # The same bytes are another table under another ending.
    digest.update(Path(path.name.lower().removesuffix(".gz")).suffix.encode(errors="replace"))
    return digest.hexdigest()[:12]


def _enqueue(session: Session, wanted: Dataset) -> Dataset:
    dataset = session.get(Dataset, wanted.id)
    if dataset and (dataset.active or dataset.status == Status.finished):
        return dataset
    if dataset:
        dataset.name, dataset.source = wanted.name, wanted.source
    dataset = dataset or wanted
    states.enqueue(session, dataset)
    return dataset


def get_dataset(store: Store, id: str) -> Dataset:
    return records.get(store, Dataset, id)


def list_datasets(store: Store) -> list[Dataset]:
    """Newest first, without those whose import did not succeed."""
    usable = col(Dataset.status).not_in([Status.failed, Status.stopped])
    with store.read() as session:
        return list(session.exec(select(Dataset).where(usable).order_by(col(Dataset.created_at).desc())))


def stop_import(store: Store, id: str) -> Dataset:
    return records.stop(store, Dataset, id)


def delete_dataset(store: Store, id: str) -> None:
    with store.write() as session:
        dataset = records.find(session, Dataset, id)
        if dataset.active:
            raise ConflictError(f"{dataset.name} is still being read. Wait for that, then delete it.")
        if states.users_of_dataset(session, id):
            raise ConflictError(f"A job is using {dataset.name}. Let it end, or stop it, first.")
        history.forget(session, dataset)
        session.delete(dataset)
        # Inside the transaction, because adding the same file again gives the same folders.
        shutil.rmtree(table_folder(store, id), ignore_errors=True)
        shutil.rmtree(store.folder(dataset).path, ignore_errors=True)
