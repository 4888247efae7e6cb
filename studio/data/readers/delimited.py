"""CSV and TSV with any usual separator. Every cell is text."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, TextIO

from .. import limits
from ..layouts import recognise
from ..table import Row, Skip
from . import grid
from .decoding import lines

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS = 2**18


@dataclass(frozen=True)
class _Dialect:
    separator: str
    # False where a quotation mark is just a character, as in most TSV.
    quoted: bool = True
    # True where a space follows each separator.
    spaced: bool = False


def has_known_header(text: TextIO) -> bool:
    """Spreadsheets save tab-separated text as .txt."""
    start = _start_of(text)
    return any(grid.known_header(_sample(start, _Dialect(mark))) is not None for mark in "\t,;")


def read(text: TextIO, usual_separator: str, notes: list[str]) -> Iterator[Row | Skip]:
    start = _start_of(text)
    separators = dict.fromkeys(usual_separator + _SEPARATORS)
    dialect = max((_dialect(start, mark) for mark in separators), key=lambda choice: _fit(start, choice))
    if sample := _sample(start, dialect):
        yield from grid.name_rows(sample[grid.find_header(sample)], _records(text, dialect), notes)


def _start_of(text: TextIO) -> str:
    start = text.read(_SAMPLE_CHARACTERS)
    text.seek(0)
    return start


def _sample(start: str, dialect: _Dialect) -> list[grid.Line]:
    records = _records(io.StringIO(start), dialect)
    found = (record for record in records if not isinstance(record, Skip) and grid.filled(record[1]))
    return list(islice(found, grid.SAMPLE_ROWS))


def _dialect(start: str, separator: str) -> _Dialect:
    dialect = _Dialect(separator)
    if not (sample := _sample(start, dialect)):
        return dialect
    header = sample[grid.find_header(sample)][1]
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        return replace(dialect, spaced=True)
    if separator == "\t":
        # A writer that quotes leaves no mark loose in a cell, and only it can put a line break in one.
        cells = re.split(r"[\t\n]", start)[:-1]
        has_loose_mark = any('"' in cell and not re.fullmatch(r'"([^"]|"")*"', cell) for cell in cells)
        spans_cells = any("\n" in cell or "\t" in cell for _, row in sample for cell in row)
        bare = replace(dialect, quoted=False)
        if has_loose_mark and '"' not in start.partition("\n")[0]:
            return bare if not spans_cells or _is_rectangle(_sample(start, bare)) else dialect
    return dialect


def _is_rectangle(sample: list[grid.Line]) -> bool:
    return len({len(cells) for _, cells in sample[grid.find_header(sample) :]}) == 1


def _fit(start: str, dialect: _Dialect) -> tuple[bool, bool, float]:
    """How well a separator explains the file: known names, then rows as wide as the header."""
    if not (sample := _sample(start, dialect)):
        return False, False, 0
    position = grid.find_header(sample)
    header = sample[position][1]
    regular = sum(len(cells) == len(header) for _, cells in sample[position:]) / len(sample)
    is_known = recognise(header) is not None and position == grid.known_header(sample)
    # A single column of sentences has commas in it, though not in its header.
    is_lone_known = position == 0 and recognise(header) is not None and regular == 1
    return is_known or is_lone_known, len(header) > 1 and regular > 0.5, regular


def _records(text: TextIO, dialect: _Dialect) -> Iterator[grid.Line | Skip]:
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    unread = lines(text)
    again: deque[str] = deque()
    taken: list[str] = []
    size = number = 0

    def feed() -> Iterator[str]:
        nonlocal size
        while line := (again.popleft() if again else next(unread, "")):
            taken.append(line)
            size += len(line)
            if size > 2 * limits.MAX_ROW_CHARACTERS:
                raise limits.row_too_large(number)
            yield line

    def start_reader() -> Iterator[list[str]]:
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
        return csv.reader(
            feed(), delimiter=dialect.separator, quoting=quoting, skipinitialspace=dialect.spaced, strict=True
        )

    reader = start_reader()
    while True:
        number += 1
        size = 0
        taken.clear()
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error:
            # A stray quotation mark costs its own line, not the rows that it swallowed.
            again.extendleft(reversed(taken[1:]))
            yield _read_loosely(number, taken[0], dialect)
            reader = start_reader()


def _read_loosely(number: int, line: str, dialect: _Dialect) -> grid.Line | Skip:
    cells = line.removesuffix("\n").split(dialect.separator)
    if dialect.separator == "\t" or all(cell.count('"') % 2 == 0 for cell in cells):
        return number, cells
    return Skip(number, 'A quotation mark is not closed. Close it, and write a mark inside a cell as "".')
