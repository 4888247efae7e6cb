"""Tells whether a folder of weights is still as it was written."""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ..files import files_in

FILE_NAME = "seal.json"
BLOCK_BYTES = 4 * 2**20


class SealedFile(BaseModel):
    size: int
    # Against accidents only, and several times as fast as SHA-256 on a checkpoint of many gigabytes.
    crc32: int


class Seal(BaseModel):
    folder: str
    files: dict[str, SealedFile]


def seal(written: Path, name: str) -> None:
    """`name` is the one that the folder is about to get."""
    files = {
        path.relative_to(written).as_posix(): SealedFile(size=path.stat().st_size, crc32=_crc32(path))
        for path in files_in(written)
    }
    (written / FILE_NAME).write_text(Seal(folder=name, files=files).model_dump_json(), encoding="utf-8")


def damage(folder: Path, needed: Iterable[str]) -> str | None:
    """What is wrong, if anything. Without a seal, each `needed` pattern has to match a well-formed file."""
    try:
        sealed = Seal.model_validate_json((folder / FILE_NAME).read_bytes())
    except FileNotFoundError:
        missing = (f"{pattern} is missing" for pattern in needed if not any(folder.glob(pattern)))
        malformed = (f"{path.name} is not whole" for path in files_in(folder) if not is_well_formed(path))
        return next(missing, None) or next(malformed, None)
    except ValidationError:
        return f"{FILE_NAME} is not whole"
    if sealed.folder != folder.name:
        return f"it was written as {sealed.folder}"
    for name, expected in sealed.files.items():
        if not (path := folder / name).is_file():
            return f"{name} is missing"
        if (size := path.stat().st_size) != expected.size:
            return f"{name} has {size:,} bytes in place of {expected.size:,}"
        if _crc32(path) != expected.crc32:
            return f"{name} fails its checksum"
    return None


def is_well_formed(path: Path) -> bool:
    """As far as the file's own format can tell."""
    try:
        return _FORMATS.get(path.suffix, Path.is_file)(path)
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile):
        return False


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value


def _is_json(path: Path) -> bool:
    return json.loads(path.read_bytes()) is not None


def _is_zip(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.testzip() is None


def _is_safetensors(path: Path) -> bool:
    """The library's own reader needs numpy or torch, which the commands do without."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(header_bytes) if header_bytes < size else b"")
    ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
    return bool(8 + header_bytes + max(ends, default=0) == size)


_FORMATS: dict[str, Callable[[Path], bool]] = {
    ".json": _is_json,
    ".pt": _is_zip,
    ".pth": _is_zip,
    ".safetensors": _is_safetensors,
}
