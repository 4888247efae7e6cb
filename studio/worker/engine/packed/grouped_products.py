"""The experts' products on a GPU, in Triton. 4-bit weights are unpacked a tile at a time, inside the product.

The routing stays on the device: enough programs start for any routing, and each finds its own expert.
Widths are constants of a kernel, and the number of tokens is not, so a new number compiles nothing.
"""

# Triton's language has no types that mypy can follow, and reads annotations as its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import expert_weights
from .expert_weights import FourBitStack, Stack

GROUP = tl.constexpr(expert_weights.GROUP)


class Tile(NamedTuple):
    picks: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    # On Hopper, a limit that lets two programs share a core: one unpacks while the other multiplies.
    registers: int | None = None


# All but Hopper's fit a consumer card's 99 KiB of shared memory. benchmarks/experts.py compares others.
TILES = {
    "16 bits": Tile(128, 128, 64, 8, 3, 128),
    "16 bits on Hopper": Tile(128, 256, 64, 8, 4),
    "32 bits": Tile(128, 128, 32, 8, 3),
    "4 bits": Tile(128, 128, 64, 8, 3, 128),
    "narrow": Tile(64, 32, 64, 4, 4),
    "decoding": Tile(16, 64, 128, 4, 3),
    "outer": Tile(32, 128, 128, 8, 3),
}
# With no more picks than this for the average expert, the time goes into reading weights.
FEW_PICKS = 16


