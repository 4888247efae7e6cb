"""Takes one model's measurements: each row's loss, and answers for as long as there is time."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from math import ceil, inf, isfinite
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
from ..generate.generator import Generator, stop_ids_of, text_of
from ..generate.requests import GenerationRequest
from ..generate.scheduler import context_of
from ..model.memory import retry_with_less
from .general_text import PASSAGES
from .held_out import HeldOut, HeldOutPrompt

# Most logits at a time when scoring, and most questions at a time when answering.
GPU_LIMITS = 2**28, 128
CPU_LIMITS = 2**25, 16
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
        self._context = context_of(model)
        logits, self._most_rows = CPU_LIMITS if model.device.type == "cpu" else GPU_LIMITS
        self._scored_tokens: int = max(256, logits // config.vocab_size)
        self._generator = Generator(model, dtype, stop_ids_of(model, held_out.audit.stop_token_ids), tell)

    def score(self, who: str) -> ModelOutputs:
        began, held_out = clock(self._model), self._held_out
        stage = f"Verdict: measuring the {who} model's loss"
        return ModelOutputs(
            losses=self._losses(stage, held_out.scored_rows, held_out.tokens.lengths, held_out.token_row),
            general_losses=self._general_losses(f"{stage} on general text"),
            seconds=clock(self._model) - began,
        )

    def answer(self, who: str, into: ModelOutputs, count: int | None, seconds: float = inf) -> None:
        """Adds replies in order as they are done, so that an interruption keeps the earlier ones."""
        self._answer(f"Verdict: the {who} model is answering", {True: into}, count, seconds)

    def answer_both(self, base: ModelOutputs, tuned: ModelOutputs, count: int | None, seconds: float) -> None:
        """Without the adapter and with it, in the same passes, which read the base's weights only once."""
        self._answer("Verdict: both models are answering", {False: base, True: tuned}, count, seconds)

    def replies(
        self, questions: Sequence[HeldOutPrompt], limit: int, deadline: float, tick: Callable[[], None]
    ) -> list[GeneratedAnswer]:
        found: list[GeneratedAnswer] = []
        self._write(questions, {True: found}, limit, inf, deadline, tick)
        return found

    def _answer(self, stage: str, sides: dict[bool, ModelOutputs], count: int | None, seconds: float) -> None:
        if count == 0 or not (questions := self._held_out.questions[:count]):
            return
        began = clock(self._model)
        try:
            self._write(
                questions,
                {adapter: side.replies for adapter, side in sides.items()},
                self._held_out.answer_limit,
                began + seconds,
                began + max(1.5 * seconds, FIRST_BATCH_SECONDS * len(sides)),
                lambda: self._progress(stage, len(sides[True].replies), len(questions)),
            )
        except TimeoutError:
            return
        finally:
            for side in sides.values():
                side.every_turn = self._held_out.asks_every_turn
                side.seconds += (clock(self._model) - began) / len(sides)

    def _write(
        self,
        questions: Sequence[HeldOutPrompt],
        into: dict[bool, list[GeneratedAnswer]],
        limit: int,
        aim: float,
        deadline: float,
        tick: Callable[[], None],
    ) -> None:
        """`into` is by whether the adapter is on. Past the first batch, no question is begun that would end
        after `aim`. Those that are begun are finished, or short answers would count for more than long ones.
        """
        done, longest = into[True], max((len(question.prompt) for question in questions), default=0) + limit

        def write_the_rest() -> None:
            begun: deque[tuple[float, list[GenerationRequest]]] = deque()
            written: dict[GenerationRequest, list[int]] = {}
            ended: set[GenerationRequest] = set()
            # Prompts are read in groups, which is quicker than one at a time.
            count, slowest = self._most_rows, 0.0
            with closing(self._generator.scheduler(count * len(into), longest)) as scheduler:
                while count or scheduler.busy:
                    now = clock(self._model)
                    for question in questions[len(done) + len(begun) :][:count]:
                        room = min(limit, self._context - len(question.prompt))
                        requests = [
                            GenerationRequest(question.prompt, room, adapter=one, images=question.images)
                            for one in into
                        ]
                        begun.append((now, requests))
                        for request in requests:
                            scheduler.submit(request)
                            written[request] = []
                    for event in scheduler.step():
                        written[event.request] += [] if event.token is None else [event.token]
                        if event.finish:
                            ended.add(event.request)
                    slowest = max(slowest, now - begun[0][0]) if begun else slowest
                    while begun and ended.issuperset(begun[0][1]):
                        _, requests = begun.popleft()
                        ended.difference_update(requests)
                        for request in requests:
                            into[request.adapter].append(self._reply(written.pop(request)))
                    tick()
                    if now > deadline:
                        raise TimeoutError("answering took too long")
                    has_place = len(written) - len(ended) < self._most_rows * len(into)
                    has_more = len(done) + len(begun) < len(questions) and now + slowest < aim
                    count = ceil(self._most_rows / 4) if has_place and has_more else 0

        def halve() -> bool:
            if (count := min(self._most_rows, len(questions) - len(done))) > 1:
                self._most_rows = count // 2
            return count > 1

        retry_with_less(write_the_rest, halve)

    def _reply(self, ids: list[int]) -> GeneratedAnswer:
        stops = self._generator.stop_ids
        text = text_of(self._held_out.tokenizer, ids, stops)
        return GeneratedAnswer(text=text, stopped=not stops.isdisjoint(ids), ids=ids)

    def _general_losses(self, stage: str) -> list[float]:
        tokenizer = self._held_out.tokenizer
        encoded, bos = tokenizer(list(PASSAGES), add_special_tokens=False)["input_ids"], added_bos(tokenizer)
        texts = [np.array(bos + ids)[: min(self._context, 256)] for ids in encoded]
        rows = [TokenRow(ids, np.arange(len(ids)) > 0) for ids in texts]
        return self._losses(stage, range(len(rows)), [len(ids) for ids in texts], rows.__getitem__)

    def _losses(
        self, stage: str, places: Sequence[int], lengths: Any, row_at: Callable[[int], TokenRow]
    ) -> list[float]:
        losses: dict[int, float] = {}

        def score_the_rest() -> None:
            engine = PaddedEngine(self._model, self._dtype, MemoryLimits(self._scored_tokens, 0))
            left = [place for place in places if place not in losses]
            for group in split_padded([int(lengths[place]) for place in left], self._scored_tokens):
                self._progress(stage, len(losses), len(places))
                chosen = [row_at(left[index]) for index in group]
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
