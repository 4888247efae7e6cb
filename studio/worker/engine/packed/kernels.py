"""The element-wise work of a layer. Compiled, each function is one pass over memory."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def norm(x: Tensor, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype) -> Tensor:
    """RMS norm. Gemma stores its weights less an offset of one."""
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)
    return (scaled * (weight.float() + offset)).to(dtype)


def add_and_norm(
    residual: Tensor, update: Tensor, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    residual = residual + update
    return residual, norm(residual, weight, epsilon, offset, dtype)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary positions for [tokens, heads, width], from tables of [tokens, 1, rotated width / 2]."""
    half = cos.shape[-1]

    def turn(x: Tensor) -> Tensor:
        first, second = x[..., :half].float(), x[..., half : 2 * half].float()
        parts = [(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)]
        return torch.cat(parts if 2 * half == x.shape[-1] else [*parts, x[..., 2 * half :]], dim=-1)

    return turn(query), turn(key)


def norm_and_rotate(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    weights: tuple[Tensor, Tensor],
    epsilon: float,
    offset: float,
) -> tuple[Tensor, Tensor]:
    query = norm(query, weights[0], epsilon, offset, query.dtype)
    key = norm(key, weights[1], epsilon, offset, key.dtype)
    return rotate(query, key, cos, sin)


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def gelu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def drop(x: Tensor, token_keys: Tensor, column_keys: Tensor, rate: Tensor) -> Tensor:
    """Dropout whose mask is a multiply-shift hash of random keys.

    With no generator state, a recomputed layer, a replayed graph and a step that is split
    differently all meet the same mask.
    """
    uniform = (((token_keys * column_keys) >> 8) & 0xFFFFFF) / 0x1000000
    return (x * (uniform >= rate) / (1 - rate)).to(x.dtype)


def shape_logits(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits.float() if scale == 1 else logits.float() * scale
    return logits if cap is None else cap * torch.tanh(logits / cap)


def cross_entropy(logits: Tensor, targets: Tensor, scale: float = 1.0, cap: float | None = None) -> Tensor:
    return functional.cross_entropy(shape_logits(logits, scale, cap), targets, reduction="sum")


def log_probabilities(
    logits: Tensor, targets: Tensor, temperature: float, scale: float = 1.0, cap: float | None = None
) -> Tensor:
    logits = shape_logits(logits, scale, cap) / temperature
    return -functional.cross_entropy(logits, targets, reduction="none")


class Kernels:
    """Calls functions like those above, compiled or as they are."""

    def __init__(self, compiled: bool, fp8: bool = False) -> None:
        """With `fp8`, the projections that are given this multiply their frozen weights in 8 bits."""
        self.compiled, self.fp8 = compiled, fp8

    def __call__(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """For arguments that have a row for each token."""
        return self.over(len(arguments[0]), function, *arguments, **options)

    def over(self, tokens: int, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The tokens lie along each argument's first dimension of that size."""
        if not self.compiled:
            return function(*arguments, **options)
        for argument in arguments:
            # Only the number of tokens varies; widths stay constants for the compiler to use.
            if isinstance(argument, Tensor) and (argument.ndim > 1 or argument.dtype == torch.int64):
                torch._dynamo.maybe_mark_dynamic(argument, argument.shape.index(tokens))
        return _compile(function)(*arguments, **options)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # A function is compiled once for each width, and Gemma 4's norms have more than torch expects.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, fullgraph=True, dynamic=False)
