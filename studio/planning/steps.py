"""Which rows make each step, and how a step is split to fit in memory. The split never moves a row."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil

import numpy as np
from numpy.typing import NDArray

from ..recipe import Recipe
from ..tasks import TASKS, TaskName

Lengths = NDArray[np.integer]


class Steps:
    """A pure function of the seed, so that a resumed run meets the rows it would have met."""

    def __init__(self, lengths: Lengths, batch_size: int, seed: int) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.batch_size = self.most_rows = batch_size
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


class PairSteps(Steps):
    """DPO: rows 2n and 2n + 1 are a pair's chosen and rejected answers, and stay together."""

    def __init__(self, lengths: Lengths, batch_size: int, seed: int) -> None:
        super().__init__(lengths[0::2] + lengths[1::2], batch_size, seed)
        self._row_lengths, self.most_rows = lengths, 2 * batch_size

    def rows(self, step: int) -> list[int]:
        return [2 * pair + side for pair in super().rows(step) for side in (0, 1)]

    def row_lengths(self, step: int) -> list[int]:
        return [int(self._row_lengths[row]) for row in self.rows(step)]


class PromptSteps(Steps):
    """GRPO: a prompt's row once for each answer. Passes run into each other, so every step is full."""

    def __init__(self, lengths: Lengths, batch_size: int, recipe: Recipe) -> None:
        super().__init__(lengths, batch_size, recipe.seed)
        self._answers, self._iterations = recipe.num_generations, recipe.num_iterations
        self._prompts = batch_size // recipe.num_generations

    def rows(self, step: int) -> list[int]:
        first = step // self._iterations * self._prompts
        places = (divmod(place, len(self.lengths)) for place in range(first, first + self._prompts))
        return [int(self._epoch(epoch)[0][place]) for epoch, place in places for _ in range(self._answers)]

    def tokens_before(self, step: int) -> int:
        """Roughly: the answers are not written yet."""
        return int(step * self.batch_size * self.lengths.mean())


def steps_for(recipe: Recipe, task: TaskName, lengths: Lengths, batch_size: int) -> Steps:
    """`lengths` are from `full_lengths`."""
    if TASKS[task].writes_answers:
        return PromptSteps(lengths, batch_size, recipe)
    return (PairSteps if TASKS[task].rows_per_example == 2 else Steps)(lengths, batch_size, recipe.seed)


def full_lengths(recipe: Recipe, task: TaskName, stored: Lengths) -> Lengths:
    """The rows as they are trained. GRPO's are stored as prompts, and grow by an answer."""
    return stored + recipe.max_completion_length if TASKS[task].writes_answers else stored


def share_out(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Positions in `lengths` for each rank, with about as many tokens for all. A rank may get none."""
    if ranks == 1:
        return [list(range(len(lengths)))]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        emptiest = totals.index(min(totals))
        shares[emptiest].append(row)
        totals[emptiest] += lengths[row]
    return shares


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
