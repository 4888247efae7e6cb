"""Which column holds what, in the layouts that are recognised without being told."""

import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

_CONVERSATIONS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "user", "human")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "solution", "answer", "assistant")
_EXTRAS = {"system": ("system", "system_prompt"), "tools": ("tools", "functions"), "history": ("history",)}
# Beside `text`, these only describe a document. Any other column may be a label that the user wants learnt.
_ABOUT_A_TEXT = re.compile(
    r"|(\w+_)?(id|url|date|time|timestamp|count|path)|idx|index|unnamed\w*|column_\d+"
    r"|title|source|meta|metadata|language|lang|license|language_score|dump|split|file|file_?name"
)


@dataclass(frozen=True)
class Layout:
    name: str
    kind: Literal["conversation", "pair", "preference", "text"]
    # From each part of an example, such as "prompt", to the column that holds it.
    parts: dict[str, str]


@lru_cache(maxsize=4096)
def fold(column: str) -> str:
    """A column's name without its case, spacing or punctuation."""
    # Not \W, which would take the vowel signs out of Indic and Thai names.
    return re.sub(rf"[\s\u200b\ufeff{re.escape(string.punctuation)}]+", "_", column.casefold()).strip("_")


def recognise(columns: Iterable[str]) -> Layout | None:
    """Whole names are matched, in any case: "context" is not "text"."""
    named = {fold(column): column for column in reversed(list(columns))}
    unclaimed = dict(named)

    def claim(**choices: tuple[str, ...]) -> dict[str, str]:
        found = {}
        for part, names in choices.items():
            if name := next((name for name in names if name in unclaimed), None):
                found[part] = unclaimed.pop(name)
        return found

    extras = claim(**_EXTRAS)
    if "chosen" in named and "rejected" in named:
        parts = claim(prompt=_CONVERSATIONS + _PROMPTS, context=_CONTEXTS)
        parts |= claim(chosen=("chosen",), rejected=("rejected",))
        return Layout("Preference pairs", "preference", parts | extras)
    pair = claim(prompt=_PROMPTS, context=_CONTEXTS, answer=_ANSWERS)
    is_pair = "prompt" in pair and "answer" in pair
    # A column called "dialogue" beside a prompt and an answer is more likely a passage than a list of turns.
    if parts := claim(conversation=_CONVERSATIONS[:2] if is_pair else _CONVERSATIONS):
        name = "ShareGPT" if fold(parts["conversation"]) == "conversations" else "Messages"
        return Layout(name, "conversation", parts | extras)
    if is_pair:
        return Layout(_pair_name(pair), "pair", pair | extras)
    if "text" in named and all(_ABOUT_A_TEXT.fullmatch(name) for name in named.keys() - {"text"}):
        return Layout("Plain text", "text", {"text": named["text"]})
    return None


def recognise_prompts(columns: Iterable[str]) -> Layout | None:
    """For GRPO, which needs no answers."""
    named = {fold(column): column for column in reversed(list(columns))}
    if not (prompt := next((name for name in (*_PROMPTS, "text") if name in named), None)):
        return None
    # As if the table had an answer, so that a context and a system prompt are found as usual.
    layout = recognise(
        [*(column for name, column in named.items() if name != prompt), "instruction", "output"]
    )
    assert layout
    parts = {part: column for part, column in layout.parts.items() if column in named.values()}
    return Layout("Prompts", "pair", parts | {"prompt": named[prompt]})


def _pair_name(parts: dict[str, str]) -> str:
    prompt, answer = fold(parts["prompt"]), fold(parts["answer"])
    known = {("instruction", "output"): "Alpaca", ("instruction", "response"): "Dolly"}
    return known.get((prompt, answer), f"{prompt.capitalize()} and {answer}")
