"""Several uploaded files, or an uploaded folder, become one dataset."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import BinaryIO, Protocol

from ..data.readers import folders
from ..store.database import Store
from ..store.tables import Dataset
from .datasets import upload_dataset


class Upload(Protocol):
    filename: str | None
    file: BinaryIO


def upload_files(store: Store, uploads: Upload | Sequence[Upload]) -> Dataset:
    """A browser names the files of a folder by their paths, which begin with the folder's own name."""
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
