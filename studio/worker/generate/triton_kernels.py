"""Decoding's work between the products, in Triton: the layers' kernels, and its own for the cache and draws.

Each compiles in about a second, once for a model's sizes. torch's compiler would take longer than a verdict.
"""

# Triton's language has no types that mypy can follow, and reads annotations as its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..engine.packed import kernels, layer_kernels
from . import drawing, paged_cache, triton_attention


class TritonKernels(kernels.Kernels):
    def __init__(self) -> None:
        super().__init__(compiled=False)

    def over(self, tokens: int, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return REPLACEMENTS.get(function, function)(*arguments, **options)


def block_log_sums(logits: Tensor, factors: Tensor) -> Tensor:
    sums = logits.new_empty(len(logits), triton.cdiv(logits.shape[1], drawing.BLOCK))
    _block_log_sums[tuple(sums.shape)](
        logits.contiguous(), factors, sums, factors.stride(0), logits.shape[1], drawing.BLOCK, num_warps=1
    )
    return sums


def recur_in_seats(seats: Tensor, states: Tensor, *inputs: Tensor) -> Tensor:
    query, _, value, _, _ = inputs
    recalled, (_, heads, depth, width) = value.new_empty(value.shape), states.shape
    _recur[(len(seats), heads, triton.cdiv(width, 32))](
        *(seats, states, *(x.contiguous() for x in inputs), recalled, seats.stride(0), depth**-0.5),
        *(heads, query.shape[1], depth, width, triton.next_power_of_2(depth), 32),
    )
    return recalled


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    **layer_kernels.REPLACEMENTS,
    drawing.block_log_sums: block_log_sums,
    paged_cache.attend_to_pages: triton_attention.attend_to_pages,
    paged_cache.recur_in_seats: recur_in_seats,
}


# fmt: off
@triton.jit
def _block_log_sums(logits, factors, sums, factor_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * WIDTH + columns, columns < WIDTH, -float("inf"))
    x *= tl.load(factors + row * factor_stride)
    # Finite, since a constraint may rule a whole block out.
    largest = tl.maximum(tl.max(x), -1e38)
    tl.store(sums + row * tl.num_programs(1) + block, largest + tl.log(tl.sum(tl.exp(x - largest))))


@triton.jit(do_not_specialize=["seat_stride"])
def _recur(
    seats, states, query, key, value, log_decay, strength, recalled, seat_stride, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr,
):
    """The delta rule for one token, on some columns of one head's state."""
    row, head = tl.program_id(0), tl.program_id(1)
    lines, columns = tl.arange(0, LINES), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    own, shared = row * HEADS + head, (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * DEPTH + lines
    first_line = (tl.load(seats + row * seat_stride) * HEADS + head) * DEPTH
    places = states + (first_line + lines[:, None]) * WIDTH + columns[None, :]
    inside = (lines < DEPTH)[:, None] & (columns < WIDTH)[None, :]
    q = tl.load(query + shared, lines < DEPTH, 0.0).to(tl.float32)[:, None]
    k = tl.load(key + shared, lines < DEPTH, 0.0).to(tl.float32)[:, None]
    v = tl.load(value + own * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    state = tl.load(places, inside, 0.0) * tl.exp(tl.load(log_decay + own).to(tl.float32))
    state += k * ((v - tl.sum(k * state, 0)) * tl.load(strength + own).to(tl.float32))[None, :]
    tl.store(places, state, inside)
    tl.store(recalled + own * WIDTH + columns, tl.sum(q * state, 0) * scale, columns < WIDTH)
# fmt: on
