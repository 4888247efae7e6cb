"""Linear layers that read the same input, with their adapters, as one operation with its own backward pass.

An adapter's product is written first and the large product is added onto it, so the sum costs no
pass over memory. FP8's kernel cannot add, so there the order is the other. Weight gradients go straight
to their buffers and not through autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import fp8, kernels
from .gradients import AdapterCopies, Gradients
from .packing import Context, PackedContext

# From linear modules that read one input, to what computes them all. Decoding has its own.
Project = Callable[[Sequence[Any]], Callable[[Tensor, Context], tuple[Tensor, ...]]]


@dataclass(frozen=True)
class _Adapter:
    # This adapter's rows among the stacked A matrices.
    ranks: slice
    b: Tensor
    b_gradient: Tensor


class Projections:
    def __init__(
        self,
        modules: Sequence[Any],
        gradients: AdapterCopies,
        run: kernels.Kernels,
        dropout: torch.Generator | None,
    ) -> None:
        self._gradients = gradients
        self._run = run
        self._linears = [getattr(module, "base_layer", module) for module in modules]
        self._adapters: list[_Adapter | None] = [None] * len(modules)
        self._column_keys: Tensor | None = None
        self._in_fp8 = [
            fp8.Fp8Matrix(linear.weight.data, gradients.dtype) if run.fp8 and fp8.suits(linear) else None
            for linear in self._linears
        ]

        adapted = {n: m for n, m in enumerate(modules) if hasattr(m, "lora_A") and not m.disable_adapters}
        self._has_adapters = bool(adapted)
        if not adapted:
            return
        self._a, self._a_gradient = gradients.working_copy(
            [m.lora_A["default"].weight for m in adapted.values()]
        )
        rank = len(self._a) // len(adapted)
        for order, (place, module) in enumerate(adapted.items()):
            self._scale = module.scaling["default"]
            ranks = slice(order * rank, (order + 1) * rank)
            self._adapters[place] = _Adapter(
                ranks, *gradients.working_copy([module.lora_B["default"].weight])
            )
        if dropout is not None:
            keys = torch.randint(-(2**31), 2**31, self._a.shape[1:], dtype=torch.int32, generator=dropout)
            self._column_keys = (keys | 1).to(self._a.device)

    def __call__(self, x: Tensor, layout: Context) -> tuple[Tensor, ...]:
        if not isinstance(layout, PackedContext):
            return self.forward(x, layout)[0]
        outputs: tuple[Tensor, ...] = _Function.apply(x, self, layout)  # type: ignore[no-untyped-call]
        return outputs

    def forward(self, x: Tensor, layout: Context) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The outputs, and the adapters' narrow middle as [ranks, tokens]."""
        narrow = None
        if self._has_adapters:
            narrow = x.new_empty(len(self._a), len(x))
            narrow.addmm_(self._a, self._drop(x, layout).T, beta=0, alpha=self._scale)
        outputs = []
        rounded = self._round(x) if any(self._in_fp8) else None
        for linear, adapter, in_fp8 in zip(self._linears, self._adapters, self._in_fp8, strict=True):
            if in_fp8 and rounded:
                y = in_fp8.forward(rounded)
                if adapter is not None and narrow is not None:
                    y.addmm_(narrow[adapter.ranks].T, adapter.b.T)
            elif adapter is None or narrow is None:
                y = x @ dense_weight(linear, x.dtype).T
            else:
                y = (narrow[adapter.ranks].T @ adapter.b.T).addmm_(x, dense_weight(linear, x.dtype).T)
            outputs.append(y if linear.bias is None else y.add_(linear.bias))
        return tuple(outputs), narrow

    def backward(
        self, x: Tensor, narrow: Tensor | None, layout: Context, dys: Sequence[Tensor]
    ) -> Tensor | None:
        assert isinstance(self._gradients, Gradients)
        dx = None
        for in_fp8, dy in zip(self._in_fp8, dys, strict=True):
            if in_fp8:
                part = in_fp8.backward(self._round(dy))
                dx = part if dx is None else dx.add_(part)
        if narrow is not None:
            dnarrow = torch.empty_like(narrow)
            for adapter, dy in zip(self._adapters, dys, strict=True):
                if adapter is not None:
                    dnarrow[adapter.ranks].addmm_(adapter.b.T, dy.T, beta=0, alpha=self._scale)
                    torch.mm(dy.T, narrow[adapter.ranks].T, out=adapter.b_gradient)
            torch.mm(dnarrow, self._drop(x, layout), out=self._a_gradient)
            if dx is not None and self._column_keys is None:
                dx.addmm_(dnarrow.T, self._a)
            else:
                part = self._drop(dnarrow.T @ self._a, layout)
                dx = part if dx is None else dx.add_(part)
        for linear, in_fp8, dy in zip(self._linears, self._in_fp8, dys, strict=True):
            if not in_fp8:
                weight = dense_weight(linear, x.dtype)
                dx = dy @ weight if dx is None else dx.addmm_(dy, weight)
            if linear.weight.requires_grad:
                self._gradients.of(linear.weight).add_(dy.T @ x)
            if linear.bias is not None and linear.bias.requires_grad:
                self._gradients.of(linear.bias).add_(dy.sum(0, dtype=torch.float32))
        return dx

    def keep_gradients(self) -> None:
        """After a backward pass that another will follow in the same batch."""
        assert isinstance(self._gradients, Gradients)
        if self._has_adapters:
            for fresh in self._a_gradient, *(adapter.b_gradient for adapter in self._adapters if adapter):
                self._gradients.keep(fresh)

    def _round(self, x: Tensor) -> fp8.Rounded:
        rounded: fp8.Rounded = self._run(fp8.round_rows, x.detach().contiguous())
        return rounded

    def _drop(self, x: Tensor, layout: Context) -> Tensor:
        if self._column_keys is None or not isinstance(layout, PackedContext):
            return x
        dropped: Tensor = self._run(
            kernels.drop, x.detach(), layout.keys, self._column_keys, layout.dropout_rate
        )
        return dropped


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, projections: Projections, layout: Context) -> tuple[Tensor, ...]:
        outputs, narrow = projections.forward(x, layout)
        context.save_for_backward(x, narrow)
        context.projections, context.layout = projections, layout
        return outputs

    @staticmethod
    def backward(context: Any, *dys: Tensor) -> tuple[Tensor | None, None, None]:
        x, narrow = context.saved_tensors
        return context.projections.backward(x, narrow, context.layout, dys), None, None


def dense_weight(linear: Any, dtype: torch.dtype) -> Tensor:
    """The weight in the working precision. A 4-bit or 32-bit one is converted for each use, and not kept."""
    weight: Tensor = linear.weight.data
    if state := getattr(linear.weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight, state)
    return weight.to(dtype)
