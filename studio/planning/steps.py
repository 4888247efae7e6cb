"""Which rows make each step, and how a step is split to fit in memory. The split never moves a row."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil

import numpy as np
from numpy.typing import NDArray

Lengths = NDArray[np.integer]


class Steps:
    """A pure function of the seed, so that a resumed run meets the rows it would have met."""

    def __init__(self, lengths: Lengths, batch_size: int, seed: int) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.batch_size = batch_size
        self.per_epoch = ceil(len(lengths) / batch_size)
        self._seed = seed
        self._epoch = lru_cache(maxsize=4)(self._shuffle)

    def rows(self, step: int) -> list[int]:
        """The rows of a step, counted from 0."""
        epoch, place = divmod(step, self.per_epoch)
        order, _ = self._epoch(epoch)
        return [int(row) for row in order[place * self.batch_size : (place + 1) * self.batch_size]]

    def row_lengths(self, step: int) -> list[int]:
        return [int(self.lengths[row]) for row in self.rows(step)]

    def tokens_before(self, step: int) -> int:
        epoch, place = divmod(step, self.per_epoch)
        _, running = self._epoch(epoch)
        return int(epoch * running[-1] + running[place * self.batch_size])

    def sample(self, total_steps: int, count: int) -> list[list[int]]:
        """Row lengths of the first steps. The order is random, so they stand for the rest."""
        return [self.row_lengths(step) for step in range(min(total_steps, count))]

    def _shuffle(self, epoch: int) -> tuple[Lengths, Lengths]:
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self.lengths))
        return order, np.concatenate([[0], np.cumsum(self.lengths[order])])


def split_packed(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Positions in `lengths`, in few and even groups whose rows, end to end, stay within the budget."""
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    count = min(len(lengths), ceil(sum(lengths) / budget))
    groups: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for row in longest_first:
        emptiest = totals.index(min(totals))
        if groups[emptiest] and totals[emptiest] + lengths[row] > budget:
            groups.append([row])
            totals.append(lengths[row])
        else:
            groups[emptiest].append(row)
            totals[emptiest] += lengths[row]
    return groups


def split_padded(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Positions in `lengths`, in groups that stay within the budget when padded to their longest row."""
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if groups and lengths[groups[-1][0]] * (len(groups[-1]) + 1) <= budget:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def round_up(tokens: int) -> int:
    """The size of CUDA graph that holds this many tokens. Coarser when large, to keep graphs few."""
    grain = 128 if tokens <= 4096 else 256 if tokens <= 8192 else 1024
    return ceil(tokens / grain) * grain
