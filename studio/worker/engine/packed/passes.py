"""The decoder's forward and backward passes between fixed buffers, replayed from CUDA graphs on a GPU.

A step is thousands of small kernels, and Python cannot launch them as fast as a GPU runs them.
The embedding and the head stay outside the graphs: the head sees only trained tokens, whose number varies.
"""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cache
from math import ceil

import torch
from torch import Tensor

from .decoder import PackedDecoder
from .gradients import Gradients
from .images import PackedImages
from .packing import Packed, PackedContext
from .shared_keys import SharedKeys
from .transfers import load_bounds, to_device


@cache
def capture_stream() -> torch.cuda.Stream:
    """One for all graphs: cuBLAS keeps a workspace for each stream that it meets, and never frees it."""
    return torch.cuda.Stream()


def warming_up() -> AbstractContextManager[object]:
    """For a trial before a capture, during which compiling and first-use set-up cannot happen."""
    capture_stream().wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(capture_stream())


class Passes:
    """Runs the decoder as it comes, for any number of tokens."""

    def __init__(
        self,
        decoder: PackedDecoder,
        gradients: Gradients,
        blank: Tensor,
        most_rows: int,
        longest: int,
        most_repeated: int = 0,
        images: PackedImages | None = None,
    ) -> None:
        """`blank` is zeros of [most tokens, hidden width], on the device and in the working precision.

        With `most_repeated`, every batch is packed with room for that many tokens of shared prefixes.
        """
        self._decoder, self._gradients, self.longest = decoder, gradients, longest
        self._embedded, self._hidden, self._gradient = blank, blank.clone(), blank.clone()
        self._positions = blank.new_zeros(len(blank), dtype=torch.int64)
        self._ids = torch.zeros_like(self._positions)
        self._keys = blank.new_zeros(len(blank), 1, dtype=torch.int32)
        rows = most_rows + ceil(len(blank) / longest) + ceil(most_repeated / longest)
        self._bounds = blank.new_zeros(rows + 1, dtype=torch.int32)
        self._most_repeated, self._whole_bounds = most_repeated, torch.zeros_like(self._bounds)
        self._whole_places = blank.new_zeros(len(blank) + most_repeated, dtype=torch.int64)
        self._dropout_rate = blank.new_zeros((), dtype=torch.float32)
        self._size, self._images = 0, images
        self._pending: tuple[Tensor, Tensor] | None = None

    def size_for(self, tokens: int) -> int:
        return tokens

    def forward(self, batch: Packed, embedded: Tensor, dropout_rate: float) -> Tensor:
        """The final hidden states, which hold until the next call."""
        self._load(batch, dropout_rate)
        self._embedded[: self._size].copy_(embedded.detach())
        self._forward()
        return self._hidden[: self._size]

    def backward(self, positions: Tensor, gradient: Tensor) -> Tensor:
        """From the gradient of the hidden states at some positions, to that of trained embeddings."""
        buffer = self._gradient[: self._size]
        if self._most_repeated:
            # Several rows predict from one position.
            buffer.copy_(
                torch.zeros_like(buffer, dtype=torch.float32).index_add_(0, positions, gradient.float())
            )
        else:
            buffer.zero_().index_copy_(0, positions, gradient)
        self._backward()
        return self._gradient[: self._size]

    def _load(self, batch: Packed, dropout_rate: float) -> None:
        self._size, device = len(batch.ids), self._embedded.device
        load_bounds(self._bounds, batch.bounds)
        if batch.whole_places is not None:
            load_bounds(self._whole_bounds, batch.whole_bounds)
            self._whole_places[: len(batch.whole_places)].copy_(to_device(batch.whole_places, device))
        self._positions[: self._size].copy_(to_device(batch.positions, device))
        self._ids[: self._size].copy_(to_device(batch.ids, device))
        self._keys[: self._size, 0].copy_(to_device(batch.keys, device))
        self._dropout_rate.fill_(dropout_rate)

    def _forward(self) -> None:
        size, self._pending = self._size, None
        longest, shared = min(self.longest, size), None
        if self._most_repeated:
            places = self._whole_places[: size + self._most_repeated]
            longest, shared = self.longest, SharedKeys(places, self._whole_bounds)
        images = self._images.context(size) if self._images else None
        layout = PackedContext(
            self._positions[:size],
            self._keys[:size],
            self._bounds,
            longest,
            self._dropout_rate,
            shared,
            images,
        )
        embedded = self._embedded[:size].detach().requires_grad_()
        hidden = self._decoder(embedded, layout, self._ids[:size])
        self._hidden[:size].copy_(hidden.detach())
        self._pending = embedded, hidden

    def _backward(self) -> None:
        assert self._pending is not None
        (embedded, hidden), self._pending = self._pending, None
        # A copy, because compiled kernels may reuse an incoming gradient's memory.
        hidden.backward(self._gradient[: self._size].clone())
        if embedded.grad is not None:
            self._gradient[: self._size].copy_(embedded.grad)
        self._gradients.add_batch()


class ReplayedPasses(Passes):
    """Has a pair of graphs for each of a few sizes, and pads a batch to the next."""

    def capture(self, batches: Iterable[Packed]) -> None:
        """One batch of each size, largest first, so that the others fit in the memory it leaves."""
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.cuda.CUDAGraph]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), capture_stream()
        for batch in batches:
            self._load(batch, 0.0)
            if not self._graphs:
                with warming_up():
                    super()._forward()
                    super()._backward()
            forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
            with torch.compiler.set_stance("eager_on_recompile"):
                with torch.cuda.graph(forward, pool=pool, stream=stream):
                    super()._forward()
                with torch.cuda.graph(backward, pool=pool, stream=stream):
                    super()._backward()
            self._graphs[self._size] = forward, backward
        self._sizes = sorted(self._graphs)

    def size_for(self, tokens: int) -> int:
        return self._sizes[bisect_left(self._sizes, tokens)]

    def _forward(self) -> None:
        self._graphs[self._size][0].replay()

    def _backward(self) -> None:
        self._graphs[self._size][1].replay()
