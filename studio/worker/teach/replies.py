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
FAREWELL = re.compile(
    r"\n\n(?:I )?(?:hope (?:this|that|these)|let me know|feel free to ask|would you like)\b.{0,200}\Z", re.I
)
ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
# Commands of LaTeX that begin as an escape does: \frac is no form feed.
LATEX = (
    r"(?:frac|forall|beta|rho|right(?:arrow)?|times|theta|neq|nabla)(?![a-z])"
    r"|(?:bar|begin|binom|boxed|text[a-z]{0,2})\{"
)
# Each matches an escape that is meant as one, or else a backslash to keep. The second knows paths too.
BACKSLASH_IN_JSON = re.compile(rf"(?!\\(?:{LATEX}))({ESCAPE.pattern})|\\")
BACKSLASH_UNESCAPED = re.compile(rf"(?!\\(?:{LATEX}|[bfr][a-z]))({ESCAPE.pattern})|\\")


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
    questions = QUESTION_LABEL.split(FAREWELL.sub("", text.rstrip()))[1:]
    parts = (ANSWER_LABEL.split(part, maxsplit=1) for part in questions)
    return [(question, RULE.split(answer[0])[0].strip() if answer else None) for question, *answer in parts]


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
    """A backslash that begins no escape shows that the teacher did not double any."""
    backslash = BACKSLASH_UNESCAPED if "\\" in ESCAPE.sub("", text) else BACKSLASH_IN_JSON
    return backslash.sub(lambda found: found[1] or "\\\\", text)
