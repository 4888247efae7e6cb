"""Attention for one new token in each row, over its pages where they lie.

A program takes all the queries that share a key head. If there are too few of those to fill a GPU, each row's
keys are split among several programs, whose results a second kernel combines.
"""

# Triton's language has no types that mypy can follow, and reads annotations as its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from .paged_cache import PAGE, DecodeContext

MOST_SPLITS = 32
# Of one block of keys. With its values and the next block's, that fits any Ampere card's shared memory.
BLOCK_BYTES = 2**14


def attend_to_pages(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    context: DecodeContext,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    query, key, value = (
        x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (query, key, value)
    )
    (rows, heads, depth), (_, key_heads, width), table = query.shape, value.shape, context.table
    splits = max(1, min(MOST_SPLITS, 2 * table.shape[1] // (rows * key_heads)))
    attended = query.new_empty(rows, heads, width)
    parts = query.new_empty(rows, heads, splits, width, dtype=torch.float32)
    log_sums = parts.new_empty(rows, heads, splits)
    padded = [max(16, triton.next_power_of_2(size)) for size in (heads // key_heads, depth, width)]
    block = max(16, min(128, BLOCK_BYTES // (padded[1] * query.element_size())))
    _attend[(rows, key_heads, splits)](
        *(query, key, value, keys, values, sinks, context.positions, table, attended, parts, log_sums),
        *(
            query.stride(0),
            key.stride(0),
            value.stride(0),
            table.stride(0),
            keys.shape[1],
            window or 2**30,
            scale,
        ),
        *(heads // key_heads, depth, width, *padded, block, PAGE),
    )
    if splits > 1:
        _combine[(rows * heads,)](parts, log_sums, attended, splits, width, padded[2], MOST_SPLITS)
    return attended


# fmt: off
@triton.jit(do_not_specialize=["table_stride", "slots", "window"])
def _attend(
    query, key, value, keys, values, sinks, positions, table, attended, parts, log_sums,
    query_stride, key_stride, value_stride, table_stride, slots, window, scale,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    MEMBERS: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, PAGE: tl.constexpr,
):
    """Keys are `DEPTH` wide and values `WIDTH`. The next three sizes are the first three, padded."""
    row, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    members, lines, columns = tl.arange(0, MEMBERS), tl.arange(0, LINES), tl.arange(0, COLUMNS)
    is_member, is_line, is_column = members < GROUP, lines < DEPTH, columns < WIDTH
    heads, first_slot = key_head * GROUP + members, key_head.to(tl.int64) * slots
    position, pages = tl.load(positions + row).to(tl.int32), table + row * table_stride
    queries = query + row * query_stride + heads[:, None] * DEPTH + lines[None, :]
    q = tl.load(queries, is_member[:, None] & is_line[None, :], 0.0)

    # The first split stores the new token, and starts from it and the sink. No program reads it back.
    new_key = tl.load(key + row * key_stride + key_head * DEPTH + lines, is_line, 0.0)
    new_value = tl.load(value + row * value_stride + key_head * WIDTH + columns, is_column, 0.0)
    new_slot = first_slot + tl.load(pages + position // PAGE) * PAGE + position % PAGE
    tl.store(keys + new_slot * DEPTH + lines, new_key, is_line & (split == 0))
    tl.store(values + new_slot * WIDTH + columns, new_value, is_column & (split == 0))
    own = tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    sink = tl.full((MEMBERS,), -1e30, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, is_member, 0.0).to(tl.float32)
    largest = tl.maximum(own, sink)
    share = tl.where(split == 0, tl.exp(own - largest), 0.0)
    sums = share + tl.where(split == 0, tl.exp(sink - largest), 0.0)
    total = share[:, None] * new_value.to(tl.float32)[None, :]

    oldest = tl.maximum(position + 1 - window, 0)
    span = tl.cdiv(position - oldest, splits * BLOCK) * BLOCK
    start = oldest + split * span
    end = tl.minimum(start + span, position)
    for first in range(start, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        seen = places < end
        kept = (first_slot + tl.load(pages + places // PAGE, seen, 0) * PAGE + places % PAGE)[:, None]
        k = tl.load(keys + kept * DEPTH + lines[None, :], seen[:, None] & is_line[None, :], 0.0)
        v = tl.load(values + kept * WIDTH + columns[None, :], seen[:, None] & is_column[None, :], 0.0)
        scores = tl.where(seen[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        largest, sums = new_largest, sums * fade + tl.sum(weights, 1)

    targets, inside = row * tl.num_programs(1) * GROUP + heads, is_member[:, None] & is_column[None, :]
    # A split may have had no key, or none that counts beside the new one.
    sums = tl.maximum(sums, 1e-30)
    total /= sums[:, None]
    if splits == 1:
        tl.store(attended + targets[:, None] * WIDTH + columns[None, :], total, inside)
    else:
        tl.store(parts + (targets * splits + split)[:, None] * WIDTH + columns[None, :], total, inside)
        tl.store(log_sums + targets * splits + split, largest + tl.log(sums), is_member)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    parts, log_sums, attended, splits, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
):
    head, split, columns = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    sums = tl.load(log_sums + head * splits + split, split < splits, -float("inf"))
    inside = (split < splits)[:, None] & (columns < WIDTH)[None, :]
    found = tl.load(parts + (head * splits + split)[:, None] * WIDTH + columns[None, :], inside, 0.0)
    shares = tl.exp(sums - tl.max(sums))
    total = tl.sum(found * shares[:, None], 0) / tl.sum(shares)
    tl.store(attended + head * WIDTH + columns, total, columns < WIDTH)
# fmt: on
