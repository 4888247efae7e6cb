"""Linear layers for decoding, where a product's launch can take longer than its arithmetic.

Layers that read one input have one result, and one more product adds all their adapters to it. The adapter
is never merged: in 16 bits, rounding would take away most of a small one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..engine.packed.projections import dense_weight

# Ranks are padded to a multiple of this, which keeps every row of a result aligned.
ALIGNMENT = 16


class Linears:
    """Makes a decoder's `JoinedLinear`s, and keeps their copies of trained weights up to date."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._all: list[JoinedLinear] = []

    def __call__(self, modules: Sequence[Any]) -> "JoinedLinear":
        self._all.append(JoinedLinear(modules, self._dtype))
        return self._all[-1]

    @property
    def adapters(self) -> set[Any]:
        return {module for linear in self._all for module in linear.adapted.values()}

    @property
    def bytes_to_join(self) -> int:
        return sum(linear.size_to_join for linear in self._all) * self._dtype.itemsize

    def join(self) -> None:
        for linear in self._all:
            linear.join()

    @torch.no_grad()
    def refresh(self) -> None:
        if pairs := [pair for linear in self._all for pair in linear.copies()]:
            torch._foreach_copy_([copy for copy, _ in pairs], [source for _, source in pairs])


class JoinedLinear:
    def __init__(self, modules: Sequence[Any], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._linears = [getattr(module, "base_layer", module) for module in modules]
        self._widths = [linear.out_features for linear in self._linears]
        self.adapted = {
            n: m for n, m in enumerate(modules) if hasattr(m, "lora_A") and not m.disable_adapters
        }
        self._rank = max((module.r["default"] for module in self.adapted.values()), default=0)
        self._scale = next((module.scaling["default"] for module in self.adapted.values()), 0.0)
        ranks, first = -(-self._rank * len(self.adapted) // ALIGNMENT) * ALIGNMENT, self._linears[0]
        # The A matrices stacked, and the B matrices along a diagonal.
        self._a = torch.zeros(ranks, first.in_features, dtype=dtype, device=first.weight.device)
        self._b = self._a.new_zeros(sum(self._widths), ranks)
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None

    @property
    def size_to_join(self) -> int:
        is_one_already = len(self._linears) == 1 and self._linears[0].weight.dtype == self._dtype
        return 0 if is_one_already and not self.adapted else len(self._b) * self._a.shape[1]

    def join(self) -> None:
        """Copies the weights and the A matrices into one matrix, in the working precision."""
        if not self.size_to_join:
            return
        self._weight = torch.cat([*(dense_weight(one, self._dtype) for one in self._linears), self._a])
        self._a = self._weight[len(self._b) :]
        if any(linear.bias is not None for linear in self._linears):
            self._bias = self._weight.new_zeros(len(self._weight))

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        """Each copy that training can outdate, with its source."""
        pairs = []
        for order, (place, module) in enumerate(self.adapted.items()):
            ranks = slice(order * self._rank, (order + 1) * self._rank)
            pairs.append((self._a[ranks], module.lora_A["default"].weight))
            pairs.append((self._b[self._outputs(place), ranks], module.lora_B["default"].weight))
        for place, linear in enumerate(self._linears):
            if self._weight is not None and linear.weight.requires_grad:
                pairs.append((self._weight[self._outputs(place)], linear.weight))
            if self._bias is not None and linear.bias is not None:
                pairs.append((self._bias[self._outputs(place)], linear.bias))
        return pairs

    def __call__(self, x: Tensor, context: Any) -> tuple[Tensor, ...]:
        """`context` is a `PrefillContext` or a `DecodeContext`."""
        if self._weight is not None:
            y, narrow = functional.linear(x, self._weight, self._bias).tensor_split([len(self._b)], dim=1)
        else:
            parts = tuple(_product(x, linear) for linear in self._linears)
            if not self.adapted:
                return parts
            y, narrow = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0], x @ self._a.T
        if self.adapted:
            narrow = narrow if context.as_base is None else narrow.masked_fill_(context.as_base, 0)
            y.addmm_(narrow, self._b.T, alpha=self._scale)
        return tuple(y.split_with_sizes(self._widths, dim=1))

    def _outputs(self, place: int) -> slice:
        return slice(sum(self._widths[:place]), sum(self._widths[: place + 1]))


def _product(x: Tensor, linear: Any) -> Tensor:
    bias = None if linear.bias is None else linear.bias.to(x.dtype)
    if state := getattr(linear.weight, "quant_state", None):
        from bitsandbytes import matmul_4bit

        # For a few rows, this unpacks each weight where it is multiplied.
        product: Tensor = matmul_4bit(x, linear.weight.data, state, bias=bias)
        return product
    return functional.linear(x, linear.weight.to(x.dtype), bias)
