"""The fused layers in the least memory, for very long rows.

A layer keeps only its input, perhaps in RAM, and is computed again in the backward pass. Its MLP, whose
activations are the widest, takes a tile of tokens at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from typing import Any

import torch
from torch import Tensor

from ....planning.costs import TILE_TOKENS
from .fused import FusedDecoder, FusedLayer, Rotation
from .packing import Context, PackedContext

# Pinned memory comes in powers of two, so a tensor goes to RAM in pieces of such a size.
_PIECE = 2**24


class TiledDecoder(FusedDecoder):
    # The first layers' inputs wait in RAM.
    offloaded_layers = 0

    def __call__(self, embedded: Tensor, context: Context, ids: Tensor | None = None) -> Tensor:
        assert isinstance(context, PackedContext)
        rotations, hidden = self.rotations_in(context), embedded.to(self._residual_dtype)
        additions = self.additions_in(context)
        for index, layer in enumerate(self._layers):
            one = _LayerPass(layer, rotations[layer.rotation_kind], context)
            if torch.is_grad_enabled():
                hidden = _Recomputed.apply(hidden, one, index < self.offloaded_layers)  # type: ignore[no-untyped-call]
            else:
                hidden = one.forward(hidden)
            if index < len(additions):
                hidden = hidden + additions[index]
        return self._layers[-1].norm(hidden, self._final_norm)


@dataclass(frozen=True)
class _LayerPass:
    layer: FusedLayer
    rotation: Rotation
    context: PackedContext

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.layer.attention_update(hidden, self.rotation, self.context)
        for tile, context in self._tiles(len(hidden)):
            hidden[tile] += self.layer.mlp_update(hidden[tile], context)
        return hidden

    @torch.enable_grad()
    def backward(self, hidden: Tensor, gradient: Tensor) -> Tensor:
        """Turns the output's gradient into the input's, in place."""
        hidden = hidden.detach().requires_grad_()
        update = self.layer.attention_update(hidden, self.rotation, self.context)
        for tile, context in self._tiles(len(hidden)):
            middle = (hidden[tile] + update[tile]).detach().requires_grad_()
            self.layer.mlp_update(middle, context).backward(gradient[tile].clone())
            self.layer.keep_mlp_gradients()
            assert middle.grad is not None
            gradient[tile] += middle.grad
        update.backward(gradient)
        assert hidden.grad is not None
        return gradient.add_(hidden.grad)

    def _tiles(self, tokens: int) -> Iterator[tuple[slice, PackedContext]]:
        # Even a short batch has two, so that the start-up check meets what a long one will.
        count = max(ceil(tokens / TILE_TOKENS), 2 if tokens >= 4 else 1)
        for start, end in pairwise(tokens * n // count for n in range(count + 1)):
            yield slice(start, end), replace(self.context, keys=self.context.keys[start:end])


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, layer: _LayerPass, offload: bool) -> Tensor:
        context.layer, context.offloaded = layer, offload
        pieces = hidden.flatten().split(_PIECE) if offload else ()
        context.save_for_backward(*[piece.to("cpu", non_blocking=True) for piece in pieces] or [hidden])
        return layer.forward(hidden)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        kept = context.saved_tensors
        hidden = gradient.new_empty(gradient.shape) if context.offloaded else kept[0]
        if context.offloaded:
            for place, piece in zip(hidden.flatten().split(_PIECE), kept, strict=True):
                place.copy_(piece, non_blocking=True)
        return context.layer.backward(hidden, gradient), None, None
