"""Writes answers to a batch of prompts. Everything that generates goes through `Generator.stream`.

It calls only the model's forward pass. `generate` would apply the publisher's sampling defaults, and
Unsloth's version of it also changes the model's mode and compiles.
"""

from collections import abc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import TopKLogitsWarper, TopPLogitsWarper

from .engine import autocast, uncompiled


@dataclass(frozen=True)
class Sampling:
    """At temperature 0 the likeliest token is always taken."""

    temperature: float = 0.0
    top_p: float = 1.0
    # 0 for no limit.
    top_k: int = 0
    seed: int | None = None


GREEDY = Sampling()


@contextmanager
def inference(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """For passes that leave a model in training as they found it."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), uncompiled(), autocast(model.device, dtype):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


class Generator:
    def __init__(self, model: Any, dtype: torch.dtype, stop_ids: Collection[int]) -> None:
        self._model, self._dtype = model, dtype
        self.stop_ids = frozenset(stop_ids)

    def stream(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling = GREEDY
    ) -> abc.Generator[dict[int, int], None, None]:
        """For each step, the new token of every unfinished prompt, by its place. Stop tokens are included.

        Gradients are off until the iterator ends or is closed.
        """
        device = self._model.device
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_side="left").to(device)
        present = [torch.ones_like(row) for row in rows]
        mask = pad_sequence(present, batch_first=True, padding_side="left").to(device)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        # Its own source of chance, so that training's is left alone.
        chance = torch.Generator(device)
        chance.manual_seed(chance.seed() if sampling.seed is None else sampling.seed % 2**63)
        unfinished, cache = list(range(len(prompts))), None

        with inference(self._model, self._dtype):
            for _ in range(max_tokens):
                output = self._model(
                    input_ids=ids,
                    attention_mask=mask,
                    position_ids=positions,
                    past_key_values=cache,
                    use_cache=True,
                    logits_to_keep=1,
                )
                if (cache := output.past_key_values) is None:
                    raise NotImplementedError("this model returns no cache of keys and values")
                ids = _choose(output.logits[:, -1].float(), sampling, chance)
                tokens = ids[:, 0].tolist()
                yield {place: tokens[place] for place in unfinished}
                if not (unfinished := [place for place in unfinished if tokens[place] not in self.stop_ids]):
                    return
                mask, positions = torch.cat([mask, torch.ones_like(ids)], dim=1), positions[:, -1:] + 1


def _choose(logits: Any, sampling: Sampling, chance: torch.Generator) -> Tensor:
    # Dividing by less would overflow, and changes nothing.
    if sampling.temperature < 1e-4:
        return torch.argmax(logits, dim=-1, keepdim=True)
    logits = logits / sampling.temperature
    no_history: Any = None
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(no_history, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(no_history, logits)
    return torch.multinomial(logits.softmax(-1), 1, generator=chance)
