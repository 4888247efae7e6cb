"""Causal attention that keeps packed rows apart, over [tokens, heads, width]."""

from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import UnsuitableError

CAUSAL = 1
WIDEST_FLASH_HEAD = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """No row is longer than `longest`. `window` counts the token itself.

    A sink is a score for each head that takes its share of the softmax and has no value.
    """
    if window is not None and window >= longest:
        window = None
    if not query.is_cuda:
        return attend_row_by_row(query, key, value, bounds, scale, window, sinks)

    if query.dtype == torch.bfloat16 and query.shape[2] == value.shape[2] <= WIDEST_FLASH_HEAD:
        return cast(Tensor, _attend_in_a_flash(query, key, value, sinks, bounds, longest, scale, window))
    if sinks is not None:
        raise UnsuitableError("attention sinks need the flash kernel")
    if query.dtype == torch.bfloat16 and query.shape[2] == value.shape[2] == 2 * WIDEST_FLASH_HEAD:
        # Triton is not installed everywhere that a CPU trains.
        from .wide_attention import WideAttention

        attend_widely: Any = WideAttention.apply
        return cast(Tensor, attend_widely(query, key, value, bounds, scale, window))
    # For other widths, and for cards without bf16. This kernel does not share keys between heads.
    repeats = query.shape[1] // key.shape[1]
    key, value = (x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2).contiguous() for x in (key, value))
    attended = _attend_efficiently(query[None], key[None], value[None], bounds, longest, scale, window)
    return cast(Tensor, attended.squeeze(0))


def attend_row_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    attended = []
    for start, end in pairwise(bounds.unique_consecutive().tolist()):
        q, k, v = (x[start:end].transpose(0, 1)[None] for x in (query, key, value))
        length, mask = end - start, None
        if sinks is not None or (window is not None and window < length):
            mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
        if sinks is not None and mask is not None:
            # One more key and value, of zeros, whose score comes from the mask.
            k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
            scores = mask.to(q.dtype).log().expand(len(sinks), -1, -1)
            mask = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, length, 1)], dim=2)[None]
        row = functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        attended.append(row[0].transpose(0, 1))
    return torch.cat(attended)


class _FlashAttention(torch.autograd.Function):
    """A sink only enlarges the softmax's sum, so flash's backward pass is right given the new sum."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        bounds: Tensor,
        longest: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        context.layout, context.options = (
            (bounds, bounds, longest, longest, 0.0, True),
            {"scale": scale, **reach},
        )
        attended, log_sums, seed, offset, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *context.layout, False, **context.options
        )
        if sinks is not None:
            without, log_sums = log_sums, torch.logaddexp(log_sums, sinks.float()[:, None])
            attended *= (without - log_sums).exp().T[..., None].to(attended.dtype).contiguous()
        context.save_for_backward(query, key, value, attended, log_sums, seed, offset, sinks)
        return cast(Tensor, attended)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, attended, log_sums, seed, offset, sinks = context.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            gradient, query, key, value, attended, log_sums, *context.layout, seed, offset, **context.options
        )
        for_sinks = None
        if context.needs_input_grad[3]:
            shares = (sinks[:, None] - log_sums).exp()
            for_sinks = -(shares * (gradient.float() * attended).sum(2).T).sum(1)
        return (*gradients, for_sinks, None, None, None, None)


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


_attend_in_a_flash: Any = _FlashAttention.apply
_attend_efficiently: Any = _EfficientAttention.apply
