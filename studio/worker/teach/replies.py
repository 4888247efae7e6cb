"""What a reply holds, as teachers write it where no server holds them to a schema."""

import json
import re
from typing import Any

from pydantic_core import from_json

_LABEL = r"^[ \t*#\d.)-]{{0,12}}(?:{})[ \d*]{{0,6}}:\**"
QUESTION_LABEL = re.compile(_LABEL.format("question|q"), re.IGNORECASE | re.MULTILINE)
ANSWER_LABEL = re.compile(_LABEL.format("answer|a"), re.IGNORECASE | re.MULTILINE)
RULE = re.compile(r"\n(?:-{3,}|\*{3,})$", re.MULTILINE)
# Places in one reply where JSON is looked for in vain. Each look may read all the rest.
MOST_FALSE_STARTS = 200
# An escape that is meant as one, or else a backslash of LaTeX or of a path: \frac is no form feed.
BACKSLASH = re.compile(
    r'(\\(?:["\\/]|u[0-9a-fA-F]{4}|[bfr](?![a-z])|t(?!imes\b|heta\b|ext[a-z]{0,2}\{)|n(?!eq\b|abla\b)))|\\'
)


def pairs_in(text: str) -> list[tuple[Any, Any]]:
    return json_pairs(text) or _labelled_pairs(text)


def json_pairs(text: str) -> list[tuple[Any, Any]]:
    """From every whole object with a question, whatever is around it: a list, a fence or a greeting."""
    text = _with_backslashes_kept(text)
    pairs, false_starts, start = [], 0, text.find("{")
    while start >= 0 and false_starts < MOST_FALSE_STARTS:
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except (ValueError, RecursionError):
            value = {}
        named = {key.lower(): item for key, item in value.items()}
        if "question" in named or named.keys() == {"q", "a"}:
            pairs.append((named.get("question", named.get("q")), named.get("answer", named.get("a"))))
        else:
            false_starts, end = false_starts + 1, start + 1
        start = text.find("{", end)
    return pairs


def _labelled_pairs(text: str) -> list[tuple[Any, Any]]:
    """Lines that begin with "Q:" and "A:", as an edited prompt may ask for."""
    parts = (ANSWER_LABEL.split(part, maxsplit=1) for part in QUESTION_LABEL.split(text)[1:])
    pairs = [(question, RULE.split(answer[0])[0].strip() if answer else None) for question, *answer in parts]
    # Where the other answers are a paragraph each, what follows the last one's is a farewell.
    if len(pairs) > 1 and not any("\n\n" in (answer or "") for _, answer in pairs[:-1]):
        question, last = pairs[-1]
        if last and not (first := last.partition("\n\n")[0]).endswith(":"):
            pairs[-1] = question, first
    return pairs


def json_in(text: str) -> Any:
    """The reply itself, its one block of code, or its one object. Raises ValueError.

    Any value, since a schema may ask for a bare string or number.
    """
    text = _with_backslashes_kept(text)
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        blocks, start, end = text.split("```"), text.find("{"), text.rfind("}") + 1
        if len(blocks) > 2 and (len(blocks) == 3 or not (blocks[0] or blocks[-1])):
            inside = re.sub(r"(?i)^json", "", "```".join(blocks[1:-1]))
            return from_json(inside, allow_inf_nan=False)
        if not 0 <= start < end:
            raise
        return from_json(text[start:end], allow_inf_nan=False)


def _with_backslashes_kept(text: str) -> str:
    return BACKSLASH.sub(lambda found: found[1] or "\\\\", text)
