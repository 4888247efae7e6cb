"""Rows laid end to end, and attention that keeps them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..engine import Row


@dataclass(frozen=True)
class Packed:
    """One batch, still on the host."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    # Random numbers from which `kernels.drop` derives each token's mask.
    keys: NDArray[np.int32]
    # Where each row starts, and where the last ends. Padding counts as further rows.
    bounds: list[int]
    # The positions whose next token is trained, and those tokens.
    predicting: NDArray[np.int64]
    targets: NDArray[np.int64]


def pack(rows: Sequence[Row], keys: Sequence[NDArray[np.int32]], size: int, longest: int) -> Packed:
    lengths = [len(row.ids) for row in rows]
    padding = size - sum(lengths)
    lengths += [min(longest, padding - start) for start in range(0, padding, longest)]
    ids = np.concatenate([*(row.ids for row in rows), np.zeros(padding)]).astype(np.int64)
    predicting = np.flatnonzero(np.concatenate([np.append(row.mask[1:], False) for row in rows]))
    return Packed(
        ids=ids,
        positions=np.concatenate([np.arange(length) for length in lengths]),
        keys=np.concatenate([*keys, np.zeros(padding, np.int32)]),
        bounds=[0, *accumulate(lengths)],
        predicting=predicting,
        targets=ids[predicting + 1],
    )


@dataclass(frozen=True)
class Layout:
    """The same on the device, as the layers read it."""

    positions: Tensor
    keys: Tensor
    bounds: Tensor
    # No row is longer than this.
    longest: int
    dropout_rate: Tensor


def attend(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None
) -> Tensor:
    """Causal attention within each row, over [tokens, heads, width]. `window` counts the token itself."""
    bounds, longest = layout.bounds, layout.longest
    if window is not None and window >= longest:
        window = None
    if not query.is_cuda:
        rows = [slice(start, end) for start, end in pairwise(bounds.tolist()) if end > start]
        return torch.cat([_attend_one(query[row], key[row], value[row], scale, window) for row in rows])

    attended: Tensor
    if query.dtype == torch.bfloat16:
        reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        attended = torch.ops.aten._flash_attention_forward(
            query, key, value, bounds, bounds, longest, longest, 0.0, True, False, scale=scale, **reach
        )[0]
        return attended
    # Cards without bf16 have no flash kernel either. This one does not share keys between heads.
    key, value = (
        x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1).reshape(query.shape)
        for x in (key, value)
    )
    causal, keep_sums = 1, True
    attended = torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, bounds, bounds, longest, longest, 0.0, causal, keep_sums,
        scale=scale, window_size=window,
    )[0][0]  # fmt: skip
    return attended


def _attend_one(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    mask = None
    if window is not None and window < len(query):
        mask = torch.ones(len(query), len(query), dtype=torch.bool).tril().triu(1 - window)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    attended = functional.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1)
