"""Finding the final answer in a text, for rewards and measures alike."""

import re
from dataclasses import dataclass
from fractions import Fraction

_MARK = re.compile(r"####|\banswer(?: is|:)|答案(?:是|为|[:：])", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_NUMBER = re.compile(
    r"(?<![\w.])(?P<sign>-?)[$€£]?(?:(?P<units>\d{1,30}) (?=\d{1,2}/[1-9]))?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30}(?!\d)|(?=\.\d))"
    r"(?:\.\d{1,30})?(?:[eE][-+]?\d{1,3}(?!\d))?)"
    r"(?:/(?P<divisor>[1-9]\d{0,30}))?(?P<percent> ?%)?",
    re.ASCII,
)
# Other ways to write a number, and what stands around one without changing it.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"[−–](?=[\d$\\ ])": "-",
        r"\\([$%])": r"\1",
        r"(?<=\d)(?:\{,\}|,?\\[!,] ?|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))": ",",
        r"\*\*(?!\d)|(?<!\d)\*\*|\\[!,;]|\\(?:left|right)\b|\\[][()]|\^\{?\\circ\}?|°": "",
        r"\\(?:text|textbf|mathbf|mathrm|mbox) ?\{([^{}]*)\}(?:\^\{?[23]\}?)?": r" \1",
        r"(?<=\d)(?=\\[dt]?frac)": " ",
        r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))": r"\1\2/\3\4",
        r"(?<=\d) ?(?:\\times|\\cdot|[×x*]) ?10\^\{?(-?\d{1,3})\}?": r"e\1",
    }.items()
]
# After an operator, a LaTeX command or a pair's first half, a number is only a piece of a formula.
# A hyphen with no spaces may be a dash.
_BEFORE_A_PIECE = re.compile(
    r"(?:[\w)}%] *[+*/^×÷·±]|(?:[\d)}%]|\b[a-z]) (?:-|x(?<=\d x))"
    r"|\\[a-z]+(?<!approx)(?<!quad)|√|\}\{|[(\[]-?[\d.]+,)[ ({$]*$"
)
# So it is before an operator, a letter that is no unit, a power or a root.
_AFTER_A_PIECE = re.compile(
    r" *(?:[+*^×÷·±]|- ) *(?:[-\d({\\$]|[a-z]\b)|-(?:\d*[a-z]\b|\\)| */ *[\d(\\]| x \d|[a-fi-kn-rt-z]\b|[²³]"
    r"| ?(?:[π√]|pi\b|\\(?:pi|sqrt|times|cdot|div|pm|[dt]?frac))"
)
_UNIT = re.compile(r"(?: +[^\W\d]{2,}[\w/]*)*|\s?(?:[ckm]?[mgls]|h|[^\x00-\x7fπ√²³]+)")
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp)\b)[A-Za-z]{3,}|[\u0400-\u1fff\u3040-\ud7af]"
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    is_fraction: bool
    is_percent: bool

    def answers(self, reference: "Number") -> bool:
        """38/2 is still a sum to do, where 19 was asked for. 0.333333 will do for a third."""
        wanted = reference.value
        if self.is_fraction and wanted.denominator == 1 and not reference.is_fraction:
            return False
        scaled = self.value * Fraction(100) ** (reference.is_percent - self.is_percent)
        slack = min(Fraction(1, 2_000_000), abs(wanted) / 10_000) * (
            self.is_fraction != reference.is_fraction
        )
        return any(abs(value - wanted) <= slack for value in (self.value, scaled))


def without_reasoning(text: str) -> str:
    """A thought that was cut off has no answer."""
    text = text.rpartition("</think>")[2].strip()
    return "" if text.startswith("<think>") else text


def final_answer(text: str) -> str:
    """The last <answer> block, or else all that follows the model's thinking."""
    text = without_reasoning(text)
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return (inside if opened else text).strip()


