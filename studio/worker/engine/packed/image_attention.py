"""Causal attention in which an image's tokens also see the later tokens of that image, as Gemma's do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ....models.packing import WIDEST_FLASH_HEAD
from ..interface import UnsuitableError
from .shared_keys import SharedKeys


@dataclass(frozen=True)
class Blocks:
    """Read backwards, a token's later neighbours come before it, so a causal kernel can attend to them."""

    # Each is an order of all the batch's places. First come the images, each backwards: as queries without
    # their last token, and as keys without their first.
    queries: Tensor
    keys: Tensor
    # Where each image starts in those orders, and where the last ends. Spare places repeat the end.
    bounds: Tensor


def lay_out(blocks: Sequence[tuple[int, int]], size: int) -> tuple[NDArray[np.int64], list[int]]:
    """The two orders of `Blocks` and its bounds, for images that run from these starts to these ends."""
    queries = np.concatenate(
        [np.zeros(0, np.int64), *(np.arange(end - 2, start - 1, -1) for start, end in blocks)]
    )
    orders = [
        np.concatenate([first, np.setdiff1d(np.arange(size), first)]) for first in (queries, queries + 1)
    ]
    return np.stack(orders), np.cumsum([0, *(end - start - 1 for start, end in blocks)]).tolist()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int | None,
    shared: SharedKeys | None,
    blocks: Blocks,
) -> Tensor:
    """As `attention.attend`. A window reaches back from each token, and never cuts what lies ahead."""
    if not query.is_cuda:
        return attend_row_by_row(query, key, value, bounds, scale, window, shared, blocks)
    if query.dtype != torch.bfloat16 or query.shape[2] > WIDEST_FLASH_HEAD:
        raise UnsuitableError("attention within images needs the flash kernel")
    window = None if window is not None and window >= longest else window
    return cast(
        Tensor, _attend_in_two_parts(query, key, value, bounds, longest, scale, window, shared, blocks)
    )


def attend_row_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float,
    window: int | None,
    shared: SharedKeys | None,
    blocks: Blocks,
) -> Tensor:
    places = torch.arange(len(query), device=query.device)
    # How many tokens ahead each one sees.
    ahead, counts = torch.zeros_like(places), blocks.bounds.diff().tolist()
    for block in blocks.queries[: sum(counts)].split(counts):
        ahead[block] = 1 + places[: len(block)]
    if shared is not None:
        key, value = shared.spell_out(key), shared.spell_out(value)
    own, whole = bounds.diff().tolist(), (bounds if shared is None else shared.bounds).diff().tolist()
    attended = []
    for reach, *row in zip(
        ahead.split(own), query.split(own), key.split(whole), value.split(whole), strict=True
    ):
        if not len(reach):
            continue
        keys = torch.arange(len(row[1]), device=query.device)
        distances = keys - keys[-len(reach) :, None]
        mask = (distances <= reach[:, None]) & (distances > -(window or len(keys)))
        q, k, v = (x.transpose(0, 1)[None] for x in row)
        heads = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)
        attended.append(heads[0].transpose(0, 1))
    return torch.cat(attended)


class _TwoPartAttention(torch.autograd.Function):
    """What lies behind and what lies ahead are attended to apart, and joined by their softmax's sums.

    Given the joined result and sum, flash's backward pass is right for each part.
    """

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
        shared: SharedKeys | None,
        blocks: Blocks,
    ) -> Tensor:
        reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        behind = bounds, bounds if shared is None else shared.bounds, longest, longest, 0.0, True
        ahead = blocks.bounds, blocks.bounds, longest, longest, 0.0, True
        context.layouts, context.options = (behind, ahead), ({"scale": scale, **reach}, {"scale": scale})
        context.shared, context.blocks = shared, blocks

        seen = (key, value) if shared is None else (shared.gather(key), shared.gather(value))
        first, first_sums, seed, offset, _ = _flash(query, *seen, *behind, False, **context.options[0])
        reordered = query[blocks.queries], key[blocks.keys], value[blocks.keys]
        second, second_sums, *_ = _flash(*reordered, *ahead, False, **context.options[1])
        second = _put_back(second, blocks.queries, blocks)
        second_sums = _put_back(second_sums.T, blocks.queries, blocks, -torch.inf).T

        log_sums = torch.logaddexp(first_sums, second_sums).contiguous()
        share = (second_sums - log_sums).exp().T[..., None]
        attended = torch.lerp(first, second, share.to(first.dtype)).contiguous()
        context.save_for_backward(query, key, value, attended, log_sums, seed, offset)
        return attended

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, attended, log_sums, *random = context.saved_tensors
        shared, blocks, (behind, ahead) = context.shared, context.blocks, context.layouts
        seen = (key, value) if shared is None else (shared.gather(key), shared.gather(value))
        first = _flash_backward(
            gradient, query, *seen, attended, log_sums, *behind, *random, **context.options[0]
        )
        if shared is not None:
            first = first[0], *(shared.collect(whole, len(key)) for whole in first[1:])
        queries, keys = blocks.queries, blocks.keys
        second = _flash_backward(
            *(gradient[queries], query[queries], key[keys], value[keys], attended[queries]),
            *(log_sums[:, queries].contiguous(), *ahead, *random),
            **context.options[1],
        )
        parts = zip(first, second, (queries, keys, keys), strict=True)
        return (*(one + _put_back(other, order, blocks) for one, other, order in parts), *[None] * 6)


def _put_back(x: Tensor, order: Tensor, blocks: Blocks, elsewhere: float = 0.0) -> Tensor:
    """Into the batch's own order. The kernel has written nothing past the last image."""
    written = torch.arange(len(x), device=x.device) < blocks.bounds[-1]
    x = torch.where(written.view(-1, *[1] * (x.ndim - 1)), x, elsewhere)
    return x.new_empty(x.shape).index_copy_(0, order, x)


_flash: Any = torch.ops.aten._flash_attention_forward
_flash_backward: Any = torch.ops.aten._flash_attention_backward
_attend_in_two_parts: Any = _TwoPartAttention.apply
