"""From each row's scores to paired comparisons, and from those to one plain sentence."""

from collections.abc import Mapping, Sequence
from math import exp

import numpy as np
from numpy.typing import NDArray

from ...protocol.verdict import FEWEST_ROWS, HEADLINES, MEASURES, Change, Comparison, Conclusion, MeasureName

RESAMPLES = 2000
SHARES = ("exact_match", "final_number", "stops", "likelier_chosen")
Comparisons = Mapping[MeasureName, Comparison]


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
        amount, share = MEASURES[name].least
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


def conclude(comparisons: Comparisons, measure: MeasureName) -> tuple[Conclusion, str]:
    """Answers are what the model is for, so they decide when they differ clearly. Otherwise the loss does."""
    if aim := comparisons.get("preference_accuracy") or comparisons.get("reward"):
        return _by_the_aim(aim, comparisons.get("final_number") or comparisons.get("exact_match"))
    if "loss" not in comparisons:
        return "too_few_rows", f"{HEADLINES['too_few_rows']}: no rows were answered, so none was rewarded."
    loss, answers = comparisons["loss"], comparisons[measure]
    conclusion: Conclusion
    if loss.interval is None:
        conclusion = "too_few_rows"
        reason = f"{_moved(loss)}, and a verdict needs {FEWEST_ROWS} rows"
    elif answers is loss or answers.interval is None:
        conclusion = "no_clear_difference" if loss.change == "same" else loss.change
        reason = _moved(loss) + (", too small or uneven a change to count" if loss.change == "same" else "")
    elif answers.change != "same":
        conclusion, reason = answers.change, _moved(answers)
        if loss.change not in ("same", answers.change):
            reason += f", although {_moved(loss)}"
    elif loss.change == "same":
        conclusion, reason = "no_clear_difference", f"{_moved(answers)}, and {_moved(loss)}"
    elif measure != "chrf" and not _leans(answers, loss.change):
        # Where answers are right or wrong, a loss that they do not follow at all proves nothing.
        conclusion, reason = "no_clear_difference", f"{_moved(loss)}, but {_moved(answers)}"
    else:
        conclusion = loss.change
        reason = f"{_moved(loss)}; {_moved(answers)}, which alone could be chance"
    return conclusion, f"{HEADLINES[conclusion]}: {reason}."


def _by_the_aim(aim: Comparison, accuracy: Comparison | None) -> tuple[Conclusion, str]:
    """DPO and GRPO are judged by what they were trained for."""
    conclusion: Conclusion = "no_clear_difference" if aim.change == "same" else aim.change
    reason = _moved(aim)
    if aim.interval is None:
        conclusion, reason = "too_few_rows", f"{reason}, and a verdict needs {FEWEST_ROWS} rows"
    elif accuracy and aim.name == "reward" and (accuracy.base or accuracy.tuned):
        doubtful = accuracy.change == "same" and accuracy.tuned != accuracy.base
        reason += f"; {_moved(accuracy)}" + (", which could be chance" if doubtful else "")
    return conclusion, f"{HEADLINES[conclusion]}: {reason}."


def warnings_about(comparisons: Comparisons) -> list[str]:
    found = []
    if (general := comparisons["general_loss"]).change == "worse":
        found.append(
            f"The model has forgotten some general text: its perplexity there rose from "
            f"{perplexity(general.base):,.1f} to {perplexity(general.tuned):,.1f}. If it must do other work "
            "too, train for fewer steps or at a lower learning rate."
        )
    if (stops := comparisons.get("stops")) and stops.change == "worse":
        found.append(
            f"Only {stops.show(stops.tuned)} of its answers stop by themselves, against "
            f"{stops.show(stops.base)} of the base model's. Check that training rows are not cut off."
        )
    return found


def perplexity(loss: float) -> float:
    # JSON has no infinity.
    return exp(min(loss, 700))


def _leans(answers: Comparison, change: str) -> bool:
    return answers.tuned > answers.base if change == "better" else answers.tuned < answers.base


def _moved(comparison: Comparison) -> str:
    before, after = comparison.show(comparison.base), comparison.show(comparison.tuned)
    verb = "rose" if comparison.tuned > comparison.base else "fell"
    verb = "went" if comparison.change == "same" else verb
    movement = f"stayed at {after}" if before == after else f"{verb} from {before} to {after}"
    rows = f"{comparison.rows:,} row{'s' * (comparison.rows != 1)}"
    return f"{MEASURES[comparison.name].phrase} {movement} on {rows}"
