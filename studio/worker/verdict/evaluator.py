"""Takes one model's measurements: each row's loss, and answers for as long as there is time."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from math import inf, isfinite
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from ...data.tokens.tokenizer import added_bos
from ...errors import TuneloftError
from ...planning.steps import split_padded
from ...protocol.specs import Progress
from ..distributed import ranks
from ..engine.interface import MemoryLimits, TokenRow, summed_losses
from ..engine.padded import PaddedEngine
from ..generate.generator import Generator, stop_ids_of
from ..generate.rollouts import text_of
from ..model.memory import retry_with_less
from .general_text import PASSAGES
from .held_out import HeldOut, HeldOutPrompt

# Most logits at a time when scoring; most rows, and tokens with padding, when answering.
GPU_LIMITS = 2**28, 128, 32_768
CPU_LIMITS = 2**25, 16, 8192
# The first batch may overrun the time that is allowed, up to this, so that a short run gets answers at all.
FIRST_BATCH_SECONDS = 120


class GeneratedAnswer(BaseModel):
    text: str
    stopped: bool
    # With the stop token, for rewards that read them.
    ids: list[int] = []


class ModelOutputs(BaseModel):
    # Mean loss of each of `HeldOut.scored_rows`, and of each general passage.
    losses: list[float]
    general_losses: list[float]
    # To the first of `HeldOut.questions`.
    replies: list[GeneratedAnswer] = []
    seconds: float
    # Older job folders have replies only to each conversation's last turn.
    every_turn: bool = False


def clock(model: Any) -> float:
    return ranks.agreed(model, time.monotonic())


class Evaluator:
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

    def score(self, who: str) -> ModelOutputs:
        began, held_out = clock(self._model), self._held_out
        stage = f"Verdict: measuring the {who} model's loss"
        return ModelOutputs(
            losses=self._losses(stage, held_out.scored_rows, held_out.tokens.lengths, held_out.tokens),
            general_losses=self._general_losses(f"{stage} on general text"),
            seconds=clock(self._model) - began,
        )

    def answer(self, who: str, into: ModelOutputs, count: int | None, seconds: float = inf) -> None:
        """Adds each batch as it is done, so that an interruption keeps the earlier ones."""
        questions, began = self._held_out.questions[:count], clock(self._model)
        into.every_turn = self._held_out.asks_every_turn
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
        self, questions: Sequence[HeldOutPrompt], limit: int, deadline: float, tick: Callable[[], None]
    ) -> list[GeneratedAnswer]:
        """To all of the questions, or to fewer if memory runs short."""

        def halve() -> bool:
            if (count := min(self._most_rows, len(questions))) > 1:
                self._most_rows = count // 2
            return count > 1

        return retry_with_less(
            lambda: self._generate(questions[: self._most_rows], limit, deadline, tick), halve
        )

    def _next_batch(self, questions: Sequence[HeldOutPrompt]) -> Sequence[HeldOutPrompt]:
        longest = 0
        for count, question in enumerate(islice(questions, self._most_rows)):
            longest = max(longest, len(question.prompt) + self._held_out.answer_limit)
            if count and (count + 1) * longest > self._most_tokens:
                return questions[:count]
        return questions[: self._most_rows]

    def _generate(
        self, questions: Sequence[HeldOutPrompt], limit: int, deadline: float, tick: Callable[[], None]
    ) -> list[GeneratedAnswer]:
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
            GeneratedAnswer(text=text_of(tokenizer, ids, stops), stopped=not stops.isdisjoint(ids), ids=ids)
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

        def score_the_rest() -> None:
            engine = PaddedEngine(self._model, self._dtype, MemoryLimits(self._scored_tokens, 0))
            left = [place for place in places if place not in losses]
            for group in split_padded([int(lengths[place]) for place in left], self._scored_tokens):
                self._progress(stage, len(losses), len(places))
                chosen = [TokenRow(*rows[left[index]]) for index in group]
                for index, row, loss in zip(group, chosen, summed_losses(engine, chosen), strict=True):
                    losses[left[index]] = loss / row.trained

        def halve() -> bool:
            self._scored_tokens //= 2
            return self._scored_tokens >= 32

        retry_with_less(score_the_rest, halve)
        if not all(map(isfinite, losses.values())):
            raise TuneloftError(
                "The model's loss is not a finite number. If it ran in fp16, use bf16 or fp32."
            )
        return [losses[place] for place in places]
