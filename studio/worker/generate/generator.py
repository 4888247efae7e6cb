"""Writes answers to a batch of prompts. Everything that generates goes through `Generator.stream`.

transformers' `generate` would apply the publisher's sampling defaults, and Unsloth's version of it also
changes the model's mode and compiles.
"""

import traceback
from collections import abc
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ..distributed import ranks
from ..engine.check import check_decoding
from ..engine.interface import UnsuitableError
from ..model.precision import inference
from .graph_decoding import GraphDecoding


@dataclass(frozen=True)
class Sampling:
    """At temperature 0 the likeliest token is always taken."""

    temperature: float = 0.0
    top_p: float = 1.0
    # 0 for no limit.
    top_k: int = 0
    seed: int | None = None


GREEDY = Sampling()
# For each model that has been checked, whether tuned decoding suits it.
_SUITED: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class Decoding(Protocol):
    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor: ...

    def advance(self, tokens: Tensor, unfinished: Sequence[int]) -> Tensor: ...


class Constraint(Protocol):
    def restrict(self, logits: Tensor, places: Sequence[int]) -> Tensor:
        """With the tokens ruled out that cannot come next. There is a row for each of these prompts."""

    def accept(self, tokens: dict[int, int]) -> None: ...


def stop_ids_of(model: Any, trained: Collection[int]) -> frozenset[int]:
    """The base model ends its answers in its own way, which may not be the trained one."""
    own = getattr(model.generation_config, "eos_token_id", None)
    return frozenset([*trained, *(own if isinstance(own, list) else [] if own is None else [own])])


class Generator:
    def __init__(
        self, model: Any, dtype: torch.dtype, stop_ids: Collection[int], tell: Callable[[str], None] = print
    ) -> None:
        """`tell` hears why the slower way is taken, once for each model."""
        self._model, self._dtype, self._tell = model, dtype, tell
        self.stop_ids = frozenset(stop_ids)

    def write(self, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        with closing(self.stream(prompts, max_tokens, sampling)) as steps:
            for tokens in steps:
                for place, token in tokens.items():
                    answers[place].append(token)
        return answers

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        sampling: Sampling = GREEDY,
        constraint: Constraint | None = None,
    ) -> abc.Generator[dict[int, int], None, None]:
        """For each step, the new token of every unfinished prompt, by its place. Stop tokens are included.

        Gradients are off until the iterator ends or is closed.
        """
        # Its own source of chance, so that training's is left alone.
        chance = torch.Generator(self._model.device)
        chance.manual_seed(chance.seed() if sampling.seed is None else sampling.seed % 2**63)
        unfinished, tokens = list(range(len(prompts))), None
        with inference(self._model, self._dtype):
            decoding = self._decoding(max(map(len, prompts)) + max_tokens)
            for _ in range(max_tokens):
                logits = decoding.start(prompts) if tokens is None else decoding.advance(tokens, unfinished)
                logits = constraint.restrict(logits, unfinished) if constraint else logits
                chosen = ranks.agreed(self._model, _choose(logits.float(), sampling, chance).tolist())
                written = dict(zip(unfinished, chosen, strict=True))
                if constraint:
                    constraint.accept(written)
                yield written
                if not (unfinished := [place for place in unfinished if written[place] not in self.stop_ids]):
                    return
                tokens = torch.tensor([written[place] for place in unfinished], device=logits.device)

    def _decoding(self, longest: int) -> Decoding:
        model, dtype = self._model, self._dtype
        try:
            if model not in _SUITED:
                if ranks.is_sharded(model):
                    raise UnsuitableError("it needs the whole model on one GPU")
                check_decoding(model, dtype, lambda length: GraphDecoding(model, dtype, length))
                _SUITED[model] = True
            if _SUITED[model]:
                return GraphDecoding(model, dtype, longest)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A kernel that this card or this build lacks, for one.
            if not (expected := isinstance(error, UnsuitableError)):
                traceback.print_exc()
            reason = str(error) if expected else f"it failed to start ({type(error).__name__})"
            self._tell(f"Tuned decoding is not used: {reason}. Answers come from the slower forward pass.")
            _SUITED[model] = False
        return PlainDecoding(model)


class PlainDecoding:
    """The model's own forward pass and cache, for any architecture. Finished rows stay in the batch."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, None

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        rows = [torch.tensor(prompt, device=self._model.device) for prompt in prompts]
        present = [torch.ones_like(row) for row in rows]
        self._mask = pad_sequence(present, batch_first=True, padding_side="left")
        return self._forward(pad_sequence(rows, batch_first=True, padding_side="left"))

    def advance(self, tokens: Tensor, unfinished: Sequence[int]) -> Tensor:
        ids = tokens.new_zeros(len(self._mask), 1)
        ids[list(unfinished), 0] = tokens
        self._mask = torch.cat([self._mask, torch.ones_like(ids)], dim=1)
        return self._forward(ids)[list(unfinished)]

    def _forward(self, ids: Tensor) -> Tensor:
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        if (cache := output.past_key_values) is None:
            raise NotImplementedError("this model returns no cache of keys and values")
        self._cache = cache
        logits: Tensor = output.logits[:, -1]
        return logits


def _choose(logits: Any, sampling: Sampling, chance: torch.Generator) -> Tensor:
    # Dividing by less would overflow, and changes nothing.
    if sampling.temperature < 1e-4:
        return torch.argmax(logits, dim=-1)
    logits = logits / sampling.temperature
    no_history: Any = None
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(no_history, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(no_history, logits)
    return torch.multinomial(logits.softmax(-1), 1, generator=chance)[:, 0]
