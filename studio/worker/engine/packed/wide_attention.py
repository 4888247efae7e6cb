"""Causal attention over packed rows for heads too wide for flash attention, such as Gemma 4's of 512.

A program writes one slice of one block's width, and computes the block's scores again for it, so that it fits
any card's shared memory. That is still far quicker than torch's memory-efficient kernel at this width.
"""

# Triton's language has no types that mypy can follow, and reads annotations as its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(64)
SLICE = tl.constexpr(256)


class WideAttention(torch.autograd.Function):
    """Over [tokens, heads, width], where `SLICE` divides the width."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bounds: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        query, key, value = (x.contiguous() for x in (query, key, value))
        tokens, heads, width = query.shape
        places = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device)
        rows = torch.searchsorted(bounds, places, right=True)
        # For each token: the first that it sees, and the one after the last that sees it.
        starts, ends = bounds[rows - 1], bounds[rows]
        if window is not None:
            starts, ends = starts.maximum(places + 1 - window), ends.minimum(places + window)
        attended, log_sums = torch.empty_like(query), query.new_empty(tokens, heads, dtype=torch.float32)
        context.grid, context.scale = (width // SLICE.value, heads, triton.cdiv(tokens, BLOCK.value)), scale
        _attend[context.grid](
            query, key, value, attended, log_sums, starts, tokens, scale, heads, key.shape[1], width
        )
        context.save_for_backward(query, key, value, attended, log_sums, starts, ends)
        return attended

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, attended, log_sums, starts, ends = context.saved_tensors
        tokens, heads, width = query.shape
        dy = dy.contiguous()
        means = (dy * attended).sum(2, dtype=torch.float32)

        def gradient(own: Tensor, other: Tensor, paired: tuple[Any, Any], source: Tensor) -> Tensor:
            result, for_queries = torch.empty_like(query), own is query
            _differentiate[context.grid](
                *(own, other, *paired, source, result, log_sums, means, starts if for_queries else ends),
                *(tokens, context.scale, for_queries, heads, own.shape[1], other.shape[1], width),
            )
            return result if for_queries else result.unflatten(1, (own.shape[1], -1)).sum(2)

        return (
            gradient(query, key, (dy, value), key),
            gradient(key, query, (value, dy), query),
            gradient(key, query, (None, None), dy),
            *(None, None, None),
        )


# fmt: off
@triton.jit(do_not_specialize=["tokens"])
def _attend(
    query, key, value, attended, log_sums, starts, tokens, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr,
):
    first, columns = tl.program_id(2) * BLOCK, tl.program_id(0) * SLICE + tl.arange(0, SLICE)
    own = first + tl.arange(0, BLOCK)
    own_rows = _rows(own, tokens, HEADS, HEADS)
    own_starts = tl.load(starts + tl.minimum(own, tokens - 1))
    # Finite, since a block may hold no key that a query sees.
    largest = tl.full((BLOCK,), -1e30, tl.float32)
    sums, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, SLICE), tl.float32)
    start, end = tl.load(starts + first), tl.minimum(first + BLOCK, tokens)
    while start < end:
        other = start + tl.arange(0, BLOCK)
        other_rows = _rows(other, tokens, HEADS, KEY_HEADS)
        seen = (own_starts[:, None] <= other[None, :]) & (other[None, :] <= own[:, None])
        scores = _products(query, own_rows, key, other_rows, WIDTH) * scale
        scores = tl.where(seen, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        values = tl.load(value + other_rows[:, None] * WIDTH + columns[None, :])
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        largest, sums = new_largest, sums * fade + tl.sum(weights, 1)
        start += BLOCK
    result = (total / sums[:, None]).to(attended.dtype.element_ty)
    tl.store(attended + own_rows[:, None] * WIDTH + columns[None, :], result, (own < tokens)[:, None])
    tl.store(log_sums + own_rows, largest + tl.log(sums), (own < tokens) & (tl.program_id(0) == 0))


@triton.jit(do_not_specialize=["tokens"])
def _differentiate(
    own_side, other_side, own_paired, other_paired, source, result, log_sums, means, limits, tokens, scale,
    FOR_QUERIES: tl.constexpr, HEADS: tl.constexpr, OWN_HEADS: tl.constexpr, OTHER_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Sums `source` under the scores' gradient, or with no paired tensors under the attention weights."""
    first, columns = tl.program_id(2) * BLOCK, tl.program_id(0) * SLICE + tl.arange(0, SLICE)
    own, end = first + tl.arange(0, BLOCK), tl.minimum(first + BLOCK, tokens)
    own_rows = _rows(own, tokens, HEADS, OWN_HEADS)
    own_limits = tl.load(limits + tl.minimum(own, tokens - 1))
    if FOR_QUERIES:
        first = tl.load(limits + first)
    else:
        end = tl.load(limits + end - 1)
    total = tl.zeros((BLOCK, SLICE), tl.float32)
    while first < end:
        other = first + tl.arange(0, BLOCK)
        other_rows = _rows(other, tokens, HEADS, OTHER_HEADS)
        if FOR_QUERIES:
            seen = (own_limits[:, None] <= other[None, :]) & (other[None, :] <= own[:, None])
            query_rows = own_rows[:, None]
        else:
            seen = (own[:, None] <= other[None, :]) & (other[None, :] < own_limits[:, None])
            query_rows = other_rows[None, :]
        scores = _products(own_side, own_rows, other_side, other_rows, WIDTH) * scale
        weights = tl.where(seen, tl.exp(scores - tl.load(log_sums + query_rows)), 0.0)
        if own_paired is not None:
            paired = _products(own_paired, own_rows, other_paired, other_rows, WIDTH)
            weights *= (paired - tl.load(means + query_rows)) * scale
        sources = tl.load(source + other_rows[:, None] * WIDTH + columns[None, :])
        total = tl.dot(weights.to(sources.dtype), sources, total)
        first += BLOCK
    targets = result + _rows(own, tokens, HEADS, HEADS)[:, None] * WIDTH + columns[None, :]
    tl.store(targets, total.to(result.dtype.element_ty), (own < tokens)[:, None])


@triton.jit
def _rows(places, tokens, HEADS: tl.constexpr, STORED_HEADS: tl.constexpr):
    """Of this program's head, among [tokens x heads]. Places past the end repeat the last token."""
    return tl.minimum(places, tokens - 1) * STORED_HEADS + tl.program_id(1) // (HEADS // STORED_HEADS)


@triton.jit
def _products(left, left_rows, right, right_rows, WIDTH: tl.constexpr):
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        a = tl.load(left + left_rows[:, None] * WIDTH + columns[None, :])
        b = tl.load(right + right_rows[:, None] * WIDTH + columns[None, :])
        total = tl.dot(a, tl.trans(b), total)
    return total
# fmt: on
