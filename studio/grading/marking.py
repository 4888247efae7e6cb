"""Chooses the measure that suits some references, and marks a model's answers right or wrong by it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from ..files import as_text
from ..protocol.verdict import Answer, Call, Comparison, MeasureName, Scores
from .answers import without_reasoning
from .calls import read_calls, same_calls, same_names, tries_to_call, wrong_arguments
from .intervals import compare, compare_by
from .json_values import read_json, read_pair, same_value, wrong_keys
from .labels import MOST_LABELS, MOST_NUMBER_LABELS, Outcome, find_labels, label_report, macro_f1
from .measures import SCORERS, are_unspaced_sentences, choose_measure, chrf, exact_match, final_number, plain

# Past this many keys, the rarer ones are data and not fields.
MOST_FIELDS = 100
NOT_DUE, NOT_MADE = "It calls a tool, and no call is due.", "A call is due, and it makes none."
UNREADABLE = "Its call cannot be read."
CALL_MISTAKES = {
    NOT_DUE: "a call where none is due",
    NOT_MADE: "no call where one is due",
    UNREADABLE: "a call that cannot be read",
}
Points = dict[MeasureName, float | None]


class Expected(NamedTuple):
    text: str
    # The calls that are due, which may be none. None in data without tools.
    calls: Sequence[Call] | None = None


@dataclass
class Marking:
    """One model's answers. Every list has an item for each."""

    measure: MeasureName
    answers: list[Answer] = field(default_factory=list)
    # By each measure that applies, the main one first. None where it says nothing of that row.
    points: dict[MeasureName, list[float | None]] = field(default_factory=dict)
    # All of the data's labels, and each row's expected one. Empty unless the answers are labels.
    labels: list[str] = field(default_factory=list)
    expected: list[str] = field(default_factory=list)
    fields: dict[str, float] = field(default_factory=dict)
    # Each is its kind, and then the names that it is about.
    mistakes: list[list[tuple[str, ...]]] = field(default_factory=list)
    # By a grader's name, the model whose opinion it gives.
    judges: dict[str, str] = field(default_factory=dict)
    # The models whose opinion says what is right, if any does.
    decided_by: str = ""

    @property
    def outcomes(self) -> list[Outcome]:
        return [(due, answer.label) for due, answer in zip(self.expected, self.answers, strict=False)]

    @property
    def scores(self) -> Scores:
        figures: dict[str, Any] = {name: _mean(points) for name, points in self.points.items()}
        if outcomes := self.outcomes:
            figures["accuracy"] = fmean(due == given for due, given in outcomes)
            figures |= {"macro_f1": macro_f1(outcomes), "labels": label_report(outcomes)}
        names = dict.fromkeys(name for answer in self.answers for name in answer.graders)
        means = {name: _mean([answer.graders.get(name) for answer in self.answers]) for name in names}
        graders = {name: mean for name, mean in means.items() if mean is not None}
        return Scores(**figures, fields=self.fields or None, graders=graders or None)


def mark_answers(
    references: Sequence[Expected | str],
    texts: Sequence[str],
    *,
    measure: MeasureName | None = None,
    labels: Sequence[str] = (),
    trained: Sequence[str] = (),
) -> Marking:
    """`texts` answer the first of the references. All of those choose the measure, unless one is given.

    `labels` are known to be the data's labels. `trained` are further answers, in which to look for them.
    """
    wanted = [Expected(one) if isinstance(one, str) else one for one in references]
    written = [one.text for one in wanted]
    if measure is None or measure not in SCORERS:
        calls = any(one.calls is not None for one in wanted)
        measure = "call_match" if calls else choose_measure(written)
        is_prose = measure == "exact_match" and are_unspaced_sentences(written)
        if is_prose and not (labels or find_labels([*trained, *written])):
            measure = "chrf"
    marking = Marking(measure)
    if measure in ("exact_match", "final_number"):
        most = MOST_LABELS if measure == "exact_match" else MOST_NUMBER_LABELS
        found = labels or find_labels([*trained, *written], most)
        spelt = [*map(without_reasoning, written), *found] if found else []
        marking.labels = sorted({plain(label): label for label in spelt}.values())
    known = {plain(label): label for label in marking.labels}
    for text, reference in zip(texts, wanted, strict=False):
        answer = Answer(text=text, stopped=True, score=0, loss=None)
        if measure == "call_match":
            points = _mark_calls(answer, reference)
            is_prose = not (reference.calls or tries_to_call(reference.text))
            points["chrf"] = chrf(text, reference.text) if is_prose else None
        elif measure == "json_match":
            points = _mark_json(answer, reference.text)
        else:
            points = _mark_text(answer, reference.text, measure)
        points.setdefault("exact_match", exact_match(text, reference.text))
        if known:
            marking.expected.append(known[plain(reference.text)])
            points["no_label"] = _mark_label(answer, marking.expected[-1], known, measure)
        # A turn that rightly makes no call has lost nothing.
        answer.score = 1 if (score := points[measure]) is None else score
        marking.answers.append(answer)
        marking.mistakes.append(_mistakes(answer, points, marking.expected[-1] if known else None))
        for name, value in points.items():
            marking.points.setdefault(name, []).append(value)
    if measure == "json_match":
        marking.fields = _field_shares(marking.answers, written)
    return marking


