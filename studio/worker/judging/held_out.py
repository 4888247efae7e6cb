"""The held-out rows of a prepared folder, as token rows to score and as questions to answer."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...data.audit import load_audit
from ...data.chat_template import ChatTemplate
from ...data.examples import Example
from ...data.token_file import TokenFile
from ...data.tokens import ChatEncoder, Encoded
from ...recipe import Recipe


@dataclass(frozen=True)
class Question:
    """A conversation's last turn."""

    # Among `HeldOut.places`, and in the source file.
    position: int
    row: int
    messages: list[dict[str, Any]]
    prompt: list[int]
    reference: str
    reference_tokens: int


class HeldOut:
    def __init__(self, data: Path, tokenizer: Any, recipe: Recipe, most_rows: int | None = None) -> None:
        self._data, self._recipe = data, recipe
        self.tokenizer, self.audit = tokenizer, load_audit(data)
        self.tokens = TokenFile(data / "held_out")
        # Shuffled, so that however few are reached, they are a fair sample of a sorted file.
        shuffled = np.random.default_rng(recipe.seed).permutation(len(self.tokens))
        self.places: list[int] = shuffled[:most_rows].tolist()

    @cached_property
    def questions(self) -> list[Question]:
        if self.audit.task == "text":
            return []
        recipe, audit = self._recipe, self.audit
        thinking = recipe.thinking if audit.thinking is None else audit.thinking
        template = ChatTemplate(self.tokenizer, thinking, recipe.special_tokens)
        # The token file's mask does not say where an answer starts if prompts are trained too.
        encoder = ChatEncoder(self.tokenizer, template, audit.max_length, everything=False)
        examples = self._examples()
        questions = []
        for position, (example, encoded) in enumerate(zip(examples, encoder.encode(examples), strict=True)):
            assert isinstance(encoded, Encoded)
            sequence = encoded.sequences[-1]
            start = sequence.mask.rindex(0) + 1
            if start < audit.max_length:
                messages, reply = sequence.example["messages"][:-1], sequence.ids[start:-1]
                prompt = sequence.ids[:start]
                questions.append(
                    Question(position, example.row, messages, prompt, self.text(reply), len(reply))
                )
        return questions

    @cached_property
    def answer_limit(self) -> int:
        """In tokens: room for a wordier answer than the references, but not for one that never ends."""
        usual = np.quantile([question.reference_tokens for question in self.questions], 0.95)
        return min(2 * int(usual) + 32, self.audit.max_length)

    def text(self, ids: list[int]) -> str:
        """Special tokens stay: they may be what the run teaches."""
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)).strip()

    def _examples(self) -> list[Example]:
        wanted = set(self.places)
        with (self._data / "held_out.jsonl").open("rb") as lines:
            found = {place: json.loads(line) for place, line in enumerate(lines) if place in wanted}
        return [Example(found[place].pop("row"), found[place]) for place in self.places]
