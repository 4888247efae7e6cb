"""Two models' scores on the same rows become a comparison, with the 95% interval of their difference."""

from collections.abc import Callable, Sequence
from math import sqrt
from random import Random
from statistics import fmean, quantiles
from typing import TypeVar

from ..protocol.verdict import FEWEST_ROWS, MEASURES, Change, Comparison, MeasureName

RESAMPLES = 2000
# Rows drawn in all, where each resample is scored in plain Python.
MOST_DRAWS, FEWEST_RESAMPLES = 1_000_000, 200
SHARES = tuple(name for name, measure in MEASURES.items() if measure.unit == "share")
Interval = tuple[float, float]
Row = TypeVar("Row")


def compare(
    name: MeasureName, base: Sequence[float], tuned: Sequence[float], weights: Sequence[int] | None = None
) -> Comparison:
    """Each row's score under either model. A loss is weighted by the row's trained tokens."""
    before, after = fmean(base, weights), fmean(tuned, weights)
    differences = [float(new) - float(old) for old, new in zip(base, tuned, strict=True)]
    interval: Interval | None = None
    if len(base) >= FEWEST_ROWS:
        if name == "preference_accuracy":
            # Against a base that ties with itself, a row gains or loses half a point.
            low, high = _of_shares(differences)
            interval = low / 2, high / 2
        elif name in SHARES or (name in ("grader", "grade") and {*base, *tuned} <= {0, 1}):
            interval = _of_shares(differences)
        else:
            interval = _bootstrap(differences, weights)
    return _comparison(name, len(base), before, after, interval)


def compare_by(
    name: MeasureName, figure: Callable[[Sequence[Row]], float], base: Sequence[Row], tuned: Sequence[Row]
) -> Comparison:
    """For a figure that is no mean over the same rows, such as macro F1."""
    before, after, rows = figure(base), figure(tuned), len(base)
    interval: Interval | None = None
    if rows >= FEWEST_ROWS:
        chance, count = Random(0), max(FEWEST_RESAMPLES, min(RESAMPLES, MOST_DRAWS // rows))
        draws = (chance.choices(range(rows), k=rows) for _ in range(count))
        found = [figure([tuned[n] for n in drawn]) - figure([base[n] for n in drawn]) for drawn in draws]
        low, high = _spanned(found, after - before, rows)
        interval = (low, high) if MEASURES[name].unit == "number" else (max(-1, low), min(1, high))
    return _comparison(name, rows, before, after, interval)


def _comparison(
    name: MeasureName, rows: int, before: float, after: float, interval: Interval | None
) -> Comparison:
    change: Change = "same"
    amount, share = MEASURES[name].least
    is_clear = interval and (interval[0] > 0 or interval[1] < 0)
    if is_clear and abs(after - before) >= max(amount, share * abs(before)):
        change = "better" if (after < before) == MEASURES[name].lower_is_better else "worse"
    return Comparison(name=name, rows=rows, base=before, tuned=after, interval=interval, change=change)


def _of_shares(differences: Sequence[float]) -> Interval:
    """Agresti and Min's interval. A bootstrap would be certain whenever all rows happen to agree."""
    gains, losses = sum(one > 0 for one in differences) + 0.5, sum(one < 0 for one in differences) + 0.5
    rows = len(differences) + 2
    middle = (gains - losses) / rows
    reach = 1.96 * sqrt(gains + losses - (gains - losses) ** 2 / rows) / rows
    return max(-1, middle - reach), min(1, middle + reach)


def _bootstrap(differences: Sequence[float], weights: Sequence[int] | None) -> Interval:
    # Not at the top: the server starts without it.
    import numpy as np

    chance, rows = np.random.default_rng(0), len(differences)
    values, sizes = np.array(differences), np.ones(rows) if weights is None else np.array(weights, float)
    draws = (chance.integers(rows, size=rows) for _ in range(RESAMPLES))
    means = [float(values[drawn] @ sizes[drawn] / sizes[drawn].sum()) for drawn in draws]
    return _spanned(means, fmean(differences, weights), rows)


def _spanned(resampled: Sequence[float], middle: float, rows: int) -> Interval:
    low, *_, high = quantiles(resampled, n=40, method="inclusive")
    # On few rows the plain percentiles are too narrow. This is Student's correction, to within 1%.
    widening = 1 + 2 / (rows - 1)
    return middle + widening * (low - middle), middle + widening * (high - middle)