def compare_markings(base: Marking, tuned: Marking) -> list[Comparison]:
    """Of answers to the same references, by every measure that both have. The main one is first."""
    found = []
    for name in (name for name in base.points if name in tuned.points):
        if name == "exact_match" and base.measure in ("json_match", "call_match"):
            # The text of a value is beside the point.
            continue
        if comparison := _compare_points(name, list(zip(base.points[name], tuned.points[name], strict=True))):
            found.append(comparison)
        if name == "grade":
            found[-1].judge = tuned.decided_by
        if base.expected and name == "exact_match" == base.measure:
            found[-1].called = "Accuracy"
        if base.expected and tuned.expected and name == "exact_match":
            found.append(compare_by("macro_f1", macro_f1, base.outcomes, tuned.outcomes))
    for grader in base.scores.graders or ():
        given = zip(
            *([one.graders.get(grader) for one in side.answers] for side in (base, tuned)), strict=True
        )
        if comparison := _compare_points("grader", list(given)):
            found.append(
                comparison.model_copy(update={"called": grader, "judge": base.judges.get(grader, "")})
            )
    return found


def _compare_points(name: MeasureName, rows: list[tuple[float | None, ...]]) -> Comparison | None:
    pairs = [pair for pair in rows if pair != (None, None)]
    both = [(old, new) for old, new in pairs if old is not None and new is not None]
    if len(both) == len(pairs):
        return compare(name, [old for old, _ in both], [new for _, new in both]) if both else None
    # Such as a call that only one model made where none was due. Each is scored on its own rows.
    before, after = zip(*pairs, strict=True)
    if _mean(before) is None or _mean(after) is None:
        return None
    return compare_by(name, lambda points: _mean(points) or 0.0, before, after)


def named(keys: Sequence[str], most: int = 3) -> str:
    """As in "`a`, `b` and 2 more". A key is the user's text, and may hold anything."""
    shown = [f"`{' '.join(key.replace('`', ' ').split())[:60] or '(empty)'}`" for key in keys[:most]]
    *first, last = shown + [f"{len(keys) - most:,} more"] * (len(keys) > most)
    return f"{', '.join(first)} and {last}" if first else last


def _mean(points: Sequence[float | None]) -> float | None:
    given = [value for value in points if value is not None]
    return fmean(given) if given else None


def _mistakes(answer: Answer, points: Points, label: str | None) -> list[tuple[str, ...]]:
    if answer.right is not False:
        return []
    if label is not None:
        return [("an answer that is no label",) if answer.label is None else ("label", label, answer.label)]
    if points.get("valid_json") == 0:
        return [("JSON that does not parse",)]
    if points.get("call_name") == 0:
        return [(CALL_MISTAKES.get(answer.problem, "a call to the wrong tool"),)]
    return [("argument" if "call_name" in points else "field", key) for key in answer.wrong_fields]