class TiledProducts:
    """`GroupedProducts` with no word from the device to the host."""

    def __init__(self, order: Tensor, bounds: Tensor) -> None:
        self._order, self._bounds = order, bounds
        self._picks, self._experts = len(order), len(bounds) - 1
        self._decoding = self._picks <= FEW_PICKS * self._experts

    def multiply(
        self, x: Tensor, stack: Stack, bias: Tensor | None = None, plus: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        _, outputs, inputs = stack.shape
        tile = self._tile(stack)
        result = x.new_empty(self._picks, outputs)
        narrow, second = (plus[0], self._readable(plus[1], x.dtype)) if plus else (None, None)
        # Every expert may end in a tile that is partly empty.
        most_tiles = min(self._picks, self._picks // tile.picks + self._experts)
        _multiply[triton.cdiv(outputs, tile.outputs), most_tiles](
            x,
            result,
            self._order,
            self._bounds,
            bias=bias,
            narrow=narrow,
            second=second,
            **self._arguments_for(stack, x.dtype),
            **_strides("SECOND", second),
            RANK=0 if narrow is None else narrow.shape[1],
            PICKS_PER_ROW=self._picks // len(x),
            EXPERTS=self._experts,
            OUTPUTS=outputs,
            INPUTS=inputs,
            TILE_EXPERTS=triton.next_power_of_2(self._experts),
            TILE_PICKS=tile.picks,
            TILE_OUTPUTS=tile.outputs,
            TILE_INPUTS=tile.inputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **({"maxnreg": tile.registers} if _is_hopper(x.device) else {}),
        )
        return result

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        tile, outputs, inputs = TILES["outer"], left.shape[1], right.shape[1]
        tile_outputs, tile_inputs = _fit(tile.outputs, outputs), _fit(tile.inputs, inputs)
        result = left.new_empty(self._experts, outputs, inputs, dtype=torch.float32)
        _outer[triton.cdiv(inputs, tile_inputs), triton.cdiv(outputs, tile_outputs), self._experts](
            left,
            right,
            result,
            self._order,
            self._bounds,
            PICKS_PER_LEFT=self._picks // len(left),
            PICKS_PER_RIGHT=self._picks // len(right),
            OUTPUTS=outputs,
            INPUTS=inputs,
            TILE_PICKS=tile.picks,
            TILE_OUTPUTS=tile_outputs,
            TILE_INPUTS=tile_inputs,
            num_warps=tile.warps if min(tile_outputs, tile_inputs) > 32 else 4,
            num_stages=tile.stages,
        )
        return result

    def _tile(self, stack: Stack) -> Tile:
        if self._decoding:
            return TILES["decoding"]
        if isinstance(stack, FourBitStack):
            return TILES["4 bits"]
        if stack.shape[1] <= 2 * TILES["narrow"].outputs:
            return TILES["narrow"]._replace(outputs=_fit(TILES["narrow"].outputs, stack.shape[1]))
        wide = TILES["16 bits on Hopper"]
        # A tile that is partly empty costs more than its width saves.
        if stack.element_size() == 2 and _is_hopper(stack.device) and stack.shape[1] % wide.outputs == 0:
            return wide
        return TILES[f"{8 * stack.element_size()} bits"]

    def _readable(self, stack: Tensor, dtype: torch.dtype) -> Tensor:
        """An adapter's B interleaves the experts. Unless few are picked, a copy repays."""
        if self._decoding or stack.stride(0) != 1:
            return stack
        return stack.new_empty(stack.shape, dtype=dtype).copy_(stack)

    def _arguments_for(self, stack: Stack, dtype: torch.dtype) -> dict[str, Any]:
        if not isinstance(stack, FourBitStack):
            stack = self._readable(stack, dtype)
            return {"weights": stack, **_strides("STACK", stack)}
        has_ptx = stack.codes.is_cuda and not torch.version.hip and dtype != torch.float32
        return {
            "weights": stack.codes.view(torch.int32),
            "values": None if has_ptx else _table(stack.values, stack.codes.device),
            "scales": stack.scales,
            "scale_values": stack.scale_values,
            "outer_scales": stack.outer_scales,
            "scale_offset": stack.scale_offset,
            "BLOCK": stack.block,
            "OUTER_BLOCK": stack.outer_block,
            "TRANSPOSED": stack.transposed,
            "HIGH_HALF_FIRST": stack.high_half_first,
            "PTX": unpacking_ptx(stack.values, stack.high_half_first, dtype) if has_ptx else None,
        }


@cache
def _is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    )


def _fit(largest: int, width: int) -> int:
    return min(largest, max(16, 1 << (width - 1).bit_length()))


def _strides(name: str, stack: Tensor | None) -> dict[str, int]:
    keys = (f"{name}_EXPERT", f"{name}_OUTPUT", f"{name}_INPUT")
    return {} if stack is None else dict(zip(keys, stack.stride(), strict=True))


@cache
def _table(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


@cache
def unpacking_ptx(values: tuple[float, ...], high_half_first: bool, dtype: torch.dtype) -> str:
    """Eight weights ($0 to $7) from a word of codes ($8) and a scale ($9), in three instructions each.

    `prmt` picks four bytes out of eight, so it is a table of eight entries that needs no memory. The values'
    low and high bytes each make two such tables, and a code's top bit chooses between the two.
    """
    table = torch.tensor(values, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2)
    low, high = ([hex(word) for word in table[:, n].contiguous().view(torch.uint32).tolist()] for n in (0, 1))
    kind = "bf16x2" if dtype == torch.bfloat16 else "f16x2"
    lines = [
        ".reg .b32 entry, side, first, second, low, high, pair, scale, zero",
        "mov.b32 scale, {$9, $9}",
        "mov.b32 zero, 0x80008000",
        "and.b32 entry, $8, 0x77777777",
        "shr.b32 side, $8, 1",
        "and.b32 side, side, 0x44444444",
        "or.b32 side, side, 0x32103210",
    ]
    for start in (0, 4):
        if start:
            lines += ["shr.b32 entry, entry, 16", "shr.b32 side, side, 16"]
        for name, words in (("low", low), ("high", high)):
            lines += [
                f"prmt.b32 first, {words[0]}, {words[1]}, entry",
                f"prmt.b32 second, {words[2]}, {words[3]}, entry",
                f"prmt.b32 {name}, first, second, side",
            ]
        for place, order in ((0, ("0x5140", "0x4051")), (2, ("0x7362", "0x6273"))):
            lines += [
                f"prmt.b32 pair, low, high, {order[high_half_first]}",
                f"fma.rn.{kind} pair, pair, scale, zero",
                f"mov.b32 {{${start + place}, ${start + place + 1}}}, pair",
            ]
    return "{\n" + "".join(f"{line};\n" for line in lines) + "}"


# fmt: off
@triton.jit
def _multiply(
    x, result, order, bounds, weights, bias, narrow, second,
    RANK: tl.constexpr, PICKS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr, TILE_PICKS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
    STACK_EXPERT: tl.constexpr = 0, STACK_OUTPUT: tl.constexpr = 0, STACK_INPUT: tl.constexpr = 0,
    SECOND_EXPERT: tl.constexpr = 0, SECOND_OUTPUT: tl.constexpr = 0, SECOND_INPUT: tl.constexpr = 0,
    values=None, scales=None, scale_values=None, outer_scales=None, scale_offset=None,
    BLOCK: tl.constexpr = 0, OUTER_BLOCK: tl.constexpr = 0, TRANSPOSED: tl.constexpr = False,
    HIGH_HALF_FIRST: tl.constexpr = False, PTX: tl.constexpr = None,
):
    expert, first_place = _find_tile(bounds, EXPERTS, TILE_EXPERTS, TILE_PICKS)
    if expert >= EXPERTS:
        return
    places = first_place + tl.arange(0, TILE_PICKS)
    present = places < tl.load(bounds + expert + 1)
    # Absent rows must not be read. They share one address, for which all cores would queue.
    picks = tl.load(order + places, present, 0)
    rows = x + picks // PICKS_PER_ROW * INPUTS
    first_output = tl.program_id(0) * TILE_OUTPUTS
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)

    total = tl.zeros((TILE_PICKS, TILE_OUTPUTS), tl.float32)
    if scales is None:
        total = _add_product(
            total, rows, present, weights + expert.to(tl.int64) * STACK_EXPERT, outputs,
            STACK_OUTPUT, STACK_INPUT, OUTPUTS, INPUTS, TILE_INPUTS,
        )
    else:
        total = _add_four_bit_product(
            total, rows, present, expert, first_output, weights, values, scales, scale_values, outer_scales,
            scale_offset, BLOCK, OUTER_BLOCK, TRANSPOSED, HIGH_HALF_FIRST, PTX,
            OUTPUTS, INPUTS, TILE_OUTPUTS, TILE_INPUTS,
        )
    if narrow is not None:
        total = _add_product(
            total, narrow + picks * RANK, present, second + expert.to(tl.int64) * SECOND_EXPERT, outputs,
            SECOND_OUTPUT, SECOND_INPUT, OUTPUTS, RANK, 16,
        )
    inside = _below(outputs, OUTPUTS, TILE_OUTPUTS)
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + outputs, inside, 0.0).to(tl.float32)[None, :]
    targets = result + picks[:, None] * OUTPUTS + outputs[None, :]
    tl.store(targets, total.to(result.dtype.element_ty), present[:, None] & inside[None, :])


