"""A table as a file that the studio reads again."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, Literal

from .records import to_json
from .spreadsheets import without_formula
from .table import TableFolder, cell_text

DownloadFormat = Literal["jsonl", "csv"]
MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
# Each piece of a response costs a hop between threads.
ROWS_AT_ONCE = 500


def written_as(table: TableFolder, format: DownloadFormat) -> Iterator[str]:
    """Its readable rows, in pieces."""
    lines = _csv_lines(table) if format == "csv" else (to_json(row.cells) + "\n" for row in table)
    while piece := "".join(islice(lines, ROWS_AT_ONCE)):
        yield piece


def _csv_lines(table: TableFolder) -> Iterator[str]:
    # Without this mark, Excel does not take the file for UTF-8.
    yield "\ufeff"
    columns = table.table.columns
    rows: Iterable[list[Any]] = ([row.cells.get(column) for column in columns] for row in table)
    for cells in chain([columns], rows):
        line = io.StringIO()
        csv.writer(line).writerow(map(_csv_cell, cells))
        yield line.getvalue()


def _csv_cell(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else cell_text(value)
    return without_formula(text)
