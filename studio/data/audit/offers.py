"""Finds a known chat template that holds the rows which the model's own cannot."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...recipe import Recipe
from ...recipe.chat_templates import PLAIN, known_templates, template_text
from ...tasks import TaskName
from ..examples.mapper import Example
from ..examples.messages import BadRow
from ..table import texts_in
from ..tokens.chat_template import ControlToken
from ..tokens.codec import is_long
from ..tokens.encoders import Encoded, encoder_of
from ..tokens.loading import load_tokenizer
from ..tokens.pieces import outline_of
from ..tokens.tokenizer import fit_tokenizer, unknown_markers
from .report import FindingKind

_OF_TEMPLATES: set[FindingKind] = {"refused", "tools_left_out", "text_left_out", "reasoning_dropped"}
# These hold tools, calls and any order of turns. Most servers can parse Qwen's calls.
_ROOMY = ("qwen2.5", "qwen3", PLAIN)
_ROWS_TRIED = 20


@dataclass(frozen=True)
class Offer:
    name: str
    # The findings that it puts right.
    mends: set[FindingKind]
    # Markers that the tokenizer would be given.
    new_tokens: list[str]

    @property
    def advice(self) -> str:
        cost = f", at the cost of learning {', '.join(self.new_tokens)}" if self.new_tokens else ""
        return f"With `chat_template: {self.name}` the model can take them{cost}."


class TemplateSearch:
    """Keeps a row of each outline, with and without trouble, to try other templates on."""

    def __init__(self, ignored: set[FindingKind]) -> None:
        self._kinds = _OF_TEMPLATES - ignored
        self._rows: dict[object, tuple[Example, frozenset[FindingKind]]] = {}
        self._counts: Counter[frozenset[FindingKind]] = Counter()

    def add(self, example: Example, encoded: Encoded | BadRow) -> None:
        trouble = self._trouble(encoded)
        if self._counts[trouble] >= _ROWS_TRIED or (isinstance(encoded, BadRow) and not trouble):
            return
        turns = (turn for part in ("prompt", "chosen", "messages") for turn in example.data.get(part, ()))
        key = (trouble, "tools" in example.data, *map(outline_of, turns))
        if key not in self._rows and not any(map(is_long, texts_in(example.data))):
            self._rows[key] = (example, trouble)
            self._counts[trouble] += 1

    def offer(self, folder: Path, recipe: Recipe, task: TaskName, has_reasoning: bool) -> Offer | None:
        """The first template that mends the most findings, and loses nothing that the model's own holds."""
        if not (found := {kind for trouble in self._counts for kind in trouble}):
            return None
        examples, before = zip(*self._rows.values(), strict=True)
        tokenizer, best = load_tokenizer(folder, recipe), None
        stop = tokenizer.eos_token
        for name, new_tokens in _candidates(tokenizer, can_add=not recipe.start_from):
            trying, tokenizer.eos_token = recipe.model_copy(update={"chat_template": name}), stop
            try:
                setup = fit_tokenizer(copy(tokenizer), folder, trying, True, has_reasoning)
            except InputError:
                continue
            encoder = encoder_of(task)(setup.tokenizer, setup.template, recipe.max_length, everything=False)
            results = list(encoder.encode(list(examples)))
            after = list(map(self._trouble, results))
            if any(isinstance(result, ControlToken) for result in results) or not all(
                # A row that was skipped has nothing to lose.
                now <= earlier or "refused" in earlier
                for now, earlier in zip(after, before, strict=True)
            ):
                continue
            left = set[FindingKind]().union(*after)
            if (mends := found - left) and (best is None or len(mends) > len(best.mends) or not left):
                best = Offer(name, mends, new_tokens)
            if not left:
                break
        return best

    def _trouble(self, encoded: Encoded | BadRow) -> frozenset[FindingKind]:
        if isinstance(encoded, Encoded):
            return frozenset(self._kinds & encoded.losses.keys())
        return frozenset([] if isinstance(encoded, ControlToken) else ["refused"])


def _candidates(tokenizer: Any, can_add: bool) -> list[tuple[str, list[str]]]:
    """First those of the model's own family, whose markers it knows. An adapter takes no new ones."""
    vocabulary = tokenizer.get_added_vocab()

    def of_the_family() -> Iterator[str]:
        for name in dict.fromkeys((*_ROOMY[:-1], *known_templates())):
            if name in known_templates():
                text = template_text(name)
                if unknown_markers(text, ()) and not unknown_markers(text, vocabulary):
                    yield name

    needs = {
        name: unknown_markers(template_text(name), vocabulary)
        for name in (*of_the_family(), *_ROOMY)
        if name == PLAIN or name in known_templates()
    }
    return [(name, tokens) for name, tokens in needs.items() if can_add or not tokens]
