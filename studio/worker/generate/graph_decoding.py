"""Writes tokens one at a time through the tuned layers, replayed from a CUDA graph on a GPU.

A token is over a thousand small kernels. Keys and values live in buffers of a fixed size, so that one graph
serves every position; it is captured again when they have to grow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...planning.steps import split_packed
from ..engine.interface import UnsuitableError
from ..engine.packed import attention, delta_rule, kernels
from ..engine.packed.decoder import decoder_for
from ..engine.packed.gradients import AdapterCopies
from ..engine.packed.head import Head
from ..engine.packed.passes import capture_stream, warming_up

# Most prompt tokens in one pass, and how many positions the buffers grow by.
PROMPT_TOKENS = 8192
GROWTH = {"cuda": 256, "cpu": 32}
# By layer: keys and values, each [rows, heads, positions, width].
Cache = dict[int, tuple[Tensor, Tensor]]
# By layer and kind: what a recurrent layer keeps for each row, which does not grow.
States = dict[tuple[int, str], Tensor]


class GraphDecoding:
    """For one batch of prompts, with the adapter as it is now. Gradients must be off."""

    def __init__(self, model: Any, dtype: torch.dtype, longest: int) -> None:
        config = model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
        if rope.get("rope_type") in ("longrope", "dynamic") and longest > switch:
            raise UnsuitableError(f"this model encodes positions differently past {switch:,} tokens")
        self._device, self._dtype, self._longest = model.device, dtype, longest
        self._width = config.hidden_size
        run = kernels.Kernels(False)
        self._embedding, self._head = model.get_input_embeddings(), Head(model, dtype, run)
        self._decoder = decoder_for(model, dtype, AdapterCopies(dtype), run, longest)
        self._cache: Cache = {}
        self._states: States = {}
        # Positions that the buffers hold, and those that the longest row has filled.
        self._room = self._reach = 0
        # The prompt that each row of the buffers belongs to.
        self._seated: list[int] = []
        # The graph's inputs and its output.
        self._positions = self._ids = self._embedded = self._hidden = torch.empty(0)
        self._graph: torch.cuda.CUDAGraph | None = None

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """The logits of each prompt's next token. A prompt that is given several times is read once."""
        numbers = {prompt: n for n, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        distinct, lengths = list(numbers), [len(prompt) for prompt in numbers]
        self._reach = max(lengths)
        last_states: dict[int, Tensor] = {}
        for group in split_packed(lengths, PROMPT_TOKENS):
            sizes = [lengths[row] for row in group]
            bounds = self._tensor(np.cumsum([0, *sizes]))
            reading = _Reading(
                positions=self._tensor(np.concatenate([np.arange(size) for size in sizes])),
                rows=self._tensor(np.repeat(group, sizes)),
                bounds=bounds.int(),
                longest=max(sizes),
                cache=self._cache,
                states=self._states,
                cache_size=(len(distinct), self._reach),
            )
            ids = self._tensor(np.concatenate([distinct[row] for row in group]))
            hidden = self._decoder(self._embedding(ids).to(self._dtype), reading, ids)
            last_states.update(zip(group, hidden[bounds[1:] - 1], strict=True))

        rows = [numbers[tuple(prompt)] for prompt in prompts]
        self._seated = list(range(len(prompts)))
        self._positions = self._tensor(lengths)
        self._reseat(rows)
        return self._head.logits(torch.stack([last_states[row] for row in rows]))

    def advance(self, tokens: Tensor, unfinished: Sequence[int]) -> Tensor:
        """From a token for each unfinished prompt to the logits of its next."""
        on_gpu = self._device.type == "cuda"
        seats = {place: seat for seat, place in enumerate(self._seated)}
        live = [seats[place] for place in unfinished]
        # A GPU takes no longer for an empty seat, but a CPU does.
        if self._reach + 1 >= self._room or (not on_gpu and 4 * len(live) <= 3 * len(seats)):
            self._reseat(live)
            self._seated, live = list(unfinished), list(range(len(live)))
        chosen = slice(None) if len(live) == len(self._seated) else self._tensor(live)
        self._ids[chosen] = tokens
        self._embedded[chosen] = self._embedding(tokens).to(self._dtype)

        if not on_gpu:
            self._step()
        elif self._graph:
            self._graph.replay()
        else:
            self._graph = self._step_and_capture()
        self._positions += 1
        self._reach += 1
        return self._head.logits(self._hidden[chosen])

    def _reseat(self, seats: Sequence[int]) -> None:
        """Keep these rows of the buffers, in this order, with room to grow."""
        self._graph = None
        self._embedded = torch.zeros(len(seats), self._width, dtype=self._dtype, device=self._device)
        kept = self._tensor(seats)
        self._ids = torch.zeros_like(kept)
        # The attention kernel wants rows of its mask aligned. The last position stays empty, for sinks.
        self._room = 16 * ceil((min(self._longest, self._reach + GROWTH[self._device.type]) + 1) / 16)
        for name, state in self._states.items():
            self._states[name] = state[kept]
        for layer, pair in self._cache.items():
            keys, values = (
                torch.nn.functional.pad(x[kept, :, : self._reach], (0, 0, 0, self._room - self._reach))
                for x in pair
            )
            self._cache[layer] = keys, values
        self._positions = self._positions[kept]

    def _step(self) -> None:
        writing = _Writing(self._positions, self._cache, self._states, self._room)
        self._hidden = self._decoder(self._embedded, writing, self._ids)

    def _step_and_capture(self) -> torch.cuda.CUDAGraph:
        """The trial that a capture needs is the step itself: a recurrent state must move on only once."""
        with warming_up():
            self._step()
        hidden, graph = self._hidden, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=capture_stream(), capture_error_mode="thread_local"):
            self._step()
        self._hidden.copy_(hidden)
        return graph

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)


