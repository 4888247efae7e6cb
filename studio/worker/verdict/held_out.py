"""The held-out rows of a prepared folder, as token rows to score and as questions to answer."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...data.audit.report import load_audit
from ...data.examples.mapper import Example
from ...data.records import Records
from ...data.tokens.chat_template import ChatTemplate
from ...data.tokens.encoders import ChatEncoder, Encoded
from ...data.tokens.token_file import TokenFile
from ...recipe import Recipe
from ...tasks import TASKS
from ..generate.rollouts import Request, text_of


@dataclass(frozen=True)
class HeldOutPrompt:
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
        self.task = task = TASKS[self.audit.task]
        self.tokens = TokenFile(data / "held_out")
        # Shuffled, so that however few are reached, they are a fair sample of a sorted file.
        shuffled = np.random.default_rng(recipe.seed).permutation(self.audit.held_out_rows)
        self.places: list[int] = shuffled[:most_rows].tolist()
        # In the token file. A pair has two rows there, and a GRPO prompt has no loss.
        self._sides = sides = 0 if task.writes_answers else task.rows_per_example
        self.scored_rows = [place * sides + side for place in self.places for side in range(sides)]

    @cached_property
    def questions(self) -> list[HeldOutPrompt]:
        if not self.task.has_prompts:
            return []
        if self.task.writes_answers:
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
                    HeldOutPrompt(
                        position, example.row, messages, prompt, text_of(self.tokenizer, reply), len(reply)
                    )
                )
        return questions

    @cached_property
    def answer_limit(self) -> int:
        """In tokens: room for a wordier answer than the references, but not for one that never ends."""
        if self.task.writes_answers:
            return self.recipe.max_completion_length
        usual = np.quantile([question.reference_tokens for question in self.questions], 0.95)
        return min(2 * int(usual) + 32, self.audit.max_length)

    def _requests(self) -> list[HeldOutPrompt]:
        records = Records(self._data / "held_out" / "requests")
        requests = [Request.read(records, place) for place in self.places]
        return [
            HeldOutPrompt(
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
