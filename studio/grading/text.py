"""Rewards that only read the text."""

import re
from collections.abc import Callable
from itertools import takewhile

from .answers import final_answer, has_number, is_prose, reference_answer, reference_number, stated_answer
from .calls import call_match
from .json_values import json_fields, json_match, read_json
from .measures import chrf
from .measures import exact_match as same_words

TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
_SHORT_WORDS = ("is", "be", "to", "so", "So", "as", "at", "of")


def exact_match(text: str, answer: str) -> bool:
    return final_answer(text) in (reference_answer(answer), answer.strip())


def strict_format(text: str) -> bool:
    layout = r"<reasoning>\n.+\n</reasoning>\n+<answer>\n.+\n</answer>"
    return all(text.count(tag) == 1 for tag in TAGS) and bool(re.fullmatch(layout, text.strip(), re.DOTALL))


def soft_format(text: str) -> bool:
    between = re.search(r"</reasoning>\s*<answer>", text.partition("<reasoning>")[2])
    return between is not None and "</answer>" in between.string[between.end() :]


def xml_count(text: str) -> float:
    trailing = text.partition("</answer>")[2].strip()
    return max(0.0, sum(text.count(tag) == 1 for tag in TAGS) / 4 - min(0.25, len(trailing) / 1000))


def integer_answer(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+", final_answer(text)))


def valid_json(text: str) -> bool:
    return read_json(text) is not None


def length(text: str) -> float:
    return 200 / (200 + len(text))


BY_NAME: dict[str, Callable[[str], float]] = {
    function.__name__: function
    for function in (strict_format, soft_format, xml_count, integer_answer, valid_json, length)
}
# Given the row's answer too. None where that is not of the kind that they compare.
WITH_ANSWER: dict[str, Callable[[str, str], float | None]] = {
    "exact_match": exact_match,
    "label_match": lambda text, answer: same_words(final_answer(text), reference_answer(answer)),
    "chrf": lambda text, answer: chrf(final_answer(text), reference_answer(answer)) / 100,
    "json_match": json_match,
    "json_fields": json_fields,
    "call_match": call_match,
}


# An unlucky text can keep these two busy for ever, so they run in a `FunctionProcess`.
def regex(completions: list[str], against: str) -> list[bool]:
    return [re.search(against, text) is not None for text in completions]


def correct_number(completions: list[str], against: str) -> list[bool | None]:
    """A number is compared as the verdict compares it, and a formula by math-verify."""
    if (number := reference_number(against)) is not None:
        return [has_number(text, number) for text in completions]
    from math_verify import verify

    if not (wanted := _formula_in(reference := reference_answer(against))):
        return [None] * len(completions)
    # math-verify takes the right side of "x + y = 5" for the whole.
    left, equals, _ = stated_answer(reference).partition("=")
    needed = equals if re.search(r"[a-z] *[-+]|[-+] *\d*[a-z]", left) else ""
    return [
        needed in text and verify(wanted, _formula_in(text), timeout_seconds=None) for text in completions
    ]


def _formula_in(text: str) -> list[object]:
    from math_verify import LatexExtractionConfig, parse

    stated = stated_answer(text).removesuffix(".")
    is_boxed = "{" + stated in final_answer(text)
    if not is_boxed and not re.search(r"(?<!\\)\$|\\[(\[]", stated):
        # math-verify only finds LaTeX between marks, and would take the words before it for symbols.
        ending = takewhile(
            lambda word: not (is_prose(word) or word in _SHORT_WORDS), reversed(stated.split())
        )
        stated, is_boxed = " ".join(reversed(list(ending))), True
    marked = f"\\boxed{{{stated}}}" if is_boxed and stated else stated
    found: list[object] = parse(
        marked.replace("\N{MINUS SIGN}", "-"), [LatexExtractionConfig()], parsing_timeout=0
    )
    return found
