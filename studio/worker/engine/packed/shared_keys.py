"""Lets a row attend to a prefix that an earlier row of its batch holds."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class SharedKeys:
    """The batch's rows spelt out whole, end to end, and padded to a size that a CUDA graph can rely on."""

    # For each token of those rows, its place in the batch. Padding points up to a batch's length beyond it.
    places: Tensor
    # Where each whole row starts, in step with the batch's own bounds.
    bounds: Tensor

    def gather(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.places % len(x))

    def collect(self, gradient: Tensor, tokens: int) -> Tensor:
        """The gradient of `gather`, summed in 32 bits. Kernels need not have written the padding's."""
        sums = gradient.new_zeros(2 * tokens, *gradient.shape[1:], dtype=torch.float32)
        return sums.index_add_(0, self.places, gradient.float())[:tokens].to(gradient.dtype)

    def spell_out(self, x: Tensor) -> Tensor:
        """`gather`, for autograd."""
        whole: Tensor = _SpellOut.apply(x, self)  # type: ignore[no-untyped-call]
        return whole

    def own_places(self, bounds: Tensor, tokens: int) -> Tensor:
        """Where each token of the batch stands in its own whole row."""
        places = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device)
        return places + (self.bounds - bounds)[torch.searchsorted(bounds, places, right=True)]


class _SpellOut(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, shared: SharedKeys) -> Tensor:
        context.shared, context.tokens = shared, len(x)
        return shared.gather(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.shared.collect(gradient, context.tokens), None
