"""From paired comparisons to plain sentences: how good a model is, and whether it has improved."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ..protocol.verdict import FEWEST_ROWS, HEADLINES, MEASURES, Comparison, Conclusion, MeasureName
from .marking import Marking, named

Comparisons = Mapping[MeasureName, Comparison]
ACCURACIES: tuple[MeasureName, ...] = ("call_match", "json_match", "final_number", "exact_match")


def by_name(comparisons: Iterable[Comparison]) -> Comparisons:
    return {comparison.name: comparison for comparison in comparisons}


def summarise(base: Marking, tuned: Marking, is_rival: bool = False) -> str:
    """How good the tuned model is, then where it came from, then its commonest mistake.

    With `is_rival`, `base` is another model, and not an earlier state of this one.
    """
    before, after = (_share_right(marking) for marking in (base, tuned))
    if before is None or after is None:
        return ""
    # Calls may be few, however many turns were answered.
    calls = sum(answer.right is not None for answer in tuned.answers)
    what = {
        "json_match": "answers are wholly right",
        "call_match": f"{calls:,} tool call{'s are' if calls > 1 else ' is'} wholly right",
        "grade": "answers pass the graders",
    }.get(tuned.measure, "answers are right")
    old, new = _percent(before), _percent(after)
    trend = "as before" if old == new else f"{'up' if after > before else 'down'} from {old}"
    trend = f"against {old}" if is_rival else trend
    mistake = _commonest_mistake(tuned)
    what += " in a judge model's opinion" * bool(tuned.decided_by)
    return f"{new} of {what}, {trend}{f'; {mistake}' if mistake else ''}."


def _share_right(marking: Marking) -> float | None:
    marks = [answer.right for answer in marking.answers if answer.right is not None]
    return sum(marks) / len(marks) if marks and marking.measure != "chrf" else None


def _percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0 < share <= 0.005 or 0.995 <= share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def _commonest_mistake(marking: Marking) -> str:
    mistakes = Counter(mistake for of_row in marking.mistakes for mistake in of_row)
    if not mistakes:
        return ""
    (kind, *_), most = mistakes.most_common(1)[0]
    tied = [names for (its_kind, *names), count in mistakes.items() if (its_kind, count) == (kind, most)]
    keys = [names[0] for names in tied if names]
    if kind == "label":
        due, given = tied[0]
        return f"{named([due])} is taken for {named([given])} most often" if len(tied) == 1 else ""
    if kind in ("field", "argument", "grader"):
        if kind == "grader":
            return f"{named(keys)} fail{'s' * (len(keys) == 1)} most often"
        noun = f"the argument{'s' * (len(keys) > 1)} " * (kind == "argument")
        return f"{noun}{named(keys)} {'is' if len(keys) == 1 else 'are'} wrong most often"
    return f"the commonest mistake is {kind}"


def conclude(comparisons: Comparisons, measure: MeasureName) -> tuple[Conclusion, str]:
    """Answers are what the model is for, so they decide when they differ clearly. Otherwise the loss does."""
    if aim := comparisons.get("preference_accuracy") or comparisons.get("reward"):
        return _by_the_aim(aim, next(filter(None, map(comparisons.get, ACCURACIES)), None))
    if "loss" not in comparisons and measure in comparisons:
        return _by_the_aim(comparisons[measure], None)
    if "loss" not in comparisons:
        return "too_few_rows", f"{HEADLINES['too_few_rows']}: no rows were answered, so none was rewarded."
    loss, answers = comparisons["loss"], comparisons.get(measure, comparisons["loss"])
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


def _leans(answers: Comparison, change: str) -> bool:
    return answers.tuned > answers.base if change == "better" else answers.tuned < answers.base


def _moved(comparison: Comparison) -> str:
    before, after = comparison.show(comparison.base), comparison.show(comparison.tuned)
    verb = "rose" if comparison.tuned > comparison.base else "fell"
    verb = "went" if comparison.change == "same" else verb
    movement = f"stayed at {after}" if before == after else f"{verb} from {before} to {after}"
    rows = f"{comparison.rows:,} row{'s' * (comparison.rows != 1)}"
    return f"{MEASURES[comparison.name].phrase} {movement} on {rows}"
