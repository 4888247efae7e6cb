"""XLSX workbooks: one sheet, with each cell as the sheet shows it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

from ...errors import InputError
from .. import limits
from ..table import Row, Skip
from . import grid


def read(stream: BinaryIO, notes: list[str]) -> Iterator[Row | Skip]:
    import openpyxl

    try:
        _check_archive(stream)
        # openpyxl warns of styles and extensions, which do not matter here.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        samples = {
            sheet: rows for sheet in visible if (rows := list(islice(_lines(sheet), grid.SAMPLE_ROWS)))
        }
        if not samples:
            return
        # A cover sheet of notes is not a table.
        sheet = max(samples, key=lambda sheet: _promise(samples[sheet]))
        if len(samples) > 1:
            notes.append(f'Of {len(samples)} sheets, "{sheet.title}" was read. Save another alone to use it.')
        header = samples[sheet][grid.find_header(samples[sheet])]
        yield from grid.name_rows(header, _lines(sheet), notes)
    except InputError:
        raise
    except Exception as error:
        # A damaged workbook fails in the zip, XML or openpyxl layer, each with errors of its own.
        raise InputError(f"The workbook is damaged. Save it again, as XLSX or CSV. ({error})") from None


def _check_archive(stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
    if not any(member.filename.startswith("xl/") for member in members):
        raise InputError("The file is a zip archive, not an XLSX workbook. Unzip it, or save it as XLSX.")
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


def _lines(sheet: Any) -> Iterator[grid.Line]:
    # Some writers record a wrong size, which would hide rows.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), 1):
        if grid.filled(cells := [_shown(cell) for cell in row]):
            yield number, cells


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n").replace("_x000D_", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _number(value: float, format: str) -> str:
    """Typing 007, 0.50 or 15% into a sheet stores a number and a format, which together give it back."""
    if shape := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", format):
        digits, decimals, percent = shape.groups("")
        width = len(digits) + len(decimals) + bool(decimals)
        return f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
