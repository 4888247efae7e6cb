"""CSV and TSV with any usual separator. Every cell is text."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Literal, TextIO

from .. import limits
from ..examples.layouts import recognise
from ..table import Row, Skip
from ..wording import listed
from . import grid
from .decoding import lines

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS = 2**18
_ROWS_NAMED = 10


@dataclass(frozen=True)
class _Dialect:
    separator: str
    # False where a quotation mark is just a character, as in most TSV.
    quoted: bool = True
    # True where a space follows each separator.
    spaced: bool = False


def has_known_header(text: TextIO) -> bool:
    """Spreadsheets save tab-separated text as .txt."""
    for separator in "\t,;":
        sample = _sample(text, _Dialect(separator))
        if (position := grid.known_header(sample)) is not None and _regularity(sample[position:]) > 0.5:
            return True
    return False


def read(text: TextIO, usual_separator: str, notes: list[str]) -> Iterator[Row | Skip]:
    dialects = [_dialect(text, separator) for separator in dict.fromkeys(usual_separator + _SEPARATORS)]
    dialect = max(dialects, key=lambda dialect: _fit(_sample(text, dialect)))
    if sample := _sample(text, dialect):
        records = _noting_joined_rows(_records(text, dialect), dialect, notes)
        yield from grid.name_rows(grid.choose_header(sample, notes), records, notes)


def _noting_joined_rows(
    records: Iterator[grid.Line | Skip], dialect: _Dialect, notes: list[str]
) -> Iterator[grid.Line | Skip]:
    """Two stray quotation marks make one valid cell of the rows between them. Only the user can tell."""
    joined = []
    for record in records:
        if not isinstance(record, Skip) and _looks_like_several(record[1], dialect):
            joined.append(record[0])
        yield record
    if joined:
        rows = f"{'row' if len(joined) == 1 else 'rows'} {listed(joined, _ROWS_NAMED)}"
        notes.append(
            f"A quoted cell holds lines that look like rows, in {rows}. "
            'If they are rows, a stray quotation mark has joined them: quote its cell, and write it as "".'
        )


def _looks_like_several(cells: list[str], dialect: _Dialect) -> bool:
    separator = dialect.separator
    if len(cells) < 2 or "\n" not in (text := separator.join(cells)):
        return False
    later = [line for line in text.split("\n")[1:] if line.strip()]
    # In prose, a space follows a comma.
    mark = re.compile(re.escape(separator) + ("" if dialect.spaced else "(?! )"))
    alike = sum(len(mark.findall(line)) == len(cells) - 1 for line in later)
    return len(mark.findall(text.partition("\n")[0])) == len(cells) - 1 and alike > len(later) / 2


def _sample(text: TextIO, dialect: _Dialect) -> list[grid.Line]:
    """The first filled rows. The text is rewound afterwards."""
    sample: list[grid.Line] = []
    size = 0
    for record in islice(_records(text, dialect), 50 * grid.SAMPLE_ROWS):
        if not isinstance(record, Skip) and grid.filled(record[1]):
            # One cell past the limit is enough to refuse a header.
            sample.append((record[0], record[1][: limits.MAX_COLUMNS + 1]))
            size += sum(map(len, record[1]))
            if len(sample) == grid.SAMPLE_ROWS or size > _SAMPLE_CHARACTERS:
                break
    text.seek(0)
    return sample


def _dialect(text: TextIO, separator: str) -> _Dialect:
    dialect = _Dialect(separator)
    if not (sample := _sample(text, dialect)):
        return dialect
    header = sample[grid.find_header(sample)][1]
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        return replace(dialect, spaced=True)
    if separator == "\t" and _has_loose_mark(text):
        bare = replace(dialect, quoted=False)
        rows = _sample(text, bare)
        rows = rows[grid.find_header(rows) :]
        if rows[0][1] == header and len(header) > 1 and _regularity(rows) == 1:
            return bare
    return dialect


def _has_loose_mark(text: TextIO) -> bool:
    """A program that quotes its cells leaves no quotation mark outside them."""
    start = text.read(_SAMPLE_CHARACTERS)
    text.seek(0)
    outside = re.sub(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])', "", start)
    # The last line may have been cut.
    return '"' in (outside if len(start) < _SAMPLE_CHARACTERS else outside.rpartition("\n")[0])


def _regularity(rows: list[grid.Line]) -> float:
    """The share of rows that are as wide as the first."""
    return sum(len(cells) == len(rows[0][1]) for _, cells in rows) / len(rows)


def _fit(sample: list[grid.Line]) -> tuple[bool, bool, float]:
    """How well a separator explains the file: known names, then rows as wide as the header."""
    if not sample:
        return False, False, 0
    position = grid.find_header(sample)
    header = sample[position][1]
    regular = _regularity(sample[position:])
    # A single column of sentences has commas in it, though not in its header.
    is_lone_known = position == 0 and recognise(header) is not None and regular == 1
    is_table = len(header) > 1 and regular > 0.5
    # Any separator can explain a few rows, if all those above them are taken for a title.
    return position == grid.known_header(sample) or is_lone_known, is_table, regular - position / len(sample)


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
        is_second_try = bool(again)
        taken.clear()
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error) and _is_closed([*taken[-1:], *again], text, dialect):
                raise limits.row_too_large(number) from None
            # A stray quotation mark costs its own line, not the rows that it swallowed. They are read
            # again, but only once: a file full of such marks must not take quadratic time.
            spoilt = max(len(taken) - 1, 1) if is_second_try else 1
            again.extendleft(reversed(taken[spoilt:]))
            yield from (_read_loosely(number + i, line, dialect) for i, line in enumerate(taken[:spoilt]))
            number += spoilt - 1
            reader = start_reader()


def _is_closed(read_ahead: list[str], text: TextIO, dialect: _Dialect) -> bool:
    """Whether the next quotation mark ends a cell. If not, the one that opened it was a stray."""
    position = text.tell()
    try:
        for line in chain(read_ahead, lines(text)):
            _, mark, after = line.replace('""', "").partition('"')
            if mark:
                return after[:1] in ("", "\n", dialect.separator)
        return False
    finally:
        text.seek(position)


def _read_loosely(number: int, line: str, dialect: _Dialect) -> grid.Line | Skip:
    cells = line.removesuffix("\n").split(dialect.separator)
    if dialect.separator == "\t" or all(cell.count('"') % 2 == 0 for cell in cells):
        return number, cells
    return Skip(number, 'A quotation mark is not closed. Close it, and write a mark inside a cell as "".')
