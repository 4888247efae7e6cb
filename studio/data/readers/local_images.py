"""The images that a table on this machine names. Only those in or beneath its own folder are taken."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from ..images.catalog import fold_path
from ..images.references import IMAGE_FILE, IMAGE_SUFFIX, references_in
from ..table import Row
from . import folders
from .folders import Member

_TEXT_TABLE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|tab)", re.IGNORECASE)
_IMAGE_NAME = re.compile(rf"{IMAGE_SUFFIX} *[\"',;|\]\t\r\n\\]".encode(), re.IGNORECASE)
_BYTES_SEARCHED = 16 * 2**20


def may_name_images(file: Path) -> bool:
    """So that a table of text is not read twice."""
    if not (_TEXT_TABLE.fullmatch(file.suffix) and file.is_file()):
        return False
    try:
        with file.open("rb") as stream:
            # Without its zeros, UTF-16 spells a suffix as UTF-8 does.
            return bool(_IMAGE_NAME.search(stream.read(_BYTES_SEARCHED).replace(b"\0", b"") + b"\n"))
    except OSError:
        return False


def members(file: Path, rows: Iterable[Row]) -> list[Member]:
    """With the file itself, or nothing."""
    folder = file.absolute().parent.resolve()
    names = {name for row in rows for name in references_in(row.cells) if IMAGE_FILE.search(name)}
    listing = cache(_listing)
    paths = {path for name in names for path in _meant_by(name, folder, listing)}
    found = [_member(path.relative_to(folder).as_posix(), path) for path in paths]
    return folders.checked([_member(file.name, file), *found]) if found else []


def _meant_by(name: str, folder: Path, listing: Callable[[Path], dict[str, list[Path]]]) -> list[Path]:
    """In any spelling that the catalog takes, which is left to choose among them."""
    for text in (name, unquote(name)):
        text = text.replace("\\", "/").removeprefix("file://")
        if path := _inside(folder, folder / text):
            return [path]
        places = [folder]
        for step in map(fold_path, Path(text).parts):
            places = [path for place in places for path in listing(place).get(step, ())]
        if found := [path for place in places if (path := _inside(folder, place))]:
            return found
    return []


def _listing(folder: Path) -> dict[str, list[Path]]:
    paths = defaultdict(list)
    with suppress(OSError):
        for path in folder.iterdir():
            paths[fold_path(path.name)].append(path)
    return paths


def _inside(folder: Path, path: Path) -> Path | None:
    try:
        # A link is followed first, so that it cannot lead out.
        path = path.resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        return None
    return path if path.is_relative_to(folder) and path.is_file() else None


def _member(name: str, path: Path) -> Member:
    return Member(name, path.stat().st_size, lambda: path.open("rb"), path=path)
