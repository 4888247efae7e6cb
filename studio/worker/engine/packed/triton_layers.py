"""The Triton side of `layer_kernels.py`. Arithmetic is in 32 bits, and a program takes part of one token."""

# Triton's language has no types that mypy can follow, and reads annotations as its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl


# fmt: off
@triton.jit
def add_and_norm(
    residual, update, weight, total, normed, residual_stride, update_stride, epsilon, offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = _load(residual + row * residual_stride + columns, inside)
    if update is not None:
        x += _load(update + row * update_stride + columns, inside)
        tl.store(total + row * WIDTH + columns, x, inside)
    factors = _load(weight + columns, inside) + offset
    tl.store(normed + row * WIDTH + columns, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * factors, inside)


@triton.jit
def add_and_norm_backward(
    total, weight, dnormed, dtotal, dx, epsilon, offset, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = _load(total + places, inside)
    dy = _load(dnormed + places, inside) * (_load(weight + columns, inside) + offset)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    result = scale * (dy - x * (scale * scale * tl.sum(dy * x) / WIDTH))
    if dtotal is not None:
        result += _load(dtotal + places, inside)
    tl.store(dx + places, result, inside)


@triton.jit
def rotate(
    query, key, query_out, key_out, dquery, dkey, query_weight, key_weight, cos, sin,
    query_stride, key_stride, epsilon, offset, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, HALF: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):
    """Given `dquery` and `dkey`, it writes the gradients of `query` and `key` instead."""
    first, query_blocks = tl.program_id(1) * LINES, tl.cdiv(HEADS, LINES)
    if tl.program_id(1) < query_blocks:
        _rotate_heads(
            query, query_out, dquery, query_weight, cos, sin, query_stride, epsilon, offset, first,
            HEADS, WIDTH, HALF, LINES, BLOCK,
        )
    else:
        _rotate_heads(
            key, key_out, dkey, key_weight, cos, sin, key_stride, epsilon, offset,
            first - query_blocks * LINES, KEY_HEADS, WIDTH, HALF, LINES, BLOCK,
        )


@triton.jit
def _rotate_heads(
    x, out, dy, weight, cos, sin, stride, epsilon, offset, first_head,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):
    token, heads = tl.program_id(0).to(tl.int64), first_head + tl.arange(0, LINES)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    turns = columns < HALF
    inside, places = (heads < HEADS) & turns, heads * WIDTH + columns
    source, target = token * stride + places, token * HEADS * WIDTH + places
    c, s = _load(cos + token * HALF + columns, turns), _load(sin + token * HALF + columns, turns)
    if dy is None or weight is not None:
        a, b = _load(x + source, inside), _load(x + source + HALF, inside)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / WIDTH + epsilon)
        for_a, for_b = _load(weight + columns, turns) + offset, _load(weight + HALF + columns, turns) + offset
    if dy is None:
        if weight is not None:
            a, b = a * scale * for_a, b * scale * for_b
        first, second = a * c - b * s, b * c + a * s
    else:
        da, db = _load(dy + target, inside), _load(dy + target + HALF, inside)
        first, second = da * c + db * s, db * c - da * s
        if weight is not None:
            first, second = first * for_a, second * for_b
            along = scale * scale * tl.sum(first * a + second * b, 1)[:, None] / WIDTH
            first, second = scale * (first - a * along), scale * (second - b * along)
    tl.store(out + target, first, inside)
    tl.store(out + target + HALF, second, inside)
    # What a partial rotation leaves as it is.
    for start in tl.static_range(2 * HALF, WIDTH, BLOCK):
        left = (heads < HEADS) & (start + columns < WIDTH)
        if dy is None:
            tl.store(out + target + start, tl.load(x + source + start, left), left)
        else:
            tl.store(out + target + start, tl.load(dy + target + start, left), left)


@triton.jit
def gate(
    gates, ups, dy, out, dup, gate_stride, up_stride,
    GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    """Given `dy`, it writes the gates' gradient to `out`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row * WIDTH + columns, columns < WIDTH
    x, up = _load(gates + row * gate_stride + columns, inside), _load(ups + row * up_stride + columns, inside)
    # (1 + tanh(z)) / 2 is sigmoid(2z).
    share = tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x) if GELU else x)
    if dy is None:
        tl.store(out + places, x * share * up, inside)
    else:
        slope = 1.5957691216 * (1 + 3 * 0.044715 * x * x) if GELU else 1.0
        gradient = _load(dy + places, inside)
        tl.store(out + places, gradient * up * share * (1 + x * (1 - share) * slope), inside)
        tl.store(dup + places, gradient * x * share, inside)


@triton.jit(do_not_specialize_on_alignment=["token_keys"])
def drop(x, token_keys, column_keys, rate, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside, chance = row * WIDTH + columns, columns < WIDTH, tl.load(rate)
    bits = ((tl.load(token_keys + row) * tl.load(column_keys + columns, inside, 0)) >> 8) & 0xFFFFFF
    kept = bits.to(tl.float32) * (1.0 / 0x1000000) >= chance
    tl.store(out + places, tl.where(kept, _load(x + places, inside) / (1 - chance), 0.0), inside)


@triton.jit
def round_rows(x, rounded, scales, largest, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = _load(x + places, inside)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / largest
    tl.store(rounded + places, (values * (1 / scale)).to(rounded.dtype.element_ty), inside)
    tl.store(scales + tl.program_id(0), scale)


@triton.jit
def log_probabilities(
    logits, targets, scores, log_sums, temperature, scale, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    largest, sums = -1e30, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = _shaped(_load(logits + row * WIDTH + columns, columns < WIDTH), scale, cap) * (1 / temperature)
        x = tl.where(columns < WIDTH, x, -1e30)
        new_largest = tl.maximum(largest, tl.max(x))
        sums = sums * tl.exp(largest - new_largest) + tl.sum(tl.exp(x - new_largest))
        largest = new_largest
    log_sum = largest + tl.log(sums)
    wanted = _shaped(tl.load(logits + row * WIDTH + tl.load(targets + row)).to(tl.float32), scale, cap)
    tl.store(scores + row, wanted * (1 / temperature) - log_sum)
    tl.store(log_sums + row, log_sum)


@triton.jit(do_not_specialize_on_alignment=["dscores"])
def log_probabilities_backward(
    logits, targets, log_sums, dscores, dlogits, temperature, scale, cap,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row * WIDTH + columns, columns < WIDTH
    x = _shaped(_load(logits + places, inside), scale, cap)
    chances = tl.exp(x * (1 / temperature) - tl.load(log_sums + row))
    gradient = tl.where(columns == tl.load(targets + row), 1 - chances, -chances)
    if cap is not None:
        gradient *= 1 - (x / cap) * (x / cap)
    tl.store(dlogits + places, gradient * (tl.load(dscores + row) * scale / temperature), inside)


@triton.jit
def _shaped(logits, scale, cap):
    logits *= scale
    if cap is not None:
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
    return logits


@triton.jit
def _load(places, inside):
    return tl.load(places, inside, 0.0).to(tl.float32)
# fmt: on
