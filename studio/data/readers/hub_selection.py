"""Parts of a Hub dataset's splits, as `datasets` writes them: `train[:1000]`, `train[90%:]+test`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ...errors import InputError
from ..table import Row, Skip
from .hub import HubSplit, datasets_library

SplitReader = Callable[[HubSplit], Iterator[Row | Skip]]
# More rows than any split has.
ENDLESS = 10**15


@dataclass(frozen=True)
class HubSelection:
    hub_id: str
    config: str | None
    split: str | None
    revision: str | None

    def rows(self, read: SplitReader, notes: list[str]) -> Iterator[Row | Skip]:
        """The first part's rows keep their places in its split. Later parts count on from there."""
        if not self.split or not re.search(r"[][+]", self.split):
            yield from read(HubSplit(self.hub_id, self.config, self.split, self.revision))
            return
        last = 0
        for name, part in [self._parse(text.strip()) for text in self.split.split("+")]:
            span, on_twice_as_many = (_span(name, part, rows) for rows in (ENDLESS, 2 * ENDLESS))
            ends_early = span == on_twice_as_many
            source = HubSplit(self.hub_id, self.config, name, self.revision, in_part=ends_early)
            if not ends_early and on_twice_as_many != range(span.start, 2 * ENDLESS):
                # A share, or a place from the end. The count in the dataset's card may be out of date.
                span = _span(name, part, sum(1 for _ in read(source)))
            taken, last = 0, last or span.start
            for item in islice(read(source), span.start, span.stop):
                taken, last = taken + 1, last + 1
                yield replace(item, number=last) if isinstance(item, Row) else replace(item, row=last)
            if not taken:
                raise InputError(
                    f"{self.hub_id} has no rows in {part}. Choose a part that lies within {name}."
                )
            notes.append(f"{part} is rows {span.start + 1:,} to {span.start + taken:,} of {name}.")

    def _parse(self, text: str) -> tuple[str, Any]:
        name = text.partition("[")[0]
        try:
            part = datasets_library().ReadInstruction.from_spec(text)
            _span(name, part, ENDLESS)
        except ValueError:
            raise InputError(
                f'The split "{self.split}" cannot be read. Write it like train, train[:1000], train[90%:] or '
                "train+test."
            ) from None
        return name, part


def _span(name: str, part: Any, rows: int) -> range:
    (absolute,) = part.to_absolute({name: rows})
    return range(absolute.from_, absolute.to)
