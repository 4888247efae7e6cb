"""Decoding's work between the products, in one Triton kernel for each function of torch's that it replaces.

Each compiles in about a second, once for a model's sizes. torch's compiler would take longer than a verdict.
"""

# Triton's language has no types that mypy can follow, and reads annotations as its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..engine.packed import kernels
from . import drawing, paged_cache, triton_attention


class TritonKernels(kernels.Kernels):
    def __init__(self) -> None:
        super().__init__(compiled=False)

    def over(self, tokens: int, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return REPLACEMENTS.get(function, function)(*arguments, **options)


def add_and_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = residual if update is None else residual.new_empty(residual.shape)
    normed, width = residual.new_empty(residual.shape, dtype=dtype), residual.shape[1]
    _add_and_norm[(len(residual),)](
        *(
            residual,
            update,
            weight,
            total,
            normed,
            residual.stride(0),
            0 if update is None else update.stride(0),
        ),
        *(epsilon, offset, width, triton.next_power_of_2(width)),
        num_warps=8,
    )
    return total, normed


def norm(x: Tensor, *rest: Any) -> Tensor:
    return add_and_norm(x, None, *rest)[1]


def norm_and_rotate(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    weights: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    epsilon: float = 0.0,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    (tokens, heads, width), turned = query.shape, (query.new_empty(query.shape), key.new_empty(key.shape))
    _rotate[(tokens, heads + key.shape[1])](
        *(query, key, *turned, *weights, cos, sin, query.stride(0), key.stride(0), epsilon, offset),
        *(heads, key.shape[1], width, cos.shape[-1], triton.next_power_of_2(width)),
        num_warps=1,
    )
    return turned


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    result, width = gate.new_empty(gate.shape), gate.shape[1]
    grid = len(gate), triton.cdiv(width, 1024)
    _gate[grid](gate, up, result, gate.stride(0), up.stride(0), gelu, width, 1024)
    return result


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
    kernels.add_and_norm: add_and_norm,
    kernels.norm: norm,
    kernels.rotate: norm_and_rotate,
    kernels.norm_and_rotate: norm_and_rotate,
    kernels.silu_gate: partial(gated, gelu=False),
    kernels.gelu_gate: partial(gated, gelu=True),
    drawing.block_log_sums: block_log_sums,
    paged_cache.attend_to_pages: triton_attention.attend_to_pages,
    paged_cache.recur_in_seats: recur_in_seats,
}


# fmt: off
@triton.jit
def _add_and_norm(
    residual, update, weight, total, normed, residual_stride, update_stride, epsilon, offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    factors = tl.load(weight + columns, inside).to(tl.float32) + offset
    x = tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + row * update_stride + columns, inside, 0.0).to(tl.float32)
        tl.store(total + row * WIDTH + columns, x, inside)
    tl.store(normed + row * WIDTH + columns, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * factors, inside)


@triton.jit
def _rotate(
    query, key, turned_query, turned_key, query_weight, key_weight, cos, sin, query_stride, key_stride,
    epsilon, offset, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):
    token, head, weight = tl.program_id(0).to(tl.int64), tl.program_id(1), query_weight
    if head < HEADS:
        source = query + token * query_stride + head * WIDTH
        target = turned_query + (token * HEADS + head) * WIDTH
    else:
        source = key + token * key_stride + (head - HEADS) * WIDTH
        target = turned_key + (token * KEY_HEADS + head - HEADS) * WIDTH
    columns = tl.arange(0, BLOCK)
    inside, turns = columns < WIDTH, columns < 2 * HALF
    partners = (columns + HALF) % (2 * HALF)
    x = tl.load(source + columns, inside, 0.0).to(tl.float32)
    partner = tl.load(source + partners).to(tl.float32)
    if query_weight is not None:
        if head >= HEADS:
            weight = key_weight
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
        x *= scale * (tl.load(weight + columns, inside).to(tl.float32) + offset)
        partner *= scale * (tl.load(weight + partners).to(tl.float32) + offset)
    angles = token * HALF + columns % HALF
    partner = tl.where(columns < HALF, -partner, partner)
    turned = x * tl.load(cos + angles) + partner * tl.load(sin + angles)
    tl.store(target + columns, tl.where(turns, turned, x), inside)


@triton.jit
def _gate(
    gate, up, result, gate_stride, up_stride, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    y = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    # (1 + tanh(z)) / 2 is sigmoid(2z).
    inner = 1.5957691216 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(result + row * WIDTH + columns, x * tl.sigmoid(inner) * y, inside)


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
