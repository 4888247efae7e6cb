"""Causal attention that keeps packed rows apart, over [tokens, heads, width]."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ....models.packing import WIDEST_FLASH_HEAD
from ..interface import UnsuitableError
from .shared_keys import SharedKeys

CAUSAL = 1


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    shared: SharedKeys | None = None,
) -> Tensor:
    """No row is longer than `longest`. `window` counts the token itself.

    A sink is a score for each head that takes its share of the softmax and has no value.
    With `shared`, the tokens between two bounds are only the end of a row.
    """
    if window is not None and window >= longest:
        window = None
    if not query.is_cuda:
        return attend_row_by_row(query, key, value, bounds, scale, window, sinks, shared)

    if query.dtype == torch.bfloat16 and query.shape[2] == value.shape[2] <= WIDEST_FLASH_HEAD:
        attended = _attend_in_a_flash(query, key, value, sinks, bounds, longest, scale, window, shared)
        return cast(Tensor, attended)
    if sinks is not None:
        raise UnsuitableError("attention sinks need the flash kernel")
    if shared is not None:
        return attend_as_whole_rows(query, key, value, bounds, longest, scale, window, shared)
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


def attend_as_whole_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int | None,
    shared: SharedKeys,
) -> Tensor:
    """For kernels that want as many queries as keys. Otherwise the efficient one's window is misplaced."""

    def spelt_out(*inputs: Tensor) -> Tensor:
        q, k, v = map(shared.spell_out, inputs)
        attended = attend(q, k, v, shared.bounds, longest, scale, window)
        return attended.index_select(0, shared.own_places(bounds, len(inputs[0])))

    # Whole rows are many times the batch, too many to keep for each layer.
    return cast(
        Tensor, checkpoint(spelt_out, query, key, value, use_reentrant=False, preserve_rng_state=False)
    )


def attend_row_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    shared: SharedKeys | None = None,
) -> Tensor:
    if shared is not None:
        key, value = shared.spell_out(key), shared.spell_out(value)
    own, whole = bounds.diff().tolist(), (bounds if shared is None else shared.bounds).diff().tolist()
    attended = []
    for row in zip(query.split(own), key.split(whole), value.split(whole), strict=True):
        q, k, v = (x.transpose(0, 1)[None] for x in row)
        length, keys, mask = len(row[0]), len(row[1]), None
        if not length:
            continue
        if sinks is not None or keys > length or (window is not None and window < keys):
            mask = query.new_ones(length, keys, dtype=torch.bool).tril(keys - length)
            mask = mask.triu(keys - length + 1 - (window or keys))
        if sinks is not None and mask is not None:
            # One more key and value, of zeros, whose score comes from the mask.
            k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
            scores = mask.to(q.dtype).log().expand(len(sinks), -1, -1)
            mask = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, length, 1)], dim=2)[None]
        heads = functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        attended.append(heads[0].transpose(0, 1))
    return torch.cat(attended)


class _FlashAttention(torch.autograd.Function):
    """A sink only enlarges the softmax's sum, so flash's backward pass is right given the new sum.

    Shared keys are gathered in both passes rather than kept. The kernel puts queries at their keys' end.
    """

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
        shared: SharedKeys | None,
    ) -> Tensor:
        reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        context.layout, context.options = (
            (bounds, bounds if shared is None else shared.bounds, longest, longest, 0.0, True),
            {"scale": scale, **reach},
        )
        context.shared = shared
        seen = (key, value) if shared is None else (shared.gather(key), shared.gather(value))
        attended, log_sums, seed, offset, _ = torch.ops.aten._flash_attention_forward(
            query, *seen, *context.layout, False, **context.options
        )
        if sinks is not None:
            without, log_sums = log_sums, torch.logaddexp(log_sums, sinks.float()[:, None])
            attended *= (without - log_sums).exp().T[..., None].to(attended.dtype).contiguous()
        context.save_for_backward(query, key, value, attended, log_sums, seed, offset, sinks)
        return cast(Tensor, attended)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, attended, log_sums, seed, offset, sinks = context.saved_tensors
        shared = context.shared
        seen = (key, value) if shared is None else (shared.gather(key), shared.gather(value))
        gradients = torch.ops.aten._flash_attention_backward(
            gradient, query, *seen, attended, log_sums, *context.layout, seed, offset, **context.options
        )
        if shared is not None:
            gradients = gradients[0], *(shared.collect(whole, len(key)) for whole in gradients[1:])
        for_sinks = None
        if context.needs_input_grad[3]:
            shares = (sinks[:, None] - log_sums).exp()
            for_sinks = -(shares * (gradient.float() * attended).sum(2).T).sum(1)
        return (*gradients, for_sinks, None, None, None, None, None)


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
