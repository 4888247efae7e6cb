"""Paired comparisons: both models met the same rows, so only each row's difference is uncertain."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...verdict import Change, Comparison, MeasureName

FEWEST_ROWS = 10
RESAMPLES = 2000
SHARES = ("exact_match", "final_number", "stops", "likelier_chosen")
# The least difference that matters: an amount, and a share of the base's figure. Without it, a change that
# is tiny but has the same sign on every row would count.
LEAST_DIFFERENCE: dict[MeasureName, tuple[float, float]] = {
    "loss": (0.01, 0.02),
    "general_loss": (0.1, 0.05),
    "chrf": (1.0, 0.0),
    "exact_match": (0.01, 0.0),
    "final_number": (0.01, 0.0),
    "stops": (0.05, 0.0),
    "preference_accuracy": (0.02, 0.0),
    "likelier_chosen": (0.01, 0.0),
    "reward": (1e-6, 0.01),
}


def compare(
    name: MeasureName, base: Sequence[float], tuned: Sequence[float], weights: Sequence[int] | None = None
) -> Comparison:
    """Each row's score under either model. A loss is weighted by the row's trained tokens."""
    sizes = np.ones(len(base)) if weights is None else np.array(weights, dtype=float)
    before, after = (float(np.average(scores, weights=sizes)) for scores in (base, tuned))
    differences = np.array(tuned, dtype=float) - np.array(base, dtype=float)
    interval: tuple[float, float] | None = None
    change: Change = "same"
    if len(base) >= FEWEST_ROWS:
        if name == "preference_accuracy":
            # Against a base that ties with itself, a row gains or loses half a point.
            low, high = (end / 2 for end in _of_shares(differences))
        else:
            low, high = _of_shares(differences) if name in SHARES else _bootstrap(differences, sizes)
        interval = low, high
        amount, share = LEAST_DIFFERENCE[name]
        if (low > 0 or high < 0) and abs(after - before) >= max(amount, share * abs(before)):
            change = "better" if (after < before) == name.endswith("loss") else "worse"
    return Comparison(name=name, rows=len(base), base=before, tuned=after, interval=interval, change=change)


def _of_shares(differences: NDArray[np.float64]) -> tuple[float, float]:
    """Agresti and Min's interval. A bootstrap would be certain whenever all rows happen to agree."""
    gains, losses, rows = (differences > 0).sum() + 0.5, (differences < 0).sum() + 0.5, len(differences) + 2
    middle = (gains - losses) / rows
    reach = 1.96 * np.sqrt(gains + losses - (gains - losses) ** 2 / rows) / rows
    return float(max(-1, middle - reach)), float(min(1, middle + reach))


def _bootstrap(differences: NDArray[np.float64], sizes: NDArray[np.float64]) -> tuple[float, float]:
    chance, rows = np.random.default_rng(0), len(sizes)
    draws = (chance.integers(rows, size=rows) for _ in range(RESAMPLES))
    means = [differences[drawn] @ sizes[drawn] / sizes[drawn].sum() for drawn in draws]
    # On few rows the plain percentiles are too narrow. This is Student's correction, to within 1%.
    middle, widening = differences @ sizes / sizes.sum(), 1 + 2 / (rows - 1)
    low, high = middle + widening * (np.quantile(means, [0.025, 0.975]) - middle)
    return float(low), float(high)
