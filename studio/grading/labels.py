"""Answers that are one of a few labels: finding the labels, and how well each of them is given."""

from collections import Counter
from collections.abc import Sequence

from ..protocol.verdict import Confusion, LabelReport, LabelScores
from .answers import without_reasoning
from .measures import MOST, is_short, plain

MOST_LABELS = 1000
# Sums have few results too, so numbers are labels only on a short scale.
MOST_NUMBER_LABELS = 11
# Of the answers, those whose label occurs more than once.
REPEATED = 0.8
# The expected label, and the given one or None.
Outcome = tuple[str, str | None]


def find_labels(answers: Sequence[str], most: int = MOST_LABELS) -> list[str]:
    """Each in its commonest spelling. Empty unless the answers are short and keep coming back."""
    counts = Counter(map(plain, answers))
    repeated = sum(count for count in counts.values() if count > 1)
    short = sum(count for label, count in counts.items() if label and is_short(label))
    if not 2 <= len(counts) <= most or repeated < REPEATED * len(answers) or short < MOST * len(answers):
        return []
    spellings = Counter(map(without_reasoning, answers)).most_common()
    return sorted({plain(label): label for label, _ in reversed(spellings)}.values())


def label_report(outcomes: Sequence[Outcome]) -> LabelReport:
    cells = Counter(outcomes)
    expected, given = (Counter(outcome[side] for outcome in outcomes) for side in (0, 1))
    labels = [
        LabelScores(
            label=label,
            expected=expected[label],
            given=given[label],
            precision=cells[label, label] / max(given[label], 1),
            recall=cells[label, label] / max(expected[label], 1),
            f1=2 * cells[label, label] / (expected[label] + given[label]),
        )
        for label in sorted(label for label in expected | given if label is not None)
    ]
    confusion = [Confusion(expected=due, given=got, rows=rows) for (due, got), rows in cells.most_common()]
    return LabelReport(labels=labels, confusion=confusion)


def macro_f1(outcomes: Sequence[Outcome]) -> float:
    """Over the labels that were expected or given. An answer that is no label only costs recall."""
    hits = Counter(due for due, got in outcomes if due == got)
    named = Counter(label for outcome in outcomes for label in outcome if label is not None)
    return sum(2 * hits[label] / count for label, count in named.items()) / len(named)