@triton.jit
def _find_tile(bounds, EXPERTS: tl.constexpr, TILE_EXPERTS: tl.constexpr, TILE_PICKS: tl.constexpr):
    """This program's expert, and its first place in the order. A spare program's is past the last expert."""
    experts = tl.arange(0, TILE_EXPERTS)
    starts = tl.load(bounds + experts, experts < EXPERTS, 0)
    tiles = (tl.load(bounds + experts + 1, experts < EXPERTS, 0) - starts + TILE_PICKS - 1) // TILE_PICKS
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tl.program_id(1)).to(tl.int32))
    first_places = starts + (tl.program_id(1) - tiles_so_far + tiles) * TILE_PICKS
    return expert, tl.sum(tl.where(experts == expert, first_places, 0))


@triton.jit
def _below(indices, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """A mask that the compiler drops where tiles fill the width."""
    return (indices < WIDTH) | (WIDTH % TILE == 0)


@triton.jit
def _add_product(
    total, rows, present, matrix, outputs, OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):
    wanted = _below(outputs, OUTPUTS, outputs.shape[0])[None, :]
    for start in range(0, INPUTS, TILE_INPUTS):
        inputs = start + tl.arange(0, TILE_INPUTS)
        inside = _below(inputs, INPUTS, TILE_INPUTS)
        x = tl.load(rows[:, None] + inputs[None, :], present[:, None] & inside[None, :], 0.0)
        places = inputs[:, None] * INPUT_STRIDE + outputs[None, :] * OUTPUT_STRIDE
        tile = tl.load(matrix + places, inside[:, None] & wanted, 0.0)
        total = tl.dot(x, tile.to(x.dtype), total, input_precision="ieee")
    return total


@triton.jit
def _add_four_bit_product(
    total, rows, present, expert, first_output, words, values, scales, scale_values, outer_scales,
    scale_offset, BLOCK: tl.constexpr, OUTER_BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr,
    HIGH_HALF_FIRST: tl.constexpr, PTX: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):
    """A tile is read as it is stored, in groups: four words of eight codes, which share a scale."""
    ROWS: tl.constexpr = TILE_INPUTS if TRANSPOSED else TILE_OUTPUTS
    COLUMNS: tl.constexpr = TILE_OUTPUTS if TRANSPOSED else TILE_INPUTS
    # In one dimension, so that neighbouring threads read neighbouring groups.
    in_tile = tl.arange(0, ROWS * COLUMNS // GROUP)
    row, column = in_tile // (COLUMNS // GROUP), in_tile % (COLUMNS // GROUP) * GROUP
    if TRANSPOSED:
        inputs_at, outputs_at = row, first_output + column
        groups = inputs_at * (OUTPUTS // GROUP) + outputs_at // GROUP
    else:
        inputs_at, outputs_at = column, first_output + row
        groups = outputs_at * (INPUTS // GROUP) + inputs_at // GROUP
    STEP: tl.constexpr = TILE_INPUTS * (OUTPUTS // GROUP) if TRANSPOSED else TILE_INPUTS // GROUP
    first_group = expert * (OUTPUTS * INPUTS // GROUP)
    words += first_group.to(tl.int64) * 4
    wanted = _below(outputs_at, OUTPUTS, TILE_OUTPUTS)

    blocks = (first_group + groups) // (BLOCK // GROUP)
    there = wanted & (inputs_at < INPUTS)
    stored, outer = _load_scales(scales, outer_scales, blocks, there, OUTER_BLOCK)
    scale = _decode_scales(stored, outer, scale_values, scale_offset)
    for step in range(0, (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS):
        start = step * TILE_INPUTS
        # Triton fetches only wide loads ahead, so the next tile's scales are asked for by hand.
        blocks = (first_group + groups + (step + 1) * STEP) // (BLOCK // GROUP)
        there = wanted & (start + TILE_INPUTS + inputs_at < INPUTS)
        stored, outer = _load_scales(scales, outer_scales, blocks, there, OUTER_BLOCK)

        inputs = start + tl.arange(0, TILE_INPUTS)
        has_input = _below(inputs, INPUTS, TILE_INPUTS)
        x = tl.load(rows[:, None] + inputs[None, :], present[:, None] & has_input[None, :], 0.0)
        inside = wanted & _below(start + inputs_at, INPUTS, TILE_INPUTS)
        places = (groups + step * STEP)[:, None] * 4 + tl.arange(0, 4)[None, :]
        codes = tl.load(words + places, inside[:, None], 0)
        tile = _unpack(codes, scale.to(x.dtype)[:, None], values, HIGH_HALF_FIRST, PTX, ROWS, COLUMNS)
        if not TRANSPOSED:
            tile = tl.trans(tile)
        total = tl.dot(x, tile, total, input_precision="ieee")
        scale = _decode_scales(stored, outer, scale_values, scale_offset)
    return total


@triton.jit
def _load_scales(scales, outer_scales, blocks, there, OUTER_BLOCK: tl.constexpr):
    outer = 1.0
    if outer_scales is not None:
        outer = tl.load(outer_scales + blocks // OUTER_BLOCK, there, 0.0)
    return tl.load(scales + blocks, there, 0), outer


@triton.jit
def _decode_scales(stored, outer, scale_values, scale_offset):
    if scale_values is not None:
        scale = tl.load(scale_values + stored.to(tl.int32)) * outer + tl.load(scale_offset)
    elif stored.dtype == tl.uint8:
        # MXFP4's byte is a float's exponent.
        scale = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scale = stored
    return scale


@triton.jit
def _unpack(
    codes, scale, values, HIGH_HALF_FIRST: tl.constexpr, PTX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """The matrix that [groups, 4] words stand for."""
    if PTX is None:
        shifts = 4 * (tl.arange(0, 8) ^ (1 if HIGH_HALF_FIRST else 0))
        found = tl.load(values + ((codes[:, :, None] >> shifts[None, None, :]) & 15))
        weights = tl.reshape(found.to(scale.dtype) * scale[:, :, None], (ROWS, COLUMNS))
    else:
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            PTX, "=h,=h,=h,=h,=h,=h,=h,=h,r,h", [codes, scale.to(tl.int16, bitcast=True)],
            dtype=(tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
            is_pure=True, pack=1,
        )
        bits = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
        # Triton 3.6 fails to compile for Hopper if the reshape comes last.
        weights = tl.reshape(bits, (ROWS, COLUMNS)).to(scale.dtype, bitcast=True)
    return weights


@triton.jit
def _outer(
    left, right, result, order, bounds, PICKS_PER_LEFT: tl.constexpr, PICKS_PER_RIGHT: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE_PICKS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):
    expert = tl.program_id(2)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    inputs = tl.program_id(0) * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
    has_output, has_input = _below(outputs, OUTPUTS, TILE_OUTPUTS), _below(inputs, INPUTS, TILE_INPUTS)
    end = tl.load(bounds + expert + 1)
    total = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
    for start in range(tl.load(bounds + expert), end, TILE_PICKS):
        places = start + tl.arange(0, TILE_PICKS)
        picks = tl.load(order + places, places < end, 0)[:, None]
        present = (places < end)[:, None]
        dy = tl.load(left + picks // PICKS_PER_LEFT * OUTPUTS + outputs, present & has_output, 0.0)
        x = tl.load(right + picks // PICKS_PER_RIGHT * INPUTS + inputs, present & has_input, 0.0)
        total = tl.dot(tl.trans(dy), x, total, input_precision="ieee")
    targets = result + expert.to(tl.int64) * (OUTPUTS * INPUTS) + outputs[:, None] * INPUTS + inputs[None, :]
    tl.store(targets, total, has_output[:, None] & has_input[None, :])
# fmt: on
