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
from . import attention, kernels
from .decoder import Decoder, UnsuitableError
from .gradients import AdapterCopies
from .passes import capture_stream, warming_up

# Most prompt tokens in one pass, and how many positions the buffers grow by.
PROMPT_TOKENS = 8192
GROWTH = {"cuda": 256, "cpu": 32}
# By layer: keys and values, each [rows, heads, positions, width].
Cache = dict[int, tuple[Tensor, Tensor]]


class TunedDecoding:
    """For one batch of prompts, with the adapter as it is now. Gradients must be off."""

    def __init__(self, model: Any, dtype: torch.dtype, longest: int) -> None:
        config = model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        if rope.get("rope_type") in ("longrope", "dynamic") and longest > switch:
            raise UnsuitableError(f"this model encodes positions differently past {switch:,} tokens")
        self._device, self._dtype, self._longest = model.device, dtype, longest
        self._width = config.hidden_size
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._decoder = Decoder(model, dtype, AdapterCopies(dtype), kernels.Kernels(False), longest, 0, None)
        self._cache: Cache = {}
        # Positions that the buffers hold, and those that the longest row has filled.
        self._room = self._reach = 0
        # The prompt that each row of the buffers belongs to.
        self._seated: list[int] = []
        # The graph's inputs and its output.
        self._positions = self._embedded = self._hidden = torch.empty(0)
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
                cache_size=(len(distinct), self._reach),
            )
            ids = self._tensor(np.concatenate([distinct[row] for row in group]))
            hidden = self._decoder(self._embedding(ids).to(self._dtype), reading)
            last_states.update(zip(group, hidden[bounds[1:] - 1], strict=True))

        rows = [numbers[tuple(prompt)] for prompt in prompts]
        self._seated = list(range(len(prompts)))
        self._positions = self._tensor(lengths)
        self._reseat(rows)
        logits: Tensor = self._head(torch.stack([last_states[row] for row in rows]))
        return logits

    def advance(self, tokens: Tensor, unfinished: Sequence[int]) -> Tensor:
        """From a token for each unfinished prompt to the logits of its next."""
        on_gpu = self._device.type == "cuda"
        seats = {place: seat for seat, place in enumerate(self._seated)}
        live = [seats[place] for place in unfinished]
        # A GPU takes no longer for an empty seat, but a CPU does.
        if self._reach >= self._room or (not on_gpu and 4 * len(live) <= 3 * len(seats)):
            self._reseat(live)
            self._seated, live = list(unfinished), list(range(len(live)))
        chosen = slice(None) if len(live) == len(self._seated) else self._tensor(live)
        self._embedded[chosen] = self._embedding(tokens).to(self._dtype)

        if not on_gpu:
            self._step()
        else:
            self._graph = self._graph or self._capture()
            self._graph.replay()
        self._positions += 1
        self._reach += 1
        logits: Tensor = self._head(self._hidden[chosen])
        return logits

    def _reseat(self, seats: Sequence[int]) -> None:
        """Keep these rows of the buffers, in this order, with room to grow."""
        self._graph = None
        self._embedded = torch.zeros(len(seats), self._width, dtype=self._dtype, device=self._device)
        kept = self._tensor(seats)
        # The attention kernel wants rows of its mask aligned.
        self._room = 16 * ceil(min(self._longest, self._reach + GROWTH[self._device.type]) / 16)
        for layer, pair in self._cache.items():
            keys, values = (
                torch.nn.functional.pad(x[kept, :, : self._reach], (0, 0, 0, self._room - self._reach))
                for x in pair
            )
            self._cache[layer] = keys, values
        self._positions = self._positions[kept]

    def _step(self) -> None:
        self._hidden = self._decoder(self._embedded, _Writing(self._positions, self._cache, self._room))

    def _capture(self) -> torch.cuda.CUDAGraph:
        """A step only writes its own position, so the trial step that a capture needs does no harm."""
        with warming_up():
            self._step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=capture_stream(), capture_error_mode="thread_local"):
            self._step()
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
    cache_size: tuple[int, int]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if layer not in self.cache:
            shape = (self.cache_size[0], key.shape[1], self.cache_size[1], key.shape[2])
            self.cache[layer] = key.new_zeros(shape), key.new_zeros(shape)
        for kept, new in zip(self.cache[layer], (key, value), strict=True):
            kept[self.rows, :, self.positions] = new
        return attention.attend(query, key, value, self.bounds, self.longest, scale, window)


class _Writing:
    """One new token in each row, which sees what its row has kept."""

    def __init__(self, positions: Tensor, cache: Cache, room: int) -> None:
        self.positions, self._cache = positions, cache
        self._ages = (positions[:, None] - torch.arange(room, device=positions.device))[:, None, None]
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        places = self.positions[:, None, None, None].expand(-1, key.shape[1], 1, key.shape[2])
        keys, values = self._cache[layer]
        keys.scatter_(2, places, key[:, :, None])
        values.scatter_(2, places, value[:, :, None])
        if window not in self._masks:
            hidden = (self._ages < 0) | (self._ages >= (window or keys.shape[2]))
            self._masks[window] = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        # Heads that share a key stand in for several queries of one head, so no key is copied.
        grouped = query.unflatten(1, (key.shape[1], -1))
        attended = scaled_dot_product_attention(grouped, keys, values, self._masks[window], scale=scale)
        return attended.flatten(1, 2)
