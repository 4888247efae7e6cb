"""What the lengths of a dataset's sequences look like, and where to cut them."""

import numpy as np
from numpy.typing import NDArray

from .audit import Bin

_MOST_BINS = 32
_STEP = 64


def histogram(lengths: NDArray[np.int64]) -> list[Bin]:
    """Even bins for the bulk, and one more for the outliers that would squeeze it into a corner."""
    longest, bulk = int(lengths.max()), _covering(lengths, 0.99)
    top = longest if longest <= 2 * bulk else bulk
    width = 1 << (top // _MOST_BINS).bit_length()
    edges = list(range(0, top + width + 1, width))
    if longest >= edges[-1]:
        edges.append(longest + 1)
    counts, _ = np.histogram(lengths, edges)
    return [Bin(start=edges[i], end=edges[i + 1], count=int(count)) for i, count in enumerate(counts)]


def suggest(lengths: NDArray[np.int64], context_length: int | None) -> int:
    """Room for every row, unless the longest hundredth would more than double it."""
    longest, bulk = int(lengths.max()), _covering(lengths, 0.99)
    return room_for(longest if longest <= 2 * bulk else bulk, context_length)


def room_for(length: int, context_length: int | None) -> int:
    return min(-(-length // _STEP) * _STEP, context_length or 2**20, 2**20)


def _covering(lengths: NDArray[np.int64], share: float) -> int:
    return int(np.quantile(lengths, share, method="higher"))
