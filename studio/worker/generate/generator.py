"""Writes answers. Everything that generates does so through a `BatchScheduler` that a `Generator` has made.

transformers' `generate` would apply the publisher's sampling defaults, and Unsloth's version of it also
changes the model's mode and compiles.
"""

from collections import abc, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from ..distributed import ranks
from ..engine.check import check_decoding
from ..engine.interface import UnsuitableError, why_unsuitable
from ..engine.packed.kernels import Kernels
from ..model.precision import inference
from .drawing import check_sums
from .graph_decoding import GraphDecoder, GraphDecoding, longest_tuned
from .plain_decoding import PlainDecoder
from .requests import GREEDY, GenerationRequest, Sampling
from .rows import Decoder
from .scheduler import BatchScheduler, context_of, vocabulary_of

MOST_ROWS = {"cuda": 32, "cpu": 16}
# For each model that has been checked, the kernels with which tuned decoding is right, if any.
_SUITED: WeakKeyDictionary[Any, Kernels | None] = WeakKeyDictionary()
_HAS_SEEN: WeakSet[Any] = WeakSet()


def stop_ids_of(model: Any, trained: Collection[int]) -> frozenset[int]:
    """The base model ends its answers in its own way, which may not be the trained one."""
    own = getattr(model.generation_config, "eos_token_id", None)
    return frozenset([*trained, *(own if isinstance(own, list) else [] if own is None else [own])])


def text_of(tokenizer: Any, ids: Sequence[int], stop_ids: Collection[int] = ()) -> str:
    """Special tokens stay, but for the one that ends it: they may be what the run teaches."""
    written = ids[:-1] if ids and ids[-1] in stop_ids else ids
    return str(tokenizer.backend_tokenizer.decode(written, skip_special_tokens=False)).strip()


def requests_for(
    prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling
) -> list[GenerationRequest]:
    """Each has a seed of its own, so that equal prompts get different answers."""
    seeds = (None if sampling.seed is None else hash((sampling.seed, n)) for n in range(len(prompts)))
    return [
        GenerationRequest(prompt, max_tokens, replace(sampling, seed=seed))
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]


class Generator:
    def __init__(
        self, model: Any, dtype: torch.dtype, stop_ids: Collection[int], tell: Callable[[str], None] = print
    ) -> None:
        """`tell` hears why a slower way is taken, once for each model."""
        self._model, self._dtype, self._tell = model, dtype, tell
        self.stop_ids = frozenset(stop_ids)

    def scheduler(
        self, most_rows: int | None = None, longest: int | None = None, keeps_cache: bool = False
    ) -> BatchScheduler:
        """It writes `most_rows` answers at a time. `longest` counts a prompt with its answer.

        Unless it `keeps_cache`, a large cache is given back whenever no request is left.
        """
        model, dtype = self._model, self._dtype
        most_rows, longest = most_rows or MOST_ROWS[model.device.type], longest or context_of(model)
        switch = longest_tuned(model)

        def decoder_for(too_long: bool, has_images: bool) -> Decoder:
            if has_images:
                if model not in _HAS_SEEN:
                    self._tell_why_plain("the prompt has an image")
                _HAS_SEEN.add(model)
            elif too_long:
                self._tell_why_plain(f"this model encodes positions differently past {switch:,} tokens")
            elif run := self._kernels():
                return GraphDecoder(model, dtype, run, min(longest, switch), most_rows, keeps_cache)
            return PlainDecoder(model, dtype)

        return BatchScheduler(model, self.stop_ids, decoder_for, most_rows, longest, switch)

    def write(self, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        with closing(self.stream(prompts, max_tokens, sampling)) as steps:
            for tokens in steps:
                for place, token in tokens.items():
                    answers[place].append(token)
        return answers

    def stream(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling = GREEDY
    ) -> abc.Generator[dict[int, int], None, None]:
        """For each step, the new token of every unfinished prompt, by its place. Stop tokens are included."""
        if not prompts or max_tokens < 1:
            return
        places = {request: n for n, request in enumerate(requests_for(prompts, max_tokens, sampling))}
        # Some prompts are read before others, and their tokens wait here.
        ahead: dict[int, deque[tuple[int, bool]]] = {place: deque() for place in places.values()}
        with closing(self.scheduler(len(prompts), max(map(len, prompts)) + max_tokens)) as scheduler:
            for events in scheduler.finish(list(places)):
                for event in events:
                    assert event.token is not None
                    ahead[places[event.request]].append((event.token, event.finish is not None))
                while ahead and all(ahead.values()):
                    step = {place: tokens.popleft() for place, tokens in ahead.items()}
                    ahead = {place: tokens for place, tokens in ahead.items() if not step[place][1]}
                    yield {place: token for place, (token, _) in step.items()}

    def _kernels(self) -> Kernels | None:
        if self._model not in _SUITED:
            _SUITED[self._model] = self._first_that_is_right()
        return _SUITED[self._model]

    def _first_that_is_right(self) -> Kernels | None:
        on_gpu = self._model.device.type == "cuda"
        against_triton = on_gpu and self._obstacle(_triton_kernels)
        if on_gpu and not against_triton:
            return _triton_kernels()
        if reason := self._obstacle(partial(Kernels, False)):
            self._tell_why_plain(reason)
            return None
        if against_triton:
            self._tell(f"Decoding in Triton is not used: {against_triton}. torch's kernels are slower.")
        return Kernels(False)

    def _obstacle(self, kernels: Callable[[], Kernels]) -> str | None:
        model, dtype = self._model, self._dtype
        if ranks.is_sharded(model):
            return "it needs the whole model on one GPU"
        try:
            with inference(model, dtype):
                run = kernels()
                check_decoding(model, dtype, partial(GraphDecoding, model, dtype, run=run))
                check_sums(vocabulary_of(model), model.device, run)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return why_unsuitable(error)
        return None

    def _tell_why_plain(self, reason: str) -> None:
        self._tell(f"Tuned decoding is not used: {reason}. Answers come from the slower forward pass.")


def _triton_kernels() -> Kernels:
    # On older cards, Triton's attention gets no tensor cores and spills its registers.
    if torch.cuda.get_device_capability() < (8, 0):
        raise UnsuitableError("it needs an Ampere GPU or a newer one")
    # Triton is not installed everywhere that a CPU trains.
    from .triton_kernels import TritonKernels

    return TritonKernels()