def reference_answer(answer: str) -> str:
    """GSM8K puts it after the working, as `#### 72`."""
    last_line = answer.strip().rpartition("\n")[2]
    return last_line.rpartition("#### ")[2].strip() if "#### " in last_line else final_answer(answer)


def stated_answer(text: str) -> str:
    """What is in the last box, or else follows the last mark such as "The answer is", or else all of it."""
    text = final_answer(text)
    boxed = _boxed(text)
    return boxed if boxed is not None else _marked(text) or text


def number_in(text: str) -> Number | None:
    """The only one in a box, the first after a mark, or else the last of all. Never a formula's piece."""
    text = final_answer(text)
    if (boxed := _boxed(text)) is not None:
        found = _numbers(boxed.rpartition("=")[2])
        return found[0] if len(found) == 1 else None
    if marked := _numbers(_marked(text)):
        return next(filter(None, marked), None)
    return next(reversed(_numbers(text)), None)


def reference_number(reference: str) -> Number | None:
    """None for a formula, a pair or a date, though they have numbers in them."""
    reference = reference_answer(reference)
    is_sentence = _boxed(reference) is None and is_prose(stated_answer(reference))
    return (
        number_in(reference) if is_sentence or _is_number(stated_answer(reference), with_unit=True) else None
    )


def has_number(text: str, wanted: Number) -> bool:
    found = number_in(text)
    return found is not None and found.answers(wanted)


def is_arithmetic(text: str) -> bool:
    """A number alone, or one given as the result. A date, or a query ending in LIMIT 5, is neither."""
    stated = stated_answer(text)
    is_marked = stated != final_answer(text)
    # Code compares with "=" too, but does not calculate before it.
    calculates = is_marked or "=" not in text or bool(re.search(r"\d\s*[-+*/x×÷]\s*\$?\d", text))
    return calculates and _is_number(stated.rpartition("\n")[2].rpartition("=")[2], with_unit=False)


def is_prose(text: str) -> bool:
    """Words in LaTeX's braces are a unit or a name."""
    return bool(_WORD.search(re.sub(r"\{[^{}]*\}", "", text)))


def _boxed(text: str) -> str | None:
    if not (openings := list(_BOX.finditer(text))):
        return None
    inside, depth = text[openings[-1].end() :], 1
    for brace in re.finditer(r"\\.|[{}]", inside):
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return inside[: brace.start()].strip()
    return None


def _marked(text: str) -> str:
    _, *marked = _MARK.split(text)
    return marked[-1].lstrip(":：* \n").partition("\n")[0].strip() if marked else ""


def _respelt(text: str) -> str:
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _is_number(text: str, with_unit: bool) -> bool:
    """It may follow a name or a sum, as in "x = 5". An equation, as in "x + y = 5", is no number."""
    left, _, right = _respelt(text).rpartition("=")
    right = right.strip(" $.*\n")
    found = _NUMBER.match(right)
    if not found or (len(left.strip(" $")) > 1 and re.search(r"[a-z]", re.sub(r"\\[a-z]+| x ", "", left))):
        return False
    return found.end() == len(right) or (with_unit and bool(_UNIT.fullmatch(right, found.end())))


def _numbers(text: str) -> list[Number | None]:
    """In their order, with None for each that is a piece of a formula."""
    text = _respelt(text)
    return [None if _is_piece(found) else _number(found) for found in _NUMBER.finditer(text)]


def _is_piece(found: re.Match[str]) -> bool:
    text, (start, end) = found.string, found.span()
    return bool(
        _BEFORE_A_PIECE.search(text[max(start - 24, 0) : start]) or _AFTER_A_PIECE.match(text[end : end + 24])
    )


def _number(found: re.Match[str]) -> Number:
    size = int(found["units"] or 0) + Fraction(found["digits"].replace(",", "")) / int(found["divisor"] or 1)
    return Number(-size if found["sign"] else size, bool(found["divisor"]), bool(found["percent"]))
