"""Continuous batching: requests join and leave between steps, and a finished row's place is taken at once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from math import isnan
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, TuneloftError
from ..distributed import ranks
from .drawing import read_score
from .requests import MOST_TOP_LOGPROBS, GenerationRequest, TokenEvent, WrittenAnswer
from .rows import ActiveRow, Decoder

# For a model whose config names no limit.
LONGEST_CONTEXT = 2**17


def context_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or LONGEST_CONTEXT


def vocabulary_of(model: Any) -> int:
    return int(model.get_output_embeddings().weight.shape[0])


class BatchScheduler:
    """For one thread. It answers with the adapter as it was at the first step, or at `refresh`."""

    def __init__(
        self,
        model: Any,
        stop_ids: frozenset[int],
        decoder_for: Callable[[bool, bool], Decoder],
        most_rows: int,
        longest: int,
        longest_tuned: int,
    ) -> None:
        """`decoder_for` is told whether the rows are longer than `longest_tuned`, and have images."""
        self._model, self._stop_ids, self._decoder_for = model, stop_ids, decoder_for
        self._most_rows, self._longest, self._longest_tuned = most_rows, longest, longest_tuned
        self._vocabulary = vocabulary_of(model)
        self._adapters = {module for module in model.modules() if hasattr(module, "_disable_adapters")}
        # Rows that cannot share a pass take turns. By their decoder, and whether adapters are disabled.
        self._batches: dict[tuple[tuple[bool, bool], bool], _Batch] = {}
        self._rows: dict[GenerationRequest, tuple[ActiveRow, _Batch]] = {}
        self._arrived: dict[GenerationRequest, ActiveRow] = {}

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._arrived)

    def submit(self, request: GenerationRequest) -> None:
        self._refuse_if_wrong(request)
        self._arrived[request] = ActiveRow(
            request, self._stop_ids if request.stop_ids is None else request.stop_ids
        )

    def cancel(self, request: GenerationRequest) -> None:
        """It gets no more events. Harmless if it has ended."""
        self._arrived.pop(request, None)
        if request in self._rows:
            row, batch = self._rows.pop(request)
            batch.end(row)

    def step(self) -> list[TokenEvent]:
        """At most one event for each request. If it raises, every request is dropped."""
        events: list[TokenEvent] = []
        try:
            for request, row in self._arrived.items():
                batch = self._batch_for(request)
                batch.waiting.append(row)
                self._rows[request] = row, batch
            self._arrived = {}
            for (_, disabled), batch in self._batches.items():
                if batch.waiting or batch.held:
                    with self._adapters_disabled() if disabled else nullcontext():
                        events += batch.step()
        except BaseException:
            self.close()
            raise
        for event in events:
            if event.finish:
                del self._rows[event.request]
        return events

    def finish(self, requests: Sequence[GenerationRequest]) -> Iterator[list[TokenEvent]]:
        """Submits these, and gives each step's events until none is left."""
        for request in requests:
            self.submit(request)
        while self.busy:
            yield self.step()

    def answers(self, requests: Sequence[GenerationRequest]) -> list[WrittenAnswer]:
        found = {request: WrittenAnswer([], []) for request in requests}
        for events in self.finish(requests):
            for event in events:
                if event.token is not None:
                    found[event.request].ids.append(event.token)
                    found[event.request].sampled_logprobs.append(event.sampled_logprob)
        return list(found.values())

    def refresh(self) -> None:
        """For weights that training has changed in place."""
        for batch in self._batches.values():
            batch.decoder.refresh()

    def close(self) -> None:
        """Drops every request, and gives all memory back. It can be used again."""
        self._batches, self._rows, self._arrived = {}, {}, {}

    def _batch_for(self, request: GenerationRequest) -> "_Batch":
        kind = len(request.prompt) + request.max_tokens > self._longest_tuned, bool(request.images)

        def batch(disabled: bool) -> _Batch:
            if (kind, disabled) not in self._batches:
                with self._adapters_disabled() if disabled else nullcontext():
                    decoder = self._decoder_for(*kind)
                self._batches[kind, disabled] = _Batch(self._model, decoder, self._most_rows)
            return self._batches[kind, disabled]

        # Adapters on experts, and trained token rows, are on or off for a whole pass.
        return batch(not (request.adapter or self._adapters.issubset(batch(False).decoder.switched)))

    @contextmanager
    def _adapters_disabled(self) -> Iterator[None]:
        """PEFT's `disable_adapter` walks the model several times, which takes longer than a token."""
        enabled = [module for module in self._adapters if not module._disable_adapters]
        for module in enabled:
            vars(module)["_disable_adapters"] = True
        try:
            yield
        finally:
            for module in enabled:
                vars(module)["_disable_adapters"] = False

    def _refuse_if_wrong(self, request: GenerationRequest) -> None:
        prompt, sampling = request.prompt, request.sampling
        if request in self._rows or request in self._arrived:
            raise ValueError("this request is being answered already")
        if not len(prompt):
            raise InputError("The prompt is empty. Give the model some text to continue.")
        if not 0 <= request.max_tokens <= self._longest - len(prompt):
            raise InputError(
                f"A prompt of {len(prompt):,} tokens and an answer of {request.max_tokens:,} do not fit a "
                f"context of {self._longest:,}. Shorten one of them."
            )
        for token in (min(prompt), max(prompt), *sampling.logit_bias):
            if not 0 <= token < self._vocabulary:
                raise InputError(f"There is no token {token}. Use ids from 0 to {self._vocabulary - 1}.")
        if not 0 <= (request.top_logprobs or 0) <= MOST_TOP_LOGPROBS:
            raise InputError(f"Ask for the log-probabilities of 0 to {MOST_TOP_LOGPROBS} tokens.")
        if sampling.top_k < 0:
            raise InputError("top_k is negative. Use 0 for no limit.")


