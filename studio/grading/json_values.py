"""JSON answers, compared as values: spacing, the order of keys and the spelling of a number do not matter."""

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from ..data.table import is_too_deep
from ..files import as_text
from .answers import final_answer, without_reasoning

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
Json = dict[str, Any] | list[Any]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def read_json(text: str, fenced: bool = False) -> Json | None:
    """An object or an array, with nothing around it. With `fenced`, it may stand in a code block."""
    # The whole text first, since a string in it may spell out a tag.
    for part in (text.strip(), without_reasoning(text), final_answer(text)):
        block = _FENCED.fullmatch(part) if fenced else None
        try:
            value = json.loads(block[1] if block else part, parse_constant=_refuse, parse_float=Decimal)
        except (ValueError, ArithmeticError, RecursionError):
            continue
        # A bare number is JSON too, and would be the easiest thing to learn.
        return value if isinstance(value, dict | list) and not is_too_deep(value) else None
    return None


def read_pair(answer: str, reference: str) -> tuple[Json | None, Json | None]:
    """An answer may have a code block only if its reference has one: a program could not parse it."""
    if (expected := read_json(reference)) is not None:
        return read_json(answer), expected
    return read_json(answer, fenced=True), read_json(reference, fenced=True)


def same_value(one: Any, other: Any) -> bool:
    """1 is 1.0, and is neither true nor "1". A list keeps its order."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_value(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_value, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def wrong_keys(given: Any, expected: Any) -> list[str]:
    """Those that differ or are missing, and then those that should not be there."""
    if not isinstance(expected, dict):
        return []
    given = given if isinstance(given, dict) else {}
    wrong = [key for key in expected if key not in given or not same_value(given[key], expected[key])]
    # An escape such as \ud800 is valid JSON, and is no text that can be stored.
    return list(map(as_text, wrong + [key for key in given if key not in expected]))


def json_match(answer: str, reference: str) -> float | None:
    """None if the reference is not JSON."""
    given, expected = read_pair(answer, reference)
    return None if expected is None else float(same_value(given, expected))


def json_fields(answer: str, reference: str) -> float | None:
    """The share of keys that are right, which gives a reward something to climb."""
    given, expected = read_pair(answer, reference)
    if not (expected and isinstance(expected, dict) and isinstance(given, dict)):
        return json_match(answer, reference)
    return 1 - len(wrong_keys(given, expected)) / len(given.keys() | expected.keys())
