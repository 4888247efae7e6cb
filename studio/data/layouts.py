"""Which column holds what, in the layouts that are recognised without being told."""

import re
import string
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

_CONVERSATIONS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "user", "human")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "solution", "answer", "assistant")
_SIDES = {
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
}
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
def fold(name: str) -> str:
    """A column's or a role's name without its case, spacing or punctuation."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    # Not \W, which would take the vowel signs out of Indic and Thai names.
    return re.sub(rf"[\s\u200b\ufeff{re.escape(string.punctuation)}]+", "_", plain).strip("_")


class _Names:
    """A table's columns, each of which can play one part. Whole names are matched, in any case."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.all = {fold(column): column for column in reversed(list(columns))}
        self._unclaimed = dict(self.all)

    def claim(self, **choices: tuple[str, ...]) -> dict[str, str]:
        found = {}
        for part, names in choices.items():
            if name := next((name for name in names if name in self._unclaimed), None):
                found[part] = self._unclaimed.pop(name)
        return found


def recognise(columns: Iterable[str]) -> Layout | None:
    names = _Names(columns)
    extras = names.claim(**_EXTRAS)
    if len(sides := names.claim(**_SIDES)) == 2:
        parts = names.claim(prompt=_CONVERSATIONS + _PROMPTS, context=_CONTEXTS)
        return Layout("Preference pairs", "preference", parts | sides | extras)
    pair = names.claim(prompt=_PROMPTS, context=_CONTEXTS, answer=_ANSWERS)
    is_pair = "prompt" in pair and "answer" in pair
    # A column called "dialogue" beside a prompt and an answer is more likely a passage than a list of turns.
    if parts := names.claim(conversation=_CONVERSATIONS[:2] if is_pair else _CONVERSATIONS):
        name = "ShareGPT" if fold(parts["conversation"]) == "conversations" else "Messages"
        return Layout(name, "conversation", parts | extras)
    if is_pair:
        return Layout(_pair_name(pair), "pair", pair | extras)
    if "text" in names.all and all(_ABOUT_A_TEXT.fullmatch(name) for name in names.all.keys() - {"text"}):
        return Layout("Plain text", "text", {"text": names.all["text"]})
    return None


def prompts_layout(columns: Iterable[str]) -> Layout:
    """For GRPO, whichever parts there are: it needs no answer, and a template may be the prompt."""
    claim = _Names(columns).claim
    parts = claim(prompt=(*_PROMPTS, "text"), context=_CONTEXTS, answer=_ANSWERS, **_EXTRAS)
    return Layout("Prompts", "pair", parts)


def _pair_name(parts: dict[str, str]) -> str:
    prompt, answer = fold(parts["prompt"]), fold(parts["answer"])
    known = {("instruction", "output"): "Alpaca", ("instruction", "response"): "Dolly"}
    return known.get((prompt, answer), f"{prompt.capitalize()} and {answer}")
