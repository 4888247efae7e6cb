"""From the comparisons to one plain sentence."""

from collections.abc import Mapping
from math import exp

from ...verdict import HEADLINES, Comparison, Conclusion, MeasureName
from .statistics import FEWEST_ROWS

Comparisons = Mapping[MeasureName, Comparison]
PHRASES = {
    "loss": "the loss",
    "exact_match": "exact matches",
    "final_number": "right final numbers",
    "chrf": "likeness to the reference answers (chrF)",
    "preference_accuracy": "preference accuracy",
    "reward": "the reward",
}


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
    return f"{PHRASES[comparison.name]} {movement} on {comparison.rows:,} row{'s' * (comparison.rows != 1)}"
