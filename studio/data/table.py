"""A table folder: a dataset's rows as they were typed, before any meaning is given to its columns.

table.json    the Table
rows.*        the rows as they were read, by number
unreadable.*  why each of the others could not be read
changes.*     in an edited version: each row that differs from those, or null if it is excluded
images/       its images, by id. `images.json` says which of them each path or address means
"""

import hashlib
import heapq
import json
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..errors import InputError, NotFoundError
from ..files import bytes_in
from . import limits, provenance
from .images.catalog import ImageWriter
from .images.references import may_embed, with_images_stored
from .records import ChangedRecords, Records, RecordWriter, to_json

Cells = dict[str, Any]
ZERO_BYTES = "It holds zero bytes, as a crash leaves them. Check that the file is whole."


@dataclass(frozen=True, slots=True)
class Row:
    # As the user's editor counts: the line of a JSONL or text file, the row of a sheet, the place in a list.
    number: int
    # Text, None, or lists and objects as JSON has them. A column that the row lacks is absent.
    cells: Cells


@dataclass(frozen=True, slots=True)
class Skip:
    """A row that cannot be used, and why."""

    row: int
    reason: str


class Table(BaseModel):
    columns: list[str]
    rows: int
    unreadable: int
    # SHA-256 of the rows and their numbers, so the same whatever the encoding or compression.
    checksum: str
    # Of the table folder.
    size_bytes: int
    format: str
    # What the reader decided on the user's behalf, such as which sheet to read.
    notes: list[str] = []
    # The models that its rows say they were written by.
    teachers: list[str] = []
    # The different images that are stored with it.
    images: int = 0

    @property
    def source_rows(self) -> int:
        """Readable or not."""
        return self.rows + self.unreadable


class Edit(BaseModel):
    """How a version differs from the one that it was edited from."""

    # The version that was read from a file or the Hub. All that are edited from it share its row numbers.
    base_id: str
    edited: int = 0
    excluded: int = 0
    added: int = 0
    note: str = ""
    # The disk has no hard links, so the unchanged rows could not be shared.
    copied: bool = False


class TableFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = Table.model_validate_json((path / "table.json").read_bytes())
        rows, unreadable = Records(path / "rows"), Records(path / "unreadable")
        self.changes = {
            number: None if line == b"null\n" else line for number, line in Records(path / "changes").lines()
        }
        self._rows = ChangedRecords(rows, self.changes) if self.changes else rows
        self._unreadable = (
            ChangedRecords(unreadable, dict.fromkeys(self.changes)) if self.changes else unreadable
        )

    def __iter__(self) -> Iterator[Row]:
        return (Row(*record) for record in self._rows)

    def with_unreadable(self) -> Iterator[Row | Skip]:
        """Every row of the source, in order."""
        skips = (Skip(*record) for record in self._unreadable)
        return heapq.merge(self, skips, key=row_number)

    def page(self, offset: int = 0, limit: int = 50) -> list[Row]:
        return [Row(*record) for record in self._rows.page(offset, limit)]

    def unreadable(self, offset: int = 0, limit: int = 50) -> list[Skip]:
        return [Skip(*record) for record in self._unreadable.page(offset, limit)]

    def cells(self, number: int) -> Cells | None:
        cells: Cells | None = self._rows.find(number)
        return cells

    def why_unreadable(self, number: int) -> str | None:
        reason: str | None = self._unreadable.find(number)
        return reason

    def row(self, number: int) -> Row:
        if (cells := self.cells(number)) is None:
            raise NotFoundError(f"The dataset has no readable row {number}.")
        return Row(number, cells)

    def search(self, query: str, offset: int = 0, limit: int = 50) -> list[Row]:
        """Rows with a cell that holds the text, in any case. Reads only as far as the page needs."""
        wanted = query.casefold()
        as_stored = to_json(wanted)[1:-1]
        likely = (
            Row(number, json.loads(line))
            for number, line in self._rows.lines()
            if as_stored in line.decode().casefold()
        )
        found = (row for row in likely if any(wanted in text.casefold() for text in texts_in(row.cells)))
        return list(islice(found, max(offset, 0), max(offset + limit, 0)))


def row_number(item: Row | Skip) -> int:
    return item.number if isinstance(item, Row) else item.row


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A column's or a role's name without its case, spacing or punctuation."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    # Not \W, which would take the vowel signs out of Indic and Thai names.
    return re.sub(rf"[\s\u200b\ufeff{re.escape(string.punctuation)}]+", "_", plain).strip("_")


def cell_text(value: Any) -> str:
    """A cell as it appears in a prompt or on a page. Nothing is never the word "None"."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return ", ".join(cell_text(item) for item in value if item is not None)
    return json.dumps(value, ensure_ascii=False)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    else:
        yield cell_text(value)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def write_table(
    folder: Path,
    source: Iterable[Row | Skip],
    format: str,
    notes: list[str],
    images: ImageWriter | None = None,
) -> Table:
    """Fill a table folder. `notes` is read once the rows are, so a reader may add to it as it goes."""
    columns: dict[str, Any] = {}
    checksum, teachers = hashlib.sha256(), list[str]()
    with RecordWriter(folder / "rows") as rows, RecordWriter(folder / "unreadable") as unreadable:
        for item in source:
            line = encode_row(item) if isinstance(item, Row) else item
            if images and isinstance(item, Row) and isinstance(line, bytes) and may_embed(line):
                line = encode_row(Row(item.number, with_images_stored(item.cells, images)))
            if isinstance(line, Skip):
                line = to_json(line.reason).encode(errors="replace")
                unreadable.add_encoded(row_number(item), line)
            elif isinstance(item, Row):
                rows.add_encoded(item.number, line)
                columns.update(item.cells)
                provenance.note_teacher(teachers, item.cells)
            checksum.update(b"%d %b\n" % (row_number(item), line))
            limits.check_file_size(rows.size)
            limits.check_columns(len(columns))
    if not rows.count:
        raise nothing_readable(Records(folder / "unreadable"))
    checksum.update(images.finish() if images else b"")
    table = Table(
        columns=list(columns),
        rows=rows.count,
        unreadable=unreadable.count,
        checksum=checksum.hexdigest(),
        size_bytes=bytes_in(folder),
        format=format,
        notes=list(dict.fromkeys(notes + provenance.model_written(teachers))),
        teachers=teachers,
        images=len(images.catalog.marks) if images else 0,
    )
    (folder / "table.json").write_text(table.model_dump_json(indent=2), encoding="utf-8")
    return table


def nothing_readable(unreadable: Records) -> InputError:
    for number, reason in unreadable.page(0, 1):
        return InputError(f"No usable rows: none can be read. Row {number}: {reason}")
    return InputError("No usable rows: the data is empty, or only names its columns. Add some rows.")


def encode_row(row: Row) -> bytes | Skip:
    limits.check_columns(len(row.cells))
    if is_too_deep(row.cells):
        raise limits.row_too_deep(row.number)
    text = to_json(row.cells)
    if len(text) > limits.MAX_ROW_CHARACTERS:
        raise limits.row_too_large(row.number)
    if "\\u0000" * 4 in text:
        return Skip(row.number, ZERO_BYTES)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return Skip(row.number, "It holds a broken character. Retype it, and save the file as UTF-8.")
