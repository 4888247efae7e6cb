"""How well gains in log-probability tell good answers from bad ones, where the two are not in pairs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def separation(good: NDArray[Any], bad: NDArray[Any], tie: float = 0.0) -> float:
    """The share of all pairs of a good and a bad answer whose good one has gained more: the ROC's area.

    Gains within `tie` of each other count half, so a model that has not moved is at one half.
    """
    ordered = np.sort(bad)
    beaten, matched = np.searchsorted(ordered, good - tie), np.searchsorted(ordered, good + tie, "right")
    return float((beaten + matched).mean() / 2 / len(bad))


def separation_interval(share: float, good: int, bad: int) -> tuple[float, float]:
    """Newcombe's 95% score interval. A bootstrap would be certain whenever the sides do not overlap."""
    true = np.append(np.linspace(0, 1, 10_001), share)
    shape = 1 + ((good + bad) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    likely = true[(true - share) ** 2 <= 1.96**2 * true * (1 - true) * shape / (good * bad)]
    return float(likely.min()), float(likely.max())
