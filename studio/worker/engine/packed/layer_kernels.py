"""The functions of `kernels.py` and their gradients, as one Triton kernel each.

They compile in seconds, once for a model's sizes, so a run too short to repay torch's compiler is fast too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import fp8, kernels, triton_layers

# Numbers that one program takes, where it need not have a whole row.
BLOCK = 2048
HEADS_AT_ONCE = 8


class LayerKernels(kernels.Kernels):
    def __init__(self, fp8: bool = False) -> None:
        super().__init__(False, fp8)

    def over(self, tokens: int, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return REPLACEMENTS.get(function, function)(*arguments, **options)


def add_and_norm(residual: Tensor, update: Tensor, weight: Tensor, *rest: Any) -> Any:
    if _is_trained(weight):
        return kernels.add_and_norm(residual, update, weight, *rest)
    return _apply(_AddAndNorm, residual, update, weight, *rest)


def norm(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    return (
        kernels.norm(x, weight, *rest) if _is_trained(weight) else _apply(_AddAndNorm, x, None, weight, *rest)
    )


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return _apply(_Rotate, query, key, cos, sin, (None, None), 0.0, 0.0)


def norm_and_rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, weights: tuple[Tensor, Tensor], *rest: Any
) -> Any:
    if _is_trained(*weights) or 2 * cos.shape[-1] < query.shape[-1]:
        return kernels.norm_and_rotate(query, key, cos, sin, weights, *rest)
    return _apply(_Rotate, query, key, cos, sin, weights, *rest)


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Any:
    return _apply(_Gate, gate, up, gelu)


def drop(x: Tensor, token_keys: Tensor, column_keys: Tensor, rate: Tensor) -> Tensor:
    """Projections work out its gradient themselves."""
    dropped = x.new_empty(x.shape)
    triton_layers.drop[_blocks(x)](x.contiguous(), token_keys, column_keys, rate, dropped, x.shape[1], BLOCK)
    return dropped


def round_rows(x: Tensor) -> fp8.Rounded:
    rounded, scales = x.new_empty(x.shape, dtype=fp8.DTYPE), x.new_empty(len(x), 1, dtype=torch.float32)
    triton_layers.round_rows[(len(x),)](x.contiguous(), rounded, scales, fp8.LARGEST, **_whole_row(x))
    return rounded, scales


def log_probabilities(
    logits: Tensor, targets: Tensor, temperature: float, scale: float = 1.0, cap: float | None = None
) -> Any:
    shaping = float(temperature), float(scale), None if cap is None else float(cap)
    return _apply(_LogProbabilities, logits, targets, shaping)


def cross_entropy(logits: Tensor, targets: Tensor, *shaping: Any) -> Any:
    return -log_probabilities(logits, targets, 1.0, *shaping).sum()


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    kernels.add_and_norm: add_and_norm,
    kernels.norm: norm,
    kernels.rotate: rotate,
    kernels.norm_and_rotate: norm_and_rotate,
    kernels.silu_gate: partial(gated, gelu=False),
    kernels.gelu_gate: partial(gated, gelu=True),
    kernels.drop: drop,
    kernels.log_probabilities: log_probabilities,
    kernels.cross_entropy: cross_entropy,
    fp8.round_rows: round_rows,
}


class _AddAndNorm(torch.autograd.Function):
    """With no update, only the norm."""

    @staticmethod
    def forward(
        context: Any,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        epsilon: float,
        offset: float,
        dtype: torch.dtype,
    ) -> Any:
        total = residual if update is None else residual.new_empty(residual.shape)
        normed, context.style = residual.new_empty(residual.shape, dtype=dtype), (epsilon, offset)
        strides = residual.stride(0), 0 if update is None else update.stride(0)
        triton_layers.add_and_norm[(len(total),)](
            residual, update, weight, total, normed, *strides, *context.style, **_whole_row(total)
        )
        context.save_for_backward(total, weight)
        context.set_materialize_grads(False)
        return normed if update is None else (total, normed)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        total, weight = context.saved_tensors
        *_, dtotal, dnormed = (x if x is None else x.contiguous() for x in (None, *gradients))
        dx = total.new_empty(total.shape)
        triton_layers.add_and_norm_backward[(len(total),)](
            total.contiguous(), weight, dnormed, dtotal, dx, *context.style, **_whole_row(total)
        )
        return dx, dx if len(gradients) == 2 else None, None, None, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *norming: Any
    ) -> tuple[Tensor, Tensor]:
        # Without a norm, the gradient does not depend on the inputs.
        context.save_for_backward(cos, sin, *([] if norming[0][0] is None else [query, key]))
        context.norming = norming
        return _rotated(query, key, (None, None), cos, sin, *norming)

    @staticmethod
    def backward(context: Any, dquery: Tensor, dkey: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *inputs = context.saved_tensors
        gradients = dquery.contiguous(), dkey.contiguous()
        query, key = inputs or gradients
        return (*_rotated(query, key, gradients, cos, sin, *context.norming), *[None] * 5)


def _rotated(
    query: Tensor,
    key: Tensor,
    gradients: tuple[Tensor | None, Tensor | None],
    cos: Tensor,
    sin: Tensor,
    weights: tuple[Tensor | None, Tensor | None],
    epsilon: float,
    offset: float,
) -> tuple[Tensor, Tensor]:
    (tokens, heads, width), key_heads, half = query.shape, key.shape[1], cos.shape[-1]
    results = query.new_empty(query.shape), key.new_empty(key.shape)
    triton_layers.rotate[tokens, cdiv(heads, HEADS_AT_ONCE) + cdiv(key_heads, HEADS_AT_ONCE)](
        *(query, key, *results, *gradients, *weights, cos, sin, query.stride(0), key.stride(0)),
        *(epsilon, offset, heads, key_heads, width, half, HEADS_AT_ONCE, next_power_of_2(half)),
        num_warps=2,
    )
    return results


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        context.sizes = gate.stride(0), up.stride(0), gelu, gate.shape[1], BLOCK
        result = gate.new_empty(gate.shape)
        triton_layers.gate[_blocks(gate)](gate, up, None, result, None, *context.sizes, num_warps=8)
        context.save_for_backward(gate, up)
        return result

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = context.saved_tensors
        dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
        triton_layers.gate[_blocks(gate)](gate, up, dy.contiguous(), dgate, dup, *context.sizes, num_warps=8)
        return dgate, dup, None


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, shaping: tuple[Any, ...]) -> Tensor:
        logits, context.sizes = logits.contiguous(), (*shaping, logits.shape[1])
        scores, log_sums = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        triton_layers.log_probabilities[(len(logits),)](
            logits, targets, scores, log_sums, *context.sizes, 4 * BLOCK, num_warps=16
        )
        context.save_for_backward(logits, targets, log_sums)
        return scores

    @staticmethod
    def backward(context: Any, dscores: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, log_sums = context.saved_tensors
        dlogits = torch.empty_like(logits)
        triton_layers.log_probabilities_backward[_blocks(logits)](
            logits, targets, log_sums, dscores.contiguous(), dlogits, *context.sizes, BLOCK, num_warps=8
        )
        return dlogits, None, None


def _apply(function: Any, *arguments: Any) -> Any:
    """torch leaves `apply` untyped."""
    return function.apply(*arguments)


def _is_trained(*weights: Tensor) -> bool:
    """The kernels give no gradient for a norm's weight."""
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def _blocks(x: Tensor) -> tuple[int, int]:
    return len(x), cdiv(x.shape[1], BLOCK)


def _whole_row(x: Tensor) -> dict[str, int]:
    block = next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(16, max(4, block // 512))}
