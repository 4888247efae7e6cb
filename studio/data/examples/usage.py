"""What of a table reached its examples, so that the rest can be named."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ...tasks.kto import describe_balance
from ..provenance import PROVENANCE, TEACHER_COLUMN
from ..table import Cells, fold
from .flags import is_thumb_name
from .mapping import list_columns
from .messages import is_blank

_MOST_REMARKS = 12


class WatchedParts(dict[str, Any]):
    """A converter's parts, which remember those that were looked up."""

    def __init__(self, parts: Cells) -> None:
        super().__init__(parts)
        self.read: set[str] = set()

    def __getitem__(self, part: str) -> Any:
        self.read.add(part)
        return super().__getitem__(part)

    def get(self, part: str, default: Any = None, /) -> Any:
        self.read.add(part)
        return super().get(part, default)


class _RowCounts:
    """How many rows each thing was met in, and the first of them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, int] = {}

    def add(self, thing: str, row: int) -> None:
        self.counts[thing] += 1
        self._first.setdefault(thing, row)

    def rows(self, thing: str) -> str:
        count, first = self.counts[thing], self._first[thing]
        return f"row {first:,}" if count == 1 else f"{count:,} rows, from row {first:,} on"


class ColumnUsage:
    def __init__(self) -> None:
        self._used: set[str] = set()
        self._passed_over, self._remarks = _RowCounts(), _RowCounts()
        self._has_more_remarks = False
        self.marked_bad = _RowCounts()
        # Of the examples, by whether the thumb is up.
        self.thumbs: Counter[bool] = Counter()

    def add(self, row: int, cells: Cells, used: Iterable[str], remarks: Iterable[str]) -> tuple[str, ...]:
        """For a row that became an example. Gives its columns that hold something and are not used."""
        names = set(map(fold, used))
        if TEACHER_COLUMN in cells:
            cells = {name: value for name, value in cells.items() if name not in PROVENANCE}
        self._used |= names
        unused = tuple(
            name for name, value in cells.items() if fold(name) not in names and not is_blank(value)
        )
        for column in unused:
            self._passed_over.add(column, row)
        for remark in sorted(remarks):
            if remark in self._remarks.counts or len(self._remarks.counts) < _MOST_REMARKS:
                self._remarks.add(remark, row)
            else:
                self._has_more_remarks = True
        return unused

    def notes(self, columns: Sequence[str], fate: str) -> list[str]:
        """`fate` says what became of a column that no example holds."""
        notes = [
            f'The column "{column}" marks answers as good or bad. Only the good ones are trained, which '
            f"leaves out {self.marked_bad.rows(column)}. "
            + "KTO learns from the bad ones too: set `task: kto`. " * is_thumb_name(column)
            + "If the column means something else, rename it."
            for column in self.marked_bad.counts
        ]
        if self.thumbs:
            notes.append(describe_balance(self.thumbs[True], self.thumbs[False]))
        notes += self.column_notes(columns, fate)
        notes += [f"{remark} ({self._remarks.rows(remark)})." for remark in self._remarks.counts]
        return notes + ["There are more remarks like these than can be listed."] * (
            self._has_more_remarks or len(self._partly_used()) > _MOST_REMARKS
        )

    def column_notes(self, columns: Sequence[str], fate: str) -> list[str]:
        notes = []
        accounted_for = {*self.marked_bad.counts, *(PROVENANCE if TEACHER_COLUMN in columns else ())}
        unused = [name for name in columns if fold(name) not in self._used and name not in accounted_for]
        if unused and self._used:
            subject = "The column {} is" if len(unused) == 1 else "The columns {} are"
            notes.append(f"{subject.format(list_columns(unused, most=100))} {fate}.")
        return notes + [
            f'The column "{name[:60]}" is not used in {self._passed_over.rows(name)}.'
            for name in self._partly_used()[:_MOST_REMARKS]
        ]

    def _partly_used(self) -> list[str]:
        return [column for column in self._passed_over.counts if fold(column) in self._used]
