"""What rows keep between tokens: keys and values in pages of one pool, and recurrent states by seat.

A row takes a page when it needs one, and rows with the same prompt share its full pages. Page 0 and seat 0
belong to nobody: the rows that pad a batch write there.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..engine.packed import attention, delta_rule
from ..engine.packed.kernels import Kernels

PAGE = 16
# By layer: keys and values, each [heads, pages x PAGE, width].
Cache = dict[int, tuple[Tensor, Tensor]]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagedCache:
    """Its tensors are made when each layer first needs them, and move whenever it grows."""

    def __init__(self, config: Any) -> None:
        self.layers: Cache = {}
        # By layer and kind: [seats, ...].
        self.states: dict[tuple[int, str], Tensor] = {}
        self.pages = self.seats = 1
        self.free_pages: list[int] = []
        self.free_seats: list[int] = []
        self._users: Counter[int] = Counter()
        kinds = getattr(config, "layer_types", None) or []
        self.is_recurrent = "linear_attention" in kinds
        # Gemma 4's last layers use the keys of the last earlier layer of their kind.
        own = len(kinds) - (getattr(config, "num_kv_shared_layers", 0) or 0)
        last = {kind: layer for layer, kind in enumerate(kinds[:own])}
        self.sources = {layer: last.get(kinds[layer], layer) for layer in range(own, len(kinds))}

    @property
    def page_bytes(self) -> int:
        return sum(x.nbytes for pair in self.layers.values() for x in pair) // self.pages

    @property
    def seat_bytes(self) -> int:
        return sum(state.nbytes for state in self.states.values()) // self.seats

    @property
    def bytes(self) -> int:
        return self.pages * self.page_bytes + self.seats * self.seat_bytes

    def grow(self, pages: int, seats: int) -> None:
        """By so many. A tensor at a time, so that little is held twice."""
        for layer in self.layers if pages else ():
            keys, values = (functional.pad(x, (0, 0, 0, pages * PAGE)) for x in self.layers[layer])
            self.layers[layer] = keys, values
        for name, state in self.states.items() if seats else ():
            self.states[name] = torch.cat([state, state.new_zeros(seats, *state.shape[1:])])
        self.free_pages += reversed(range(self.pages, self.pages + pages))
        self.free_seats += reversed(range(self.seats, self.seats + seats))
        self.pages, self.seats = self.pages + pages, self.seats + seats

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        pages = [*shared, *(self.free_pages.pop() for _ in range(count))]
        self._users.update(pages)
        return pages

    def give_back(self, pages: Sequence[int]) -> None:
        self._users.subtract(pages)
        self.free_pages += (page for page in pages if not self._users[page])

    def copy(self, pages: Tensor, seats: Tensor) -> None:
        """Each is [2, count]: where from, and where to."""
        for pair in self.layers.values():
            for x in pair:
                paged = x.unflatten(1, (-1, PAGE))
                paged.index_copy_(1, pages[1], paged.index_select(1, pages[0]))
        for state in self.states.values():
            state[seats[1]] = state[seats[0]]


@dataclass(frozen=True)
class PrefillContext:
    """The layers' context for prompts laid end to end."""

    cache: PagedCache
    positions: Tensor
    # Where each token's key goes, and each prompt's state.
    slots: Tensor
    seats: Tensor
    bounds: Tensor
    longest: int
    # [tokens, 1]: true for those that go without the adapter. None if none does.
    as_base: Tensor | None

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
        cache = self.cache
        if cache.sources.get(layer, layer) == layer:
            if layer not in cache.layers:
                keys, values = (x.new_zeros(x.shape[1], cache.pages * PAGE, x.shape[2]) for x in (key, value))
                cache.layers[layer] = keys, values
            for kept, new in zip(cache.layers[layer], (key, value), strict=True):
                kept.index_copy_(1, self.slots, new.transpose(0, 1))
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
        if name not in self.cache.states:
            self.cache.states[name] = values.new_zeros(self.cache.seats, *values.shape[1:])
        self.cache.states[name][self.seats] = values


@dataclass(frozen=True)
class DecodeContext:
    """The layers' context for one new token in each row, which sees what its row has kept."""

    cache: PagedCache
    positions: Tensor
    seats: Tensor
    # Each row's pages, in order.
    table: Tensor
    as_base: Tensor | None
    run: Kernels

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
        kept = self.cache.layers[self.cache.sources.get(layer, layer)]
        attended: Tensor = self.run(attend_to_pages, query, key, value, *kept, self, scale, window, sinks)
        return attended

    def earlier(self, layer: int, x: Tensor, count: int) -> Tensor:
        kept = self.cache.states[layer, "convolution"]
        before = kept[self.seats]
        kept[self.seats] = torch.cat([before[:, 1:], x[:, None]], dim=1)
        return before

    def recur(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        recalled: Tensor = self.run(
            recur_in_seats, self.seats, self.cache.states[layer, "recurrent"], *inputs
        )
        return recalled

    @cached_property
    def new_slots(self) -> Tensor:
        return self.table.gather(1, self.positions[:, None] // PAGE)[:, 0] * PAGE + self.positions % PAGE

    @cached_property
    def ages(self) -> Tensor:
        """Of each slot in a row's pages, as [rows, 1, 1, slots]."""
        places = torch.arange(self.table.shape[1] * PAGE, device=self.table.device)
        return (self.positions[:, None] - places)[:, None, None]


def attend_to_pages(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    context: DecodeContext,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """Stores the new key and value, and attends to a copy of each row's pages."""
    gathered = []
    for kept, new in (keys, key), (values, value):
        kept.index_copy_(1, context.new_slots, new.transpose(0, 1))
        pages = kept.view(len(kept), -1, PAGE * kept.shape[2]).index_select(1, context.table.flatten())
        gathered.append(pages.view(len(kept), len(query), -1, kept.shape[2]).transpose(0, 1))
    ages = context.ages
    hidden = (ages < 0) | (ages >= window) if window else ages < 0
    mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    # Heads that share a key stand in for several queries of one head.
    grouped = query.unflatten(1, (key.shape[1], -1))
    if sinks is not None:
        # A page of zeros, one of whose scores comes from the mask.
        gathered = [functional.pad(x, (0, 0, 0, PAGE)) for x in gathered]
        mask = functional.pad(mask, (0, PAGE), value=-torch.inf).repeat(1, *grouped.shape[1:3], 1)
        mask[..., -1] = sinks.view(grouped.shape[1:3])
    attended = functional.scaled_dot_product_attention(grouped, gathered[0], gathered[1], mask, scale=scale)
    return attended.flatten(1, 2)


def recur_in_seats(seats: Tensor, states: Tensor, *inputs: Tensor) -> Tensor:
    own = states[seats]
    recalled = delta_rule.step(inputs, own)
    states[seats] = own
    return recalled
