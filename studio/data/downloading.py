"""Rows as a file to download. The studio reads a table's again."""

import base64
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal

from .images.decoding import media_type
from .images.marks import MARK
from .images.store import IMAGES, ImageStore
from .records import to_json
from .table import TableFolder, cell_text

DownloadFormat = Literal["jsonl", "csv"]
MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
# Each piece of a response costs a hop between threads.
ROWS_AT_ONCE = 500
# A spreadsheet runs a cell that starts with one of these as a formula. Some trim its spaces first.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")


def written_as(table: TableFolder, format: DownloadFormat) -> Iterator[str]:
    """Its readable rows, in pieces. Images that came inside the rows go out as data URLs."""
    lines = _table_as_csv(table) if format == "csv" else (to_json(row.cells) + "\n" for row in table)
    if table.table.images:
        images = ImageStore(table.path / IMAGES)
        yield from (MARK.sub(lambda mark: _data_url(images, mark[3]) or mark[0], line) for line in lines)
    while piece := "".join(islice(lines, ROWS_AT_ONCE)):
        yield piece


def _data_url(images: ImageStore, id: str) -> str | None:
    if id not in images:
        return None
    content = images.path(id).read_bytes()
    return f"data:{media_type(content)};base64,{base64.b64encode(content).decode()}"


def csv_lines(header: Iterable[str], rows: Iterable[Iterable[str | float | None]]) -> Iterator[str]:
    """No cell runs as a formula."""
    # Without this mark, Excel does not take the file for UTF-8.
    yield "\ufeff" + _csv_line(header)
    yield from map(_csv_line, rows)


def without_formula(text: str) -> str:
    is_formula = text.lstrip(" \n").startswith(FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _csv_line(cells: Iterable[str | float | None]) -> str:
    line = io.StringIO()
    # In quotes, a semicolon or a tab cannot begin another cell.
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(without_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()


def _table_as_csv(table: TableFolder) -> Iterator[str]:
    columns = table.table.columns
    return csv_lines(columns, ([_csv_cell(row.cells.get(column)) for column in columns] for row in table))


def _csv_cell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else cell_text(value)
