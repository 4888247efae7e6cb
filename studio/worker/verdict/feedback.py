"""What a verdict compares on rows with thumbs: whether the good answers have gained on the bad ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...grading.intervals import compare
from ...protocol.verdict import FEWEST_ROWS, MEASURES, Change, Comparison
from ..train.separation import separation, separation_interval

# Answers have not moved apart unless their log-probabilities have by more than this.
TIED_GAIN = 0.05


def compare_feedback(
    is_good: NDArray[Any], sizes: NDArray[Any], base: Sequence[float], tuned: Sequence[float]
) -> list[Comparison]:
    """From each row's mark, its trained tokens, and its mean loss under either model."""
    before, after = np.array(base), np.array(tuned)
    gains = sizes * (before - after)
    if is_good.all() or not is_good.any():
        # With nothing to set them against, answers can only move the way that their thumbs point.
        right = np.where(abs(gains) < TIED_GAIN, 0.5, (gains > 0) == is_good)
        found = [compare("preference_accuracy", [0.5] * len(right), right.tolist())]
    else:
        found = [_separated(gains[is_good], gains[~is_good])]
    if is_good.any():
        found.append(compare("loss", *(one[is_good].tolist() for one in (before, after, sizes))))
    return found


def feedback_warnings(is_good: NDArray[Any]) -> list[str]:
    if is_good.any() and not is_good.all():
        return []
    thumb, way = ("up", "likelier") if is_good.any() else ("down", "less likely")
    return [
        f"Every row here has a thumbs-{thumb}, so preference accuracy is only the share of answers that "
        f"became {way}. To see whether the model tells good from bad, score it on rows with both marks."
    ]


def _separated(good: NDArray[Any], bad: NDArray[Any]) -> Comparison:
    share, rows = separation(good, bad, TIED_GAIN), len(good) + len(bad)
    interval: tuple[float, float] | None = None
    change: Change = "same"
    if rows >= FEWEST_ROWS:
        low, high = (end - 0.5 for end in separation_interval(share, len(good), len(bad)))
        interval = low, high
        if (low > 0 or high < 0) and abs(share - 0.5) >= MEASURES["preference_accuracy"].least[0]:
            change = "better" if share > 0.5 else "worse"
    return Comparison(
        name="preference_accuracy", rows=rows, base=0.5, tuned=share, interval=interval, change=change
    )
