"""XLSX workbooks: one sheet, with each cell as the sheet shows it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO
from xml.parsers import expat

from xlfmt import format_value

from ...errors import InputError
from .. import limits
from ..table import Row, Skip
from . import grid

# How a date of three numbers shows depends on the reader's country, so it is always written the ISO way.
_NUMERIC_DATE = re.compile(
    r"(?<![dmy])(?:(?:d{1,2}|m{1,2}|y{2,4})\\?[-/.]){2}(?:d{1,2}|m{1,2}|y{2,4})(?![dmy])", re.I
)


@dataclass
class _Arrangement:
    """What openpyxl does not tell of a sheet that it streams."""

    # By the row where they start: the column and the last row of cells that are merged downwards.
    merged: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    hidden_rows: int = 0
    # Cells whose formula has no stored result, as when a script wrote the workbook.
    uncalculated: int = 0

    def notes(self) -> list[str]:
        hidden = (
            f"Hidden or filtered rows are read too, and the sheet has {self.hidden_rows:,}. "
            "Delete them to leave them out."
        )
        uncalculated = (
            f"Formulas never calculated are read as blank, and the sheet has {self.uncalculated:,}. "
            "Open it in a spreadsheet program, and save it again."
        )
        return [hidden] * bool(self.hidden_rows) + [uncalculated] * bool(self.uncalculated)


def read(stream: BinaryIO, notes: list[str]) -> Iterator[Row | Skip]:
    import openpyxl

    try:
        _check_archive(stream)
        # openpyxl warns of styles and extensions, which do not matter here.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        samples = {
            sheet: rows
            for sheet in visible
            if (rows := list(islice(_lines(sheet, _Arrangement()), grid.SAMPLE_ROWS)))
        }
        if not samples:
            return
        # A cover sheet of notes is not a table.
        sheet = max(samples, key=lambda sheet: _promise(samples[sheet]))
        if len(samples) > 1:
            notes.append(f'Of {len(samples)} sheets, "{sheet.title}" was read. Save another alone to use it.')
        arrangement = _arrangement(sheet)
        notes += arrangement.notes()
        header = grid.choose_header(list(islice(_lines(sheet, arrangement), grid.SAMPLE_ROWS)), notes)
        yield from grid.name_rows(header, _lines(sheet, arrangement), notes)
    except InputError:
        raise
    except Exception as error:
        # A damaged workbook fails in the zip, XML or openpyxl layer, each with errors of its own.
        raise InputError(f"The workbook is damaged. Save it again, as XLSX or CSV. ({error})") from None


def _check_archive(stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    limits.check_expansion(stream.seek(0, 2), unpacked)
    if unpacked > limits.MAX_WORKBOOK_BYTES:
        size = limits.MAX_WORKBOOK_BYTES >> 30
        raise InputError(f"The workbook decompresses to over the limit of {size} GB. Save it as CSV.")


def _promise(sample: list[grid.Line]) -> tuple[bool, bool]:
    position = grid.find_header(sample)
    has_body = position < len(sample) - 1
    return has_body and grid.known_header(sample) is not None, has_body and grid.filled(
        sample[position][1]
    ) > 1


def _arrangement(sheet: Any) -> _Arrangement:
    from openpyxl.worksheet.cell_range import CellRange

    found = _Arrangement()
    # The tags opened in the current cell. A formula's result may be empty only if it is text.
    opened: list[str] = []
    is_text = False

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal is_text
        name = tag.rpartition(" ")[2]
        opened.append(name)
        if name == "c":
            opened.clear()
            is_text = attributes.get("t") == "str"
        elif opened == ["f"] and not is_text:
            found.uncalculated += 1
        elif name == "mergeCell":
            span: Any = CellRange(attributes["ref"])
            found.merged.setdefault(span.min_row, []).append((span.min_col - 1, span.max_row))
        elif name == "row" and attributes.get("hidden") in ("1", "true"):
            found.hidden_rows += 1

    def text(content: str) -> None:
        if opened == ["f", "v"] and not is_text:
            found.uncalculated -= 1
            opened.clear()

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = start
    parser.CharacterDataHandler = text
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return found


def _lines(sheet: Any, arrangement: _Arrangement) -> Iterator[grid.Line]:
    # Some writers record a wrong size, which would hide rows.
    sheet.reset_dimensions()
    # By column: the text of a merged cell above, and the last row that it covers.
    covering: dict[int, tuple[str, int]] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell) for cell in row]
        covering = {column: cover for column, cover in covering.items() if cover[1] >= number}
        if grid.filled(cells):
            for column, (text, _) in covering.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
            yield number, cells
        starting = arrangement.merged.get(number, ())
        covering |= {column: (cells[column], last) for column, last in starting if column < len(cells)}


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n").replace("_x000D_", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    format = cell.number_format or "General"
    if isinstance(value, int | float) and format.lower() in ("general", "@"):
        # How many digits show depends on the column's width, so all are kept.
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    elif isinstance(value, datetime.datetime) and _NUMERIC_DATE.search(format):
        if value.time() == datetime.time():
            return value.date().isoformat()
        format = _NUMERIC_DATE.sub("yyyy-mm-dd", format)
    try:
        # Formats pad with spaces, to line figures up.
        return str(format_value(value, format)).strip()
    except ArithmeticError:
        # Too large for its format, where the sheet shows only "###".
        return str(value)
