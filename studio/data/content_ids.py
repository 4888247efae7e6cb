"""The ids of datasets. Stored homes hold them, so the way that they are made can never change."""

import hashlib
from pathlib import Path

from ..errors import InputError
from .limits import check_file_size
from .readers.folders import PACKED_MARK


def id_of_file(path: Path) -> str:
    try:
        check_file_size(path.stat().st_size)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            file.seek(max(file.tell() - len(PACKED_MARK), 0))
            is_folder = file.read() == PACKED_MARK
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from None
    # The same bytes are another table under another ending. A folder's name says nothing.
    if not is_folder:
        digest.update(Path(path.name.lower().removesuffix(".gz")).suffix.encode(errors="replace"))
    return digest.hexdigest()[:12]


def id_of(*parts: str | None) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
