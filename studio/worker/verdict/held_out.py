"""The held-out rows of a prepared folder, as token rows to score and as questions to answer."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...data.audit.report import load_audit
from ...data.examples.mapper import Example
from ...data.examples.messages import is_answer
from ...data.records import Records
from ...data.tokens.chat_template import ChatTemplate
from ...data.tokens.encoders import ChatEncoder, Encoded, TokenSequence
from ...data.tokens.origins import Origins
from ...data.tokens.token_file import TokenFile
from ...grading.calls import calls_of, read_calls, tries_to_call
from ...grading.graders import GradedPrompt
from ...grading.json_values import read_json
from ...protocol.verdict import Call
from ...recipe import Recipe
from ...tasks import TASKS
from ..engine.interface import TokenRow
from ..generate.generator import text_of
from ..generate.rollouts import StoredPrompt
from ..vision.source import ImageSource, RowImage
from .for_graders import kept_columns

# Training rows that are searched for labels, and the most tokens that one has.
LABEL_ROWS, LABEL_TOKENS = 20_000, 40
# Of a plain text, the most that is given as a prompt, and that is expected after it.
PASSAGE_TOKENS = 128


@dataclass(frozen=True)
class HeldOutPrompt:
    """A conversation's last turn, or in data with tools any of the assistant's."""

    # Among `HeldOut.places`, and in the source file.
    position: int
    row: int
    messages: list[dict[str, Any]]
    prompt: list[int]
    reference: str
    reference_tokens: int
    # GRPO: what its rewards read.
    request: StoredPrompt | None = None
    # As in `AnsweredRow`.
    turn: int | None = None
    calls: list[Call] | None = None
    tools: list[Any] | None = None
    images: tuple[RowImage, ...] = ()


class HeldOut:
    def __init__(
        self,
        data: Path,
        tokenizer: Any,
        recipe: Recipe,
        most_rows: int | None = None,
        images: ImageSource | None = None,
    ) -> None:
        self._data, self.recipe, self._images = data, recipe, images
        self.columns = kept_columns(data)
        self.tokenizer, self.audit = tokenizer, load_audit(data)
        self.task = task = TASKS[self.audit.task]
        self.tokens = TokenFile(data / "held_out")
        # Shuffled, so that however few are reached, they are a fair sample of a sorted file.
        shuffled = np.random.default_rng(recipe.seed).permutation(self.audit.held_out_rows)
        self.places: list[int] = shuffled[:most_rows].tolist()
        # In the token file. A pair has two rows there, and a GRPO prompt has no loss.
        self._sides = sides = 0 if task.writes_answers else task.rows_per_example
        self.scored_rows = [place * sides + side for place in self.places for side in range(sides)]

    def token_row(self, place: int) -> TokenRow:
        return TokenRow.read(self.tokens, place, self._images)

    @cached_property
    def is_good(self) -> Any:
        """For each of `scored_rows`: false if it has a thumbs-down."""
        return Origins(self._data / "held_out").table["good"][self.scored_rows]

    @cached_property
    def questions(self) -> list[HeldOutPrompt]:
        if not self.task.has_prompts:
            return self._passages() if self.recipe.graders else []
        if self.task.writes_answers:
            return self._requests()
        recipe, audit = self.recipe, self.audit
        thinking = recipe.thinking if audit.thinking is None else audit.thinking
        template = ChatTemplate(self.tokenizer, thinking, recipe.special_tokens)
        # The token file's mask does not say where an answer starts if prompts are trained too.
        encoder = ChatEncoder(self.tokenizer, template, audit.max_length, everything=False)
        examples = self._examples()
        questions, has_tools = [], any(map(_has_tools, examples))
        for position, (example, encoded) in enumerate(zip(examples, encoder.encode(examples), strict=True)):
            assert isinstance(encoded, Encoded)
            # An answer with a thumbs-down is no reference.
            if not example.data.get("label", True):
                continue
            turns = list(self._turns(position, example, encoded.sequences[-1], has_tools))
            questions += [
                turn for turn in turns[0 if has_tools else -1 :] if len(turn.prompt) < audit.max_length
            ]
        return questions

    def _turns(
        self, position: int, example: Example, sequence: TokenSequence, has_tools: bool
    ) -> Iterator[HeldOutPrompt]:
        """Each stretch of trained tokens is one of the conversation's last answers."""
        messages, spans = (
            sequence.example["messages"],
            [run.span() for run in re.finditer(b"\1+", sequence.mask)],
        )
        places = [place for place, message in enumerate(messages) if place and is_answer(message)]
        for place, (start, end) in zip(places[-len(spans) :], spans, strict=True):
            reply = sequence.ids[start : end - 1]
            shown = [image for image in sequence.images if image.end <= start]
            yield HeldOutPrompt(
                position=position,
                row=example.row,
                messages=messages[:place],
                prompt=sequence.ids[:start],
                reference=text_of(self.tokenizer, reply),
                reference_tokens=len(reply),
                turn=sum(one["role"] == "assistant" for one in messages[: place + 1]) if has_tools else None,
                calls=calls_of(messages[place]) if has_tools else None,
                tools=example.data.get("tools"),
                images=self._images.of(shown) if self._images else (),
            )

    @property
    def asks_every_turn(self) -> bool:
        return any(question.turn for question in self.questions)

    def questions_in(self, rows: int | None) -> int | None:
        """How many questions it takes to answer that many rows."""
        if not rows or not self.asks_every_turn:
            return rows
        return sum(question.position < rows for question in self.questions)

    def for_grading(self) -> list[GradedPrompt]:
        return [
            GradedPrompt(
                *(one.row, one.messages, one.reference, one.turn, one.calls, one.tools),
                columns=one.request.columns if one.request else self.columns.get(one.row, {}),
            )
            for one in self.questions
        ]

    @cached_property
    def trained_answers(self) -> list[str]:
        """If they are short enough to be labels. The held-out rows alone may show too few of those."""
        if not self._sides or not self.questions or self._usual_tokens > LABEL_TOKENS:
            return []
        train, rows = TokenFile(self._data / "train"), self.audit.train_rows
        # Where prompts are trained too, only the prompt's last tokens show where the answer starts.
        opening = self.questions[0].prompt[-3:] if self.recipe.train_on == "everything" else []
        answers = []
        for place in np.unique(np.linspace(0, rows - 1, min(rows, LABEL_ROWS), dtype=int)):
            ids, mask = (part[-2 * LABEL_TOKENS :].tolist() for part in train[place * self._sides])
            ends = (
                n for n in range(len(ids) - 1, 0, -1) if not mask[n - 1] or ids[n - 3 : n] == opening != []
            )
            answers.append(text_of(self.tokenizer, ids[next(ends, 0) : -1]))
        return answers

    @cached_property
    def answer_limit(self) -> int:
        """In tokens: room for a wordier answer than the references, but not for one that never ends."""
        if self.task.writes_answers:
            return self.recipe.max_completion_length
        # JSON or a call that is cut off is wrong, so the longest of those must fit as well.
        whole = [
            question.reference_tokens + 32
            for question in self.questions
            if question.calls
            or tries_to_call(question.reference)
            or read_json(question.reference, fenced=True)
        ]
        return min(max([2 * self._usual_tokens + 32, *whole]), self.audit.max_length)

    @property
    def _usual_tokens(self) -> int:
        return int(np.quantile([question.reference_tokens for question in self.questions], 0.95))

    def _passages(self) -> list[HeldOutPrompt]:
        """For graders to have something to grade, the models continue each text from its middle."""
        questions = []
        for position, (place, example) in enumerate(zip(self.places, self._examples(), strict=True)):
            ids = self.tokens[place][0].tolist()
            middle = min(len(ids) // 2, PASSAGE_TOKENS)
            prompt, rest = ids[:middle], ids[middle : middle + PASSAGE_TOKENS]
            messages = [{"role": "user", "content": self.tokenizer.decode(prompt, skip_special_tokens=True)}]
            reference = text_of(self.tokenizer, rest, self.audit.stop_token_ids)
            questions.append(HeldOutPrompt(position, example.row, messages, prompt, reference, len(rest)))
        return questions

    def _requests(self) -> list[HeldOutPrompt]:
        records = Records(self._data / "held_out" / "requests")
        requests = [StoredPrompt.read(records, place) for place in self.places]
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


def _has_tools(example: Example) -> bool:
    answers = [turn for turn in example.data["messages"] if turn["role"] == "assistant"]
    return bool(example.data.get("tools")) or any(
        "tool_calls" in turn or (tries_to_call(turn["content"]) and read_calls(turn["content"]))
        for turn in answers
    )
