"""What a step's rows have in common at their starts, and how to split them so that it is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.images.marks import ImageSpan
from ..data.tokens.token_file import TokenFile
from .steps import Steps, round_up

# Attention still reads a shared token once for each row. To bound the memory that this takes, a batch holds
# so many repeats for each token of its budget. The planner chooses.
FEWEST_REPEATS, *_, MOST_REPEATS = REPEATS = (1, 8, 32)
# One more batch takes about as long as this many tokens.
_BATCH_TOKENS = 256


@dataclass(frozen=True)
class SharedRows:
    """Rows in sorted order, in which none has more in common with an earlier row than with the last."""

    # Where each stood among the rows that were given.
    places: list[int]
    lengths: list[int]
    # How many of each row's first tokens are those of the row before it.
    shared: list[int]

    @classmethod
    def of(
        cls,
        rows: Sequence[NDArray[Any]],
        lengths: Sequence[int] | None = None,
        images: Sequence[Sequence[ImageSpan]] = (),
    ) -> "SharedRows":
        """With `lengths`, rows are cut to them, or taken to go on differently."""
        lengths = lengths or [len(row) for row in rows]
        ids = [np.array(row[:length], np.int32) for row, length in zip(rows, lengths, strict=True)]
        # All images have the same tokens, so each gets a number that is no token's.
        numbers = {id: ~n for n, id in enumerate(sorted({span.id for spans in images for span in spans}))}
        for row, spans in zip(ids, images, strict=False):
            for span in spans:
                row[span.start : span.end] = numbers[span.id]
        places = sorted(range(len(ids)), key=lambda place: ids[place].tobytes())
        shared = [_common_length(ids[before], ids[place]) for before, place in pairwise(places)]
        return cls(places, [lengths[place] for place in places], [0, *shared][: len(places)])

    @classmethod
    def of_step(cls, steps: Steps, tokens: TokenFile, step: int) -> "SharedRows":
        rows = steps.rows(step)
        images = [tokens.images(row) for row in rows]
        return cls.of([tokens[row][0] for row in rows], steps.row_lengths(step), images)

    @classmethod
    def apart(cls, places: Sequence[int], lengths: Sequence[int]) -> "SharedRows":
        """Those of all the `lengths` that are at these places, sharing nothing."""
        return cls(list(places), [lengths[place] for place in places], [0] * len(places))

    @property
    def repeated(self) -> int:
        return sum(self.shared)

    @property
    def computed(self) -> int:
        return sum(self.lengths) - self.repeated

    def split(self, budget: int, most_repeated: float = float("inf")) -> list["SharedRows"]:
        """Into batches that compute at most `budget` tokens. Each computes its first row whole."""
        own = [0, *accumulate(n - shared for n, shared in zip(self.lengths, self.shared, strict=True))]
        repeats, count = [0, *accumulate(self.shared)], len(self.places)

        def computed(start: int, end: int) -> int:
            return self.shared[start] + own[end] - own[start]

        def fits(start: int, end: int) -> bool:
            return computed(start, end) <= budget and repeats[end] - repeats[start + 1] <= most_repeated

        cuts = [0]
        while (start := cuts[-1]) < count:
            end = start + 1
            while end < count and fits(start, end + 1):
                end += 1
            if end < count:
                # An emptier batch is better than parting rows that share much, such as a preference pair.
                end = min(
                    range(end, start, -1),
                    key=lambda cut: self.shared[cut] - _BATCH_TOKENS * computed(start, cut) / budget,
                )
            cuts.append(end)
        return [self._between(start, end) for start, end in pairwise(cuts)]

    def share_out(self, ranks: int) -> list["SharedRows"]:
        """For each rank, with about as much to compute for all. A rank may get no rows."""
        budget = max([ceil(self.computed / ranks), *self.lengths, 1])
        while len(shares := self.split(budget)) > ranks:
            budget = ceil(1.02 * budget)
        return shares + [SharedRows([], [], [])] * (ranks - len(shares))

    def _between(self, start: int, end: int) -> "SharedRows":
        return SharedRows(self.places[start:end], self.lengths[start:end], [0, *self.shared[start + 1 : end]])


def room_for_repeats(steps: Sequence[SharedRows], budget: int, per_token: int = MOST_REPEATS) -> int:
    """How many repeated tokens a batch must be able to hold, if these steps are like the rest."""
    most = max(step.repeated * min(1, budget / max(1, step.computed)) for step in steps)
    return round_up(min(ceil(1.1 * most) + 1, per_token * budget))


def _common_length(one: NDArray[Any], other: NDArray[Any]) -> int:
    length = min(len(one), len(other))
    differs = np.flatnonzero(one[:length] != other[:length])
    return int(differs[0]) if len(differs) else length
