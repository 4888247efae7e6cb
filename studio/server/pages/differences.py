"""Where an answer differs from the expected one. Both stay as they were written, with stretches marked."""

import json
import re
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import accumulate, takewhile
from typing import NamedTuple

from markupsafe import Markup

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORDS = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\s+|.", re.DOTALL)
_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()
# Matching takes quadratic time. Beyond this, all between the common start and the common end is marked.
MOST_WORDS = 400

Span = tuple[int, int]


class JsonMember(NamedTuple):
    start: int
    value: Span


def marked(expected: str, answer: str) -> tuple[Markup, Markup]:
    """JSON objects are matched by key, so that their order is no difference. Other text, word by word."""
    texts = expected, answer
    try:
        spans = _of_objects(texts, (expected.index("{"), answer.index("{")))
    except (ValueError, RecursionError):
        spans = [], []
    if not any(spans):
        spans = _of_words(texts, ((0, len(expected)), (0, len(answer))))
    return _as_html(expected, spans[0]), _as_html(answer, spans[1])


def _members(text: str, start: int) -> dict[str, JsonMember]:
    """Raises ValueError unless an object starts there."""
    if not isinstance(_DECODER.raw_decode(text, start)[0], dict):
        raise ValueError("not an object")
    members, at = {}, start + 1
    while text[at := _skip(text, at)] != "}":
        key, after_key = _DECODER.raw_decode(text, at)
        value = _skip(text, after_key)
        end = _DECODER.raw_decode(text, value)[1]
        members[key], at = JsonMember(at, (value, end)), end
    return members


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    return between.end() if between else at


def _of_objects(texts: tuple[str, str], starts: tuple[int, int]) -> tuple[list[Span], list[Span]]:
    left, right = map(_members, texts, starts)
    found = (
        [(member.start, member.value[1]) for key, member in left.items() if key not in right],
        [(member.start, member.value[1]) for key, member in right.items() if key not in left],
    )
    for key in left.keys() & right.keys():
        values = left[key].value, right[key].value
        one, other = (json.loads(text[start:end]) for text, (start, end) in zip(texts, values, strict=True))
        # In Python, true equals 1.
        if one == other and isinstance(one, bool) == isinstance(other, bool):
            continue
        inner = None
        with suppress(ValueError):
            inner = _of_objects(texts, (values[0][0], values[1][0]))
        for side, spans in zip(found, inner or _of_words(texts, values), strict=True):
            side.extend(spans)
    return found


def _of_words(texts: tuple[str, str], within: tuple[Span, Span]) -> tuple[list[Span], list[Span]]:
    left, right = (_WORDS.findall(text, *span) for text, span in zip(texts, within, strict=True))
    if max(len(left), len(right)) <= MOST_WORDS:
        matcher = SequenceMatcher(None, left, right, autojunk=False)
        changes = [ends for kind, *ends in matcher.get_opcodes() if kind != "equal"]
    else:
        head = _in_common(left, right)
        tail = _in_common(left[head:][::-1], right[head:][::-1])
        changes = [[head, len(left) - tail, head, len(right) - tail]]
    ours, theirs = (
        list(accumulate(map(len, words), initial=start))
        for words, (start, _) in zip((left, right), within, strict=True)
    )
    return [(ours[a], ours[b]) for a, b, _, _ in changes], [(theirs[c], theirs[d]) for _, _, c, d in changes]


def _in_common(left: list[str], right: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, left, right)))


def _as_html(text: str, spans: list[Span]) -> Markup:
    joined: list[Span] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        # A space that happens to match would cut one difference into many.
        if joined and not text[joined[-1][1] : start].strip():
            start = joined.pop()[0]
        joined.append((start, end))
    pieces, at = [], 0
    for start, end in joined:
        pieces += [text[at:start], Markup("<mark>{}</mark>").format(text[start:end])]
        at = end
    return Markup().join([*pieces, text[at:]])
