"""Takes one model's measurements: each row's loss, and answers for as long as there is time."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from math import inf, isfinite
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from ...data.tokenizer import added_bos
from ...errors import TuneloftError
from ...job_folder import Progress
from ...planning.steps import split_padded
from .. import ranks
from ..engine import IGNORED, Row
from ..generation import Generator, inference, stop_ids_of
from ..rewarding import text_of
from .general_text import PASSAGES
from .held_out import HeldOut, Question

# Most logits at a time when scoring; most rows, and tokens with padding, when answering.
GPU_LIMITS = 2**28, 128, 32_768
CPU_LIMITS = 2**25, 16, 8192
# The first batch may overrun the time that is allowed, up to this, so that a short run gets answers at all.
FIRST_BATCH_SECONDS = 120


class Reply(BaseModel):
    text: str
    stopped: bool
    # With the stop token, for rewards that read them.
    ids: list[int] = []


class Measurements(BaseModel):
    # Mean loss of each of `HeldOut.scored_rows`, and of each general passage.
    losses: list[float]
    general_losses: list[float]
    # To the first of `HeldOut.questions`.
    replies: list[Reply] = []
    seconds: float


def clock(model: Any) -> float:
    return ranks.agreed(model, time.monotonic())


class Examiner:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        held_out: HeldOut,
        progress: Progress,
        tell: Callable[[str], None] = print,
    ) -> None:
        """`progress` is called after every pass through the model, and may raise to end the work."""
        self._model, self._dtype, self._held_out, self._progress = model, dtype, held_out, progress
        config = model.config.get_text_config()
        self._context: float = getattr(config, "max_position_embeddings", None) or inf
        logits, self._most_rows, self._most_tokens = CPU_LIMITS if model.device.type == "cpu" else GPU_LIMITS
        self._scored_tokens: int = max(256, logits // config.vocab_size)
        self._generator = Generator(model, dtype, stop_ids_of(model, held_out.audit.stop_token_ids), tell)

    def score(self, who: str) -> Measurements:
        began, held_out = clock(self._model), self._held_out
        stage = f"Verdict: measuring the {who} model's loss"
        return Measurements(
            losses=self._losses(stage, held_out.scored_rows, held_out.tokens.lengths, held_out.tokens),
            general_losses=self._general_losses(f"{stage} on general text"),
            seconds=clock(self._model) - began,
        )

    def answer(self, who: str, into: Measurements, count: int | None, seconds: float = inf) -> None:
        """Adds each batch as it is done, so that an interruption keeps the earlier ones."""
        questions, began = self._held_out.questions[:count], clock(self._model)
        stage, batches = f"Verdict: the {who} model is answering", 0
        try:
            while (done := len(into.replies)) < len(questions):
                spent = clock(self._model) - began
                if batches and spent + spent / batches > seconds:
                    return
                into.replies += self.replies(
                    self._next_batch(questions[done:]),
                    self._held_out.answer_limit,
                    began + max(1.5 * seconds, FIRST_BATCH_SECONDS),
                    lambda: self._progress(stage, len(into.replies), len(questions)),
                )
                batches += 1
        except TimeoutError:
            return
        finally:
            into.seconds += clock(self._model) - began

    def replies(
        self, questions: Sequence[Question], limit: int, deadline: float, tick: Callable[[], None]
    ) -> list[Reply]:
        """To all of the questions, or to fewer if memory runs short."""
        while True:
            try:
                return self._generate(questions, limit, deadline, tick)
            except torch.OutOfMemoryError:
                if len(questions) == 1:
                    raise
            self._most_rows = len(questions) // 2
            questions = questions[: self._most_rows]
            _free_memory(f"answering {self._most_rows} rows at a time")

    def _next_batch(self, questions: Sequence[Question]) -> Sequence[Question]:
        longest = 0
        for count, question in enumerate(islice(questions, self._most_rows)):
            longest = max(longest, len(question.prompt) + self._held_out.answer_limit)
            if count and (count + 1) * longest > self._most_tokens:
                return questions[:count]
        return questions[: self._most_rows]

    def _generate(
        self, questions: Sequence[Question], limit: int, deadline: float, tick: Callable[[], None]
    ) -> list[Reply]:
        prompts = [question.prompt for question in questions]
        room = int(min(limit, self._context - max(map(len, prompts))))
        written: list[list[int]] = [[] for _ in prompts]
        with closing(self._generator.stream(prompts, room)) as steps:
            for tokens in steps:
                for place, token in tokens.items():
                    written[place].append(token)
                tick()
                if clock(self._model) > deadline:
                    raise TimeoutError("answering took too long")
        tokenizer, stops = self._held_out.tokenizer, self._generator.stop_ids
        return [
            Reply(text=text_of(tokenizer, ids, stops), stopped=not stops.isdisjoint(ids), ids=ids)
            for ids in written
        ]

    def _general_losses(self, stage: str) -> list[float]:
        tokenizer = self._held_out.tokenizer
        encoded, bos = tokenizer(list(PASSAGES), add_special_tokens=False)["input_ids"], added_bos(tokenizer)
        texts = [np.array(bos + ids)[: int(min(self._context, 256))] for ids in encoded]
        rows = [(ids, np.arange(len(ids)) > 0) for ids in texts]
        return self._losses(stage, range(len(rows)), [len(ids) for ids in texts], rows)

    def _losses(self, stage: str, places: Sequence[int], lengths: Any, rows: Any) -> list[float]:
        losses: dict[int, float] = {}
        while left := [place for place in places if place not in losses]:
            try:
                for group in split_padded([int(lengths[place]) for place in left], self._scored_tokens):
                    self._progress(stage, len(losses), len(places))
                    chosen = [left[index] for index in group]
                    found = self._mean_losses([Row(*rows[place]) for place in chosen])
                    losses.update(zip(chosen, found, strict=True))
                continue
            except torch.OutOfMemoryError:
                if self._scored_tokens <= 64:
                    raise
            self._scored_tokens //= 2
            _free_memory(f"scoring {self._scored_tokens} tokens at a time")
        if not all(map(isfinite, losses.values())):
            raise TuneloftError(
                "The model's loss is not a finite number. If it ran in fp16, use bf16 or fp32."
            )
        return [losses[place] for place in places]

    def _mean_losses(self, rows: Sequence[Row]) -> list[float]:
        # Padding comes after each row's tokens, where they cannot see it, so there is no mask.
        ids = pad_sequence([torch.tensor(row.ids[:-1]) for row in rows], batch_first=True)
        labels = [torch.tensor(row.labels[1:]) for row in rows]
        targets = pad_sequence(labels, batch_first=True, padding_value=IGNORED).to(self._model.device)
        first = min(int(row.mask.argmax()) for row in rows) - 1
        totals = torch.zeros(len(rows), device=self._model.device)
        with inference(self._model, self._dtype):
            for end, logits in self._logits(ids.to(self._model.device), first):
                wanted = targets[:, end - logits.shape[1] : end]
                each = cross_entropy(logits.flatten(0, 1).float(), wanted.flatten(), reduction="none")
                totals += each.view_as(wanted).sum(1)
        return [total / row.trained for total, row in zip(totals.tolist(), rows, strict=True)]

    def _logits(self, ids: torch.Tensor, first: int) -> Iterator[tuple[int, torch.Tensor]]:
        """From position `first` on, and in pieces: a long row's logits would not fit at once."""
        width, size, cache = ids.shape[1], self._scored_tokens, None
        for start in range(0, width, size):
            end = min(width, start + size)
            kept = max(1, end - max(start, first))
            output = self._model(
                input_ids=ids[:, start:end],
                past_key_values=cache,
                use_cache=width > size,
                logits_to_keep=kept,
            )
            if width > size and (cache := output.past_key_values) is None:
                raise NotImplementedError("this model returns no cache of keys and values")
            yield end, output.logits[:, -kept:]


def _free_memory(change: str) -> None:
    print(f"Out of memory: {change}.", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
