"""How an answer is scored against its reference, and which score suits a set of references."""

from collections.abc import Callable, Sequence

from sacrebleu.metrics.chrf import CHRF

from ..protocol.verdict import MeasureName
from .answers import has_number, is_arithmetic, reference_number, without_reasoning

# A measure suits the references when it suits this share of them.
MOST = 0.9
SHORT_WORDS, SHORT_CHARACTERS = 6, 60

_CHRF = CHRF()


def exact_match(answer: str, reference: str) -> float:
    """Case, spacing and a closing full stop aside."""
    plain = [" ".join(without_reasoning(text).casefold().split()).rstrip(".") for text in (answer, reference)]
    return float(plain[0] == plain[1])


def final_number(answer: str, reference: str) -> float:
    expected = reference_number(reference)
    return exact_match(answer, reference) if expected is None else float(has_number(answer, expected))


def chrf(answer: str, reference: str) -> float:
    return float(_CHRF.sentence_score(without_reasoning(answer), [without_reasoning(reference)]).score)


SCORERS: dict[MeasureName, Callable[[str, str], float]] = {
    "exact_match": exact_match,
    "final_number": final_number,
    "chrf": chrf,
}


def choose_measure(references: Sequence[str]) -> MeasureName:
    def most(suits: Callable[[str], bool]) -> bool:
        return sum(suits(without_reasoning(text)) for text in references) >= MOST * len(references)

    if most(is_arithmetic):
        return "final_number"
    return "exact_match" if most(_is_short) else "chrf"


def _is_short(text: str) -> bool:
    return len(text) <= SHORT_CHARACTERS and len(text.split()) <= SHORT_WORDS
