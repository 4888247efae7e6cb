"""An edited table folder: its changes, beside hard links to the files of the table that it comes from.

So it takes the room of its changes, and stays whole when that table is deleted.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import atomic_write, bytes_in, files_in, link_or_copy, remove, remove_partial
from . import limits
from .records import Records, RecordWriter
from .table import Cells, Row, Skip, Table, TableFolder, cell_text, encode_row, is_too_deep

# By row number: its cells, or None to exclude it.
RowChanges = Mapping[int, Cells | None]


def as_cells(values: Mapping[str, Any], row: str) -> Cells:
    """As a file's row would be read: a number or a truth is text. `row` is what an error calls it."""
    if is_too_deep(values):
        raise InputError(
            f"{row} is nested over {limits.MAX_NESTING} levels deep, which is the limit. Flatten it."
        )
    try:
        json.dumps(values, allow_nan=False)
    except ValueError:
        raise InputError(f"{row} holds NaN or Infinity, which JSON lacks. Write null, or text.") from None
    cells = {
        name: cell_text(cell) if isinstance(cell, int | float) else cell for name, cell in values.items()
    }
    if isinstance(problem := encode_row(Row(1, cells)), Skip):
        raise InputError(f"{row} cannot be kept. {problem.reason}")
    return cells


def last_number(folder: Path) -> int:
    """The highest that any row has or had."""
    return max(Records(folder / stem).last_number() for stem in ("rows", "unreadable", "changes"))


def shares_rows(one: Path, other: Path) -> bool:
    with suppress(FileNotFoundError):
        return (one / "rows.jsonl").samefile(other / "rows.jsonl")
    return False


def shared_bytes(folder: Path) -> int:
    """Those that another table folder holds too."""
    with suppress(FileNotFoundError):
        return sum(stat.st_size for stat in map(Path.stat, files_in(folder)) if stat.st_nlink > 1)
    return 0


def write_edited(earlier: TableFolder, changes: RowChanges, path: Path) -> Table:
    """The table folder `path`, whole or not at all."""
    table, lines = earlier.table.model_copy(), dict(earlier.changes)
    columns, checksum = dict.fromkeys(table.columns), hashlib.sha256(table.checksum.encode())
    for number, cells in sorted(changes.items()):
        line = None if cells is None else encode_row(Row(number, cells))
        if isinstance(line, Skip):
            raise InputError(f"Row {number} cannot be kept. {line.reason}")
        table.rows += (cells is not None) - (earlier.cells(number) is not None)
        table.unreadable -= earlier.why_unreadable(number) is not None
        lines[number] = line
        columns |= dict.fromkeys(cells or ())
        checksum.update(b"%d %b\n" % (number, line or b""))
    if not table.rows:
        raise InputError("That would exclude every row. Keep or add one, or delete the dataset.")
    limits.check_columns(len(columns))
    table.columns, table.checksum = list(columns), checksum.hexdigest()
    # A save that was killed before its record was made may have left either.
    remove_partial(path)
    remove(path)
    with atomic_write(path) as folder:
        with RecordWriter(folder / "changes") as records:
            for number, line in sorted(lines.items()):
                records.add_encoded(number, (line or b"null").rstrip(b"\n"))
        for file in files_in(earlier.path):
            if file.name != "table.json" and not (link := folder / file.relative_to(earlier.path)).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(file, link)
        table.size_bytes = bytes_in(folder)
        (folder / "table.json").write_text(table.model_dump_json(indent=2), encoding="utf-8")
    return table
