"""Causal attention that keeps packed rows apart, over [tokens, heads, width]."""

from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

CAUSAL = 1


def attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float, window: int | None
) -> Tensor:
    """No row is longer than `longest`. `window` counts the token itself."""
    if window is not None and window >= longest:
        window = None
    if not query.is_cuda:
        return attend_row_by_row(query, key, value, bounds, scale, window)

    if query.dtype == torch.bfloat16:
        reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        attended = torch.ops.aten._flash_attention_forward(
            query, key, value, bounds, bounds, longest, longest, 0.0, True, False, scale=scale, **reach
        )[0]
        return cast(Tensor, attended)
    # Cards without bf16 have no flash kernel either. This one does not share keys between heads.
    repeats = query.shape[1] // key.shape[1]
    key, value = (x[:, :, None].expand(-1, -1, repeats, -1).reshape(query.shape) for x in (key, value))
    attended = _attend_efficiently(query[None], key[None], value[None], bounds, longest, scale, window)
    return cast(Tensor, attended[0])


def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, window: int | None
) -> Tensor:
    attended = []
    for start, end in pairwise(bounds.unique_consecutive().tolist()):
        mask = None
        if window is not None and window < end - start:
            mask = query.new_ones(end - start, end - start, dtype=torch.bool).tril().triu(1 - window)
        q, k, v = (x[start:end].transpose(0, 1)[None] for x in (query, key, value))
        row = functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        attended.append(row[0].transpose(0, 1))
    return torch.cat(attended)


class _EfficientAttention(torch.autograd.Function):
    """torch 2.11's own derivative of this kernel leaves the window out, and so gives wrong gradients."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bounds: Tensor,
        longest: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        context.options = {"scale": scale, "window_size": window}
        attended, sums, seed, offset, *context.longest = torch.ops.aten._efficient_attention_forward(
            query, key, value, None, bounds, bounds, longest, longest, 0.0, CAUSAL, True, **context.options
        )
        context.save_for_backward(query, key, value, attended, bounds, sums, seed, offset)
        return cast(Tensor, attended)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, attended, bounds, sums, seed, offset = context.saved_tensors
        gradients = torch.ops.aten._efficient_attention_backward(
            *(gradient, query, key, value, None, attended, bounds, bounds, *context.longest),
            *(sums, 0.0, seed, offset, CAUSAL, False),
            **context.options,
        )
        return (*gradients[:3], None, None, None, None)


_attend_efficiently: Any = _EfficientAttention.apply
