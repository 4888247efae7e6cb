"""The images of a folder or a zip: stored for a table to name, or made a table by their folders' names."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from ...errors import InputError
from ...protocol.specs import Progress
from .. import limits
from ..images.catalog import ImageWriter, fold_path
from ..images.decoding import too_many_bytes
from ..images.references import references_in
from ..table import Row, TableFolder
from ..wording import listed
from . import folders
from .folders import Member

IMAGE_FOLDERS = "Image folders"
# Fewer than these beside a table that names none are its logo, or a chart in its README.
_MORE_THAN_STRAYS = 10


def store(files: list[Member], scratch: Path, images: ImageWriter, progress: Progress) -> None:
    for place, member in enumerate(files):
        progress("Checking images", place, len(files))
        if member.size > limits.MAX_IMAGE_BYTES:
            images.refuse(too_many_bytes().problem, member.name)
        elif path := (file := folders.on_disk(member, scratch / "image")).path:
            images.add(path.read_bytes(), member.name)
        else:
            images.refuse(file.problem or folders.NOT_READ, member.name)


def are_meant_for(tables: Iterable[TableFolder], files: list[Member]) -> bool:
    """A template may make a file's name from any cell, as `{id}.jpg` does."""
    if len(files) >= _MORE_THAN_STRAYS or not files:
        return bool(files)
    stems = {_stem(file.name) for file in files}
    for row in (row for table in tables for row in table):
        short = (value for value in row.cells.values() if isinstance(value, str) and len(value) < 300)
        if not stems.isdisjoint(map(_stem, (*short, *references_in(row.cells)))):
            return True
    return False


def _stem(name: str) -> str:
    path = fold_path(unquote(name).strip().replace("\\", "/"))
    return posixpath.splitext(posixpath.basename(path))[0]


def labels_of(files: list[Member]) -> dict[str, str]:
    """By each image's path: the folder that it lies in. Images above the labels' folders have none."""
    holders = {file.name: posixpath.dirname(file.name) for file in files}
    top = posixpath.commonpath(list(holders.values())) if all(holders.values()) and files else ""
    return {name: posixpath.basename(holder) for name, holder in holders.items() if holder != top}


def labelled_rows(files: list[Member], name: str, notes: list[str]) -> Iterator[Row]:
    labels = labels_of(files)
    if len(counts := Counter(labels.values())) < 2:
        raise InputError(
            f"{name} holds images, and nothing that says what to answer for them. Put them in a folder for "
            "each label, or add a CSV with the columns `image`, `question` and `answer`."
        )
    shown = listed([f"{label} ({count:,})" for label, count in counts.most_common()])
    notes.append(f"Each image is labelled with the name of its folder: {shown}.")
    cells = ({"image": file.name, "label": labels.get(file.name)} for file in files)
    return (Row(number, row) for number, row in enumerate(cells, 1))