def _mark_text(answer: Answer, reference: str, measure: MeasureName) -> Points:
    is_same = exact_match(answer.text, reference)
    if measure != "chrf":
        score = final_number(answer.text, reference) if measure == "final_number" else is_same
        answer.right = bool(score)
    else:
        # Other words may be as right as the reference's.
        score, answer.right = chrf(answer.text, reference), True if is_same else None
    if not is_same and not without_reasoning(answer.text):
        answer.right, answer.problem = False, "It gives no answer."
    return {measure: score, "exact_match": is_same}


def _mark_label(answer: Answer, due: str, known: dict[str, str], measure: MeasureName) -> float:
    answer.label = due if answer.right else known.get(plain(answer.text))
    if answer.label is None and measure == "final_number":
        answer.label = next((label for label in known.values() if final_number(answer.text, label)), None)
    if answer.label is None:
        answer.problem = answer.problem or "It is none of the labels."
    return float(answer.label is None)


def _mark_json(answer: Answer, reference: str) -> Points:
    given, expected = read_pair(answer.text, reference)
    if expected is None:
        # One of the few references that are not JSON, such as a refusal.
        answer.right = bool(exact_match(answer.text, reference))
        return {"json_match": float(answer.right), "valid_json": None}
    answer.right, answer.wrong_fields = same_value(given, expected), wrong_keys(given, expected)
    if given is None:
        is_fenced = read_json(answer.text, fenced=True) is not None
        answer.problem = (
            "It is in a code block, so it does not parse." if is_fenced else "It is not valid JSON."
        )
    elif type(given) is not type(expected):
        answer.problem = f"It should be {'an object' if isinstance(expected, dict) else 'an array'}."
    elif answer.wrong_fields:
        answer.problem = f"It is wrong in {named(answer.wrong_fields)}."
    elif not answer.right:
        answer.problem = _difference_of_arrays(list(given), list(expected))
    return {"json_match": float(answer.right), "valid_json": float(given is not None)}


def _difference_of_arrays(given: list[Any], expected: list[Any]) -> str:
    if len(given) != len(expected):
        return f"It has {len(given):,} item{'s' * (len(given) != 1)}, not {len(expected):,}."
    return f"Item {list(map(same_value, given, expected)).index(False) + 1:,} is the first that differs."


def _field_shares(answers: Sequence[Answer], references: Sequence[str]) -> dict[str, float]:
    """Of the rows that expect a key, or were given it unasked."""
    keys = [
        list(map(as_text, value)) if isinstance(value := read_json(text, fenced=True), dict) else []
        for text in references
    ]
    common = dict(Counter(key for own in keys for key in own).most_common(MOST_FIELDS))
    rows = Counter(key for own, one in zip(keys, answers, strict=False) for key in {*own, *one.wrong_fields})
    wrong = Counter(key for answer in answers for key in answer.wrong_fields)
    return {key: (rows[key] - wrong[key]) / rows[key] for key in common if rows[key]}


def _mark_calls(answer: Answer, reference: Expected) -> Points:
    given, printed = read_calls(answer.text), read_calls(reference.text)
    due = reference.calls or printed or []
    answer.calls = given or []
    if not due and not tries_to_call(reference.text):
        if given == []:
            return {"call_match": None, "call_name": None}
        answer.right, answer.problem = False, NOT_DUE
        return {"call_match": 0, "call_name": 0}
    if not printed and answer.text.split() == reference.text.split():
        # In a form that cannot be read, only the reference's own words are known to be right.
        answer.right = True
        return {"call_match": 1, "call_name": 1}
    # Some templates print "12" as they print 12.
    answer.right = any(calls and same_calls(answer.calls, calls) for calls in (due, printed))
    is_named = bool(given) and same_names(answer.calls, due)
    if not given:
        answer.problem = UNREADABLE if given is None else NOT_MADE
    elif not is_named:
        made, needed = ([call.name for call in calls] for calls in (given, due))
        answer.problem = f"It calls {named(made)}" + (f", not {named(needed)}." if needed else ".")
    elif not answer.right:
        answer.wrong_fields = wrong_arguments(given, due)
        answer.problem = (
            f"Its arguments are wrong{f' in {named(keys)}' if (keys := answer.wrong_fields) else ''}."
        )
    return {"call_match": float(answer.right), "call_name": float(is_named)}
