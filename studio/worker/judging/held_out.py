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
from ...data.records import Records
from ...data.token_file import TokenFile
from ...data.tokens import ChatEncoder, Encoded
from ...recipe import Recipe
from ..rewarding import Request, text_of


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
    # GRPO: what its rewards read.
    request: Request | None = None


class HeldOut:
    def __init__(self, data: Path, tokenizer: Any, recipe: Recipe, most_rows: int | None = None) -> None:
        self._data, self.recipe = data, recipe
        self.tokenizer, self.audit = tokenizer, load_audit(data)
        self.tokens = TokenFile(data / "held_out")
        # Shuffled, so that however few are reached, they are a fair sample of a sorted file.
        shuffled = np.random.default_rng(recipe.seed).permutation(self.audit.held_out_rows)
        self.places: list[int] = shuffled[:most_rows].tolist()
        # In the token file. A pair has two rows there, and a GRPO prompt has no loss.
        self._sides = sides = {"dpo": 2, "grpo": 0}.get(self.audit.task, 1)
        self.scored_rows = [place * sides + side for place in self.places for side in range(sides)]

    @cached_property
    def questions(self) -> list[Question]:
        if self.audit.task == "text":
            return []
        if self.audit.task == "grpo":
            return self._requests()
        recipe, audit = self.recipe, self.audit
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
                    Question(
                        position, example.row, messages, prompt, text_of(self.tokenizer, reply), len(reply)
                    )
                )
        return questions

    @cached_property
    def answer_limit(self) -> int:
        """In tokens: room for a wordier answer than the references, but not for one that never ends."""
        if self.audit.task == "grpo":
            return self.recipe.max_completion_length
        usual = np.quantile([question.reference_tokens for question in self.questions], 0.95)
        return min(2 * int(usual) + 32, self.audit.max_length)

    def _requests(self) -> list[Question]:
        records = Records(self._data / "held_out" / "requests")
        requests = [Request.read(records, place) for place in self.places]
        return [
            Question(
                n, asked.row, asked.messages, self.tokens[place][0].tolist(), asked.answer or "", 0, asked
            )
            for n, (place, asked) in enumerate(zip(self.places, requests, strict=True))
        ]

    def _examples(self) -> list[Example]:
        rows = self.scored_rows[:: self._sides]
        wanted = set(rows)
        with (self._data / "held_out.jsonl").open("rb") as lines:
            found = {place: json.loads(line) for place, line in enumerate(lines) if place in wanted}
        return [Example(found[place].pop("row"), found[place]) for place in rows]
