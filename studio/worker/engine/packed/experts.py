"""A mixture's experts as grouped products, in shapes that routing cannot change, so a graph can replay them.

A *pick* is one token's choice of one expert. Tensors have a row for each token or for each pick, always in
the tokens' order: only the products visit them expert by expert. No sum depends on the order of threads.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..interface import UnsuitableError
from .expert_weights import ExpertProjection, Stack
from .kernels import Kernels


class GroupedExperts(nn.Module):
    """Stands in for `outline`, transformers' experts on the meta device, with the weights of `loaded`."""

    def __init__(self, outline: Any, loaded: Any, dtype: torch.dtype, run: Kernels) -> None:
        super().__init__()
        if not hasattr(outline, "has_gate"):
            raise UnsuitableError(f"it does not know how {type(outline).__name__} computes")
        names = ("gate_up_proj" if outline.has_gate else "up_proj", "down_proj")
        known = {*names, *(f"{name}_bias" for name in names if outline.has_bias)}
        if unknown := sorted(known ^ set(outline.state_dict())):
            raise UnsuitableError(f"it does not support these experts' {unknown[0]}")
        self._up, self._down = (ExpertProjection(outline, loaded, name) for name in names)
        self._dtype = dtype
        # As a child, the outline would add its empty weights to the model's.
        self._activate = partial(run, _activate, outline=outline)
        self._products = _products_for(self._up.device)
        self._experts = torch.arange(len(outline.down_proj) + 1, dtype=torch.int16, device=self._up.device)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down, dtype = self._up, self._down, self._dtype
        with torch.autocast(hidden_states.device.type, enabled=False):
            # A radix sort takes a pass for each byte of its keys.
            picks, order = top_k_index.flatten().to(torch.int16).sort(stable=True)
            products = self._products(order, torch.searchsorted(picks, self._experts, out_int32=True))
            x = _project(hidden_states.to(dtype), up, up.bias, products, top_k_index.numel())
            # Weighed before the second product, so that the router's gradient does not need its wide result.
            x = self._activate(x, top_k_weights.reshape(-1, 1))
            x = _project(x, down, None, products, len(hidden_states))
            if down.bias is not None:
                shares = x.new_zeros(len(x), len(down.bias)).scatter(1, top_k_index, top_k_weights.to(dtype))
                x = torch.addmm(x, shares, down.bias.to(dtype))
        return x.to(hidden_states.dtype)


def _activate(x: Tensor, weights: Tensor, outline: Any) -> Tensor:
    active: Tensor = outline._apply_gate(x) if outline.has_gate else outline.act_fn(x)
    return (active * weights).to(x.dtype)


class GroupedProducts(Protocol):
    """Products under one routing. Their inputs have a row for each token or for each pick."""

    def __init__(self, order: Tensor, bounds: Tensor) -> None:
        """Expert `e` has the picks `order[bounds[e] : bounds[e + 1]]`."""

    def multiply(
        self, x: Tensor, stack: Stack, bias: Tensor | None = None, plus: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Each pick's row through its expert's matrix. `plus` is a second `x` and `stack`, added on."""

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, `left.T @ right` over its picks, in 32 bits."""


class LoopedProducts:
    """`GroupedProducts` in plain torch, for a CPU."""

    def __init__(self, order: Tensor, bounds: Tensor) -> None:
        self._order, self._bounds = order, bounds.tolist()

    def multiply(
        self, x: Tensor, stack: Stack, bias: Tensor | None = None, plus: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        result = x.new_empty(len(self._order), stack.shape[1])
        for expert, picks in self._groups():
            y = self._rows(x, picks) @ stack[expert].to(x.dtype).T
            if plus is not None:
                y += self._rows(plus[0], picks) @ plus[1][expert].to(x.dtype).T
            result[picks] = y if bias is None else y.add_(bias[expert])
        return result

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        result = left.new_zeros(len(self._bounds) - 1, left.shape[1], right.shape[1], dtype=torch.float32)
        for expert, picks in self._groups():
            result[expert] = self._rows(left, picks).T @ self._rows(right, picks)
        return result

    def _groups(self) -> Iterator[tuple[int, Tensor]]:
        for expert, (start, end) in enumerate(pairwise(self._bounds)):
            if start < end:
                yield expert, self._order[start:end]

    def _rows(self, x: Tensor, picks: Tensor) -> Tensor:
        return x[picks // (len(self._order) // len(x))]


def _products_for(device: torch.device) -> type[GroupedProducts]:
    if device.type == "cpu":
        return LoopedProducts
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsuitableError("its kernels for experts need an Ampere GPU or a newer one")
    # Triton is not installed everywhere that a CPU trains.
    from .grouped_products import TiledProducts

    return TiledProducts


def _project(
    x: Tensor, projection: ExpertProjection, bias: Tensor | None, products: GroupedProducts, rows: int
) -> Tensor:
    """The result has `rows` rows: one for each pick, or the sum of each token's picks."""
    arguments = (x.contiguous(), projection.stack, bias, *projection.adapter, products, rows)
    result: Tensor = _GroupedLinear.apply(*arguments)  # type: ignore[no-untyped-call]
    return result


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        stack: Stack,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        scale: float,
        products: GroupedProducts,
        rows: int,
    ) -> Tensor:
        narrow, plus = None, None
        if a is not None and b is not None:
            narrow = products.multiply(x, a).mul_(scale)
            plus = narrow, b
        _, for_stack, _, for_a, *_ = context.needs_input_grad
        context.save_for_backward(x if for_stack or for_a else None, narrow)
        context.rest = stack, a, b, scale, products, len(x)
        return _sum_picks(products.multiply(x, stack, bias, plus), rows)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow = context.saved_tensors
        stack, a, b, scale, products, rows = context.rest
        for_x, for_stack, for_bias, for_a, for_b, *_ = context.needs_input_grad
        dy = dy.contiguous()
        dnarrow = None if a is None else products.multiply(dy, b.mT).mul_(scale)
        plus = None if a is None else (dnarrow, a.mT)
        return (
            _sum_picks(products.multiply(dy, stack.mT, None, plus), rows) if for_x else None,
            products.outer(dy, x) if for_stack else None,
            products.outer(dy, dy.new_ones(len(dy), 1)).squeeze(2) if for_bias else None,
            products.outer(dnarrow, x) if for_a else None,
            products.outer(dy, narrow) if for_b else None,
            None,
            None,
            None,
        )


def _sum_picks(x: Tensor, rows: int) -> Tensor:
    # Without a dtype, autocast would widen the sum.
    return x if len(x) == rows else x.unflatten(0, (rows, -1)).sum(1, dtype=x.dtype)