class _Pass:
    """One pass through the model, whose tokens may still be on their way from the GPU."""

    def __init__(self, rows: Sequence[ActiveRow], drawn: Tensor) -> None:
        self.rows, self._drawn, self._arrival = rows, drawn.to("cpu", non_blocking=True), None
        if drawn.is_cuda:
            self._arrival = torch.cuda.current_stream().record_event()
        for row in rows:
            row.launched += 1

    def wait(self) -> list[list[float]]:
        if self._arrival:
            self._arrival.synchronize()
        return self._drawn[: len(self.rows)].tolist()


class _Batch:
    """Rows that go through the model together.

    On a GPU each pass is launched before the last one's tokens are read, so the host's work takes none of
    the GPU's time. A row that has just stopped then has one token drawn in vain.
    """

    def __init__(self, model: Any, decoder: Decoder, most_rows: int) -> None:
        self._model, self.decoder, self._most_rows = model, decoder, most_rows
        self.waiting: deque[ActiveRow] = deque()
        # Rows whose prompts have been read, oldest first.
        self.held: list[ActiveRow] = []
        self._under_way: _Pass | None = None
        # Once the decoder has had no room, no row is admitted until one has ended.
        self._is_full = False

    def step(self) -> list[TokenEvent]:
        earlier, self._under_way = self._under_way, None
        if earlier is None or self._runs_ahead():
            self._under_way = self._launch(is_settled=earlier is None)
        if earlier is None and not self._runs_ahead():
            earlier, self._under_way = self._under_way, None
        if earlier is None:
            return []
        drawn = ranks.agreed(self._model, earlier.wait())
        return [self._event(row, one) for row, one in zip(earlier.rows, drawn, strict=True) if not row.ended]

    def end(self, row: ActiveRow) -> None:
        row.ended = True
        if row in self.held:
            self.held.remove(row)
            self.decoder.release(row)
            self._is_full = False
        else:
            self.waiting.remove(row)
        if not (self.held or self.waiting):
            self._under_way = None
            self.decoder.rest()

    def _runs_ahead(self) -> bool:
        return self.decoder.runs_ahead and not any(row.needs_history for row in self.held)

    def _launch(self, is_settled: bool) -> _Pass | None:
        """`is_settled` says that every token drawn so far is known here."""
        decoder = self.decoder
        rows = [row for row in self.held if row.launched < row.request.max_tokens][: self._most_rows]
        if self.waiting and (places := self._most_rows - len(rows)) and not self._is_full:
            count = decoder.admit(list(islice(self.waiting, self._most_rows)), places)
            if admitted := [self.waiting.popleft() for _ in range(count)]:
                self.held += admitted
                return _Pass(admitted, decoder.read(admitted))
            self._is_full = True
        while rows and not decoder.make_room(rows):
            if not is_settled:
                return None
            # The newest row gives way. It is read again later, with what it has written, and goes on.
            newest, self._is_full = self.held.pop(), True
            decoder.release(newest)
            self.waiting.appendleft(newest)
            rows = [row for row in rows if row is not newest]
        return _Pass(rows, decoder.advance(rows)) if rows else None

    def _event(self, row: ActiveRow, drawn: list[float]) -> TokenEvent:
        request = row.request
        event = TokenEvent(request, None, prompt_scores=row.prompt_scores)
        row.prompt_scores = None
        if request.max_tokens:
            if isnan(drawn[1]):
                raise TuneloftError(
                    "The model's logits are not finite numbers. If it ran in fp16, use bf16 or fp32."
                )
            event.token, event.sampled_logprob = int(drawn[0]), drawn[1]
            row.written.append(event.token)
            if request.top_logprobs is not None:
                event.score = read_score(drawn[2:], request.top_logprobs)
            if request.constraint is not None:
                request.constraint.consume_token(event.token)
        if event.token in row.stop_ids:
            event.finish = "stop"
        elif len(row.written) == request.max_tokens:
            event.finish = "length"
        if event.finish:
            self.end(row)
        return event