@dataclass(frozen=True)
class _Reading:
    """Prompts laid end to end, whose keys and values are kept."""

    positions: Tensor
    rows: Tensor
    bounds: Tensor
    longest: int
    cache: Cache
    states: States
    cache_size: tuple[int, int]

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if layer not in self.cache:
            shape = (self.cache_size[0], key.shape[1], self.cache_size[1])
            self.cache[layer] = key.new_zeros(*shape, key.shape[2]), key.new_zeros(*shape, value.shape[2])
        for kept, new in zip(self.cache[layer], (key, value), strict=True):
            kept[self.rows, :, self.positions] = new
        return attention.attend(query, key, value, self.bounds, self.longest, scale, window, sinks)

    def earlier(self, layer: int, x: Tensor, count: int) -> None:
        # Places before a row's start hold another row's values, which the convolution leaves out.
        last = (self.bounds[1:, None] + torch.arange(-count, 0, device=x.device)).clamp(min=0)
        self._keep((layer, "convolution"), x[last])

    def recur(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        recalled, states = delta_rule.over_prompts(inputs, self.bounds)
        self._keep((layer, "recurrent"), states)
        return recalled

    def _keep(self, name: tuple[int, str], values: Tensor) -> None:
        if name not in self.states:
            self.states[name] = values.new_zeros(self.cache_size[0], *values.shape[1:])
        self.states[name][self.rows[self.bounds[:-1]]] = values


class _Writing:
    """One new token in each row, which sees what its row has kept."""

    def __init__(self, positions: Tensor, cache: Cache, states: States, room: int) -> None:
        self.positions, self._cache, self._states = positions, cache, states
        self._ages = (positions[:, None] - torch.arange(room, device=positions.device))[:, None, None]
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        keys, values = self._cache[layer]
        for kept, new in (keys, key[:, :, None]), (values, value[:, :, None]):
            kept.scatter_(2, self.positions[:, None, None, None].expand_as(new), new)
        if window not in self._masks:
            hidden = (self._ages < 0) | (self._ages >= (window or keys.shape[2]))
            self._masks[window] = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        # Heads that share a key stand in for several queries of one head, so no key is copied.
        grouped = query.unflatten(1, (key.shape[1], -1))
        mask = self._masks[window]
        if sinks is not None:
            mask = mask.repeat(1, *grouped.shape[1:3], 1)
            mask[..., -1] = sinks.view(grouped.shape[1:3])
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)

    def earlier(self, layer: int, x: Tensor, count: int) -> Tensor:
        kept = self._states[layer, "convolution"]
        with_this = torch.cat([kept, x[:, None]], dim=1)
        kept.copy_(with_this[:, 1:])
        return with_this[:, :-1]

    def recur(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        return delta_rule.step(inputs, self._states[layer, "recurrent"])
