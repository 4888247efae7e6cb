"""How an answer is scored against its reference, and which score suits a set of references."""

import re
from collections.abc import Callable, Sequence

from ..protocol.verdict import MeasureName
from .answers import has_number, is_arithmetic, reference_number, without_reasoning
from .calls import call_match, read_calls, tries_to_call
from .json_values import json_match, read_json

# A measure suits the references when it suits this share of them.
MOST = 0.9
SHORT_WORDS, SHORT_CHARACTERS = 6, 60
# Thai, kana and Chinese characters, in as much as six words take.
_UNSPACED, SHORT_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"), 12


def plain(text: str) -> str:
    """Without its reasoning, case, spacing and closing full stop."""
    return " ".join(without_reasoning(text).casefold().split()).rstrip(".")


def exact_match(answer: str, reference: str) -> float:
    return float(plain(answer) == plain(reference))


def final_number(answer: str, reference: str) -> float:
    expected = reference_number(reference)
    return exact_match(answer, reference) if expected is None else float(has_number(answer, expected))


def chrf(answer: str, reference: str) -> float:
    # Not at the top: every function's process and every command would wait for it.
    from sacrebleu.metrics.chrf import CHRF

    return float(CHRF().sentence_score(without_reasoning(answer), [without_reasoning(reference)]).score)


SCORERS: dict[MeasureName, Callable[[str, str], float]] = {
    "exact_match": exact_match,
    "final_number": final_number,
    "chrf": chrf,
    "json_match": lambda answer, reference: json_match(answer, reference) or 0.0,
    "call_match": lambda answer, reference: call_match(answer, reference) or 0.0,
}


def choose_measure(references: Sequence[str]) -> MeasureName:
    def most(suits: Callable[[str], bool]) -> bool:
        return sum(suits(without_reasoning(text)) for text in references) >= MOST * len(references)

    if any(tries_to_call(text) and read_calls(text) for text in references):
        return "call_match"
    if most(lambda text: read_json(text, fenced=True) is not None):
        return "json_match"
    if most(is_arithmetic):
        return "final_number"
    return "exact_match" if most(is_short) else "chrf"


def are_unspaced_sentences(references: Sequence[str]) -> bool:
    """`is_short` takes a sentence without spaces for one word."""
    short = sum(len(_UNSPACED.findall(without_reasoning(text))) <= SHORT_UNSPACED for text in references)
    return short < MOST * len(references)


def is_short(text: str) -> bool:
    return len(text) <= SHORT_CHARACTERS and len(text.split()) <= SHORT_WORDS
