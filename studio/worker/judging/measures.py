"""How an answer is scored against its reference, and which score suits a set of references."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction

from sacrebleu.metrics.chrf import CHRF

from ...verdict import MeasureName

# A measure suits the references when it suits this share of them.
MOST = 0.9
SHORT_WORDS, SHORT_CHARACTERS = 6, 60

_NUMBER = re.compile(
    r"(?<![\w.])(-?)[$€£]?(\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30}(?!\d)|(?=\.\d))(\.\d{1,30})?(?:/([1-9]\d{0,30}))?",
    re.ASCII,
)
_MARKED = re.compile(r"(?:####|\\boxed\{|\banswer(?: is|:))([^\n]*)", re.IGNORECASE)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_CHRF = CHRF()


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def exact_match(answer: str, reference: str) -> float:
    """Case, spacing and a closing full stop aside."""
    plain = [" ".join(without_reasoning(text).casefold().split()).rstrip(".") for text in (answer, reference)]
    return float(plain[0] == plain[1])


def final_number(answer: str, reference: str) -> float:
    expected = _final_number(reference)
    return exact_match(answer, reference) if expected is None else float(_final_number(answer) == expected)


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

    if most(_is_arithmetic):
        return "final_number"
    return "exact_match" if most(_is_short) else "chrf"


def _is_short(text: str) -> bool:
    return len(text) <= SHORT_CHARACTERS and len(text.split()) <= SHORT_WORDS


def _is_arithmetic(text: str) -> bool:
    """A number alone, or one given as the result. A date, or a query ending in LIMIT 5, is neither."""
    given = _marked(text) or text.rpartition("\n")[2].rpartition("=")[2]
    # Code compares with "=" too, but does not calculate before it.
    calculates = bool(_marked(text)) or "=" not in text or bool(re.search(r"\d\s*[-+*/x×÷]\s*\$?\d", text))
    bare = _FRACTION.sub(r"\1/\2", given).strip(" $%.}*\\")
    return calculates and bool(_NUMBER.fullmatch(bare))


def _marked(text: str) -> str:
    """What follows the last mark of a final answer."""
    found: list[str] = _MARKED.findall(text)
    return found[-1].rpartition("\\boxed{")[2] if found else ""


def _final_number(text: str) -> Fraction | None:
    text = _FRACTION.sub(r"\1/\2", without_reasoning(text)).replace("\N{MINUS SIGN}", "-")
    marked = _NUMBER.findall(_marked(text).rpartition("=")[2])
    if not (numbers := marked[:1] or _NUMBER.findall(text)):
        return None
    sign, whole, decimals, divisor = numbers[-1]
    return Fraction(f"{sign}{whole.replace(',', '')}{decimals}") / int(divisor or 1)
