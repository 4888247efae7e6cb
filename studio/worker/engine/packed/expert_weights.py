"""The experts' matrices and adapters, read from the loaded model where they lie, with no copy.

A *stack* is one matrix for each expert. Whatever its storage, it stands for [experts, outputs, inputs].
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..interface import UnsuitableError

# This many neighbours in a stored row share a scale in every 4-bit format.
GROUP = 32
MXFP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


@dataclass(frozen=True)
class FourBitStack:
    """Each weight is one of sixteen values, times the scale of its block. Blocks run along stored rows."""

    # [experts, rows, columns / 2] bytes.
    codes: Tensor
    values: tuple[float, ...]
    high_half_first: bool
    block: int
    # One for each block: a float, or a byte that is a power of two (MXFP4) or an index into `scale_values`.
    scales: Tensor
    # bitsandbytes' double quantisation: scale = scale_values[byte] * outer_scale + scale_offset.
    scale_values: Tensor | None = None
    outer_scales: Tensor | None = None
    outer_block: int = 1
    scale_offset: Tensor | None = None
    # Whether the stored rows are the inputs.
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, pairs = self.codes.shape
        return (experts, 2 * pairs, rows) if self.transposed else (experts, rows, 2 * pairs)

    @property
    def mT(self) -> "FourBitStack":
        return replace(self, transposed=not self.transposed)

    def __getitem__(self, expert: int) -> Tensor:
        """One expert's matrix, in 32 bits."""
        codes = self.codes[expert].int()
        halves = [codes >> 4, codes & 15] if self.high_half_first else [codes & 15, codes >> 4]
        groups = torch.tensor(self.values, device=codes.device)[torch.stack(halves, -1).view(-1, GROUP)]
        blocks = (expert * len(groups) + torch.arange(len(groups), device=codes.device)) * GROUP // self.block
        matrix = (groups * self._scales_of(blocks)[:, None]).view(len(codes), -1)
        return matrix.T if self.transposed else matrix

    def _scales_of(self, blocks: Tensor) -> Tensor:
        stored = self.scales[blocks]
        if self.scale_values is None:
            return stored if stored.is_floating_point() else torch.exp2(stored.float() - 127)
        assert self.outer_scales is not None and self.scale_offset is not None
        outer = self.outer_scales[blocks // self.outer_block]
        return self.scale_values[stored.int()] * outer + self.scale_offset


Stack = Tensor | FourBitStack


class ExpertProjection:
    """One of the experts' two linear layers. `outline` is transformers' own module, on the meta device."""

    def __init__(self, outline: Any, loaded: Any, name: str) -> None:
        self._wrapper = None
        # PEFT wraps the module once for each parameter that has an adapter.
        while hasattr(loaded, "base_layer"):
            if getattr(loaded, "parameter_name", None) == name:
                self._wrapper = loaded
            loaded = loaded.base_layer
        self._is_transposed = outline.is_transposed
        self._stored = _stored_stack(getattr(loaded, name, None), getattr(outline, name).shape)
        self.bias: Tensor | None = getattr(loaded, f"{name}_bias") if outline.has_bias else None

    @property
    def device(self) -> torch.device:
        return (self._stored.codes if isinstance(self._stored, FourBitStack) else self._stored).device

    @property
    def stack(self) -> Stack:
        return self._stored.mT if self._is_transposed else self._stored

    @property
    def adapter(self) -> tuple[Tensor, Tensor, float] | tuple[None, None, float]:
        """Views of A as [experts, rank, inputs] and of B as [experts, outputs, rank], and their scale."""
        wrapper = self._wrapper
        if wrapper is None or wrapper.disable_adapters or wrapper.merged:
            return None, None, 0.0
        (name,) = wrapper.active_adapters
        experts = self._stored.shape[0]
        # PEFT keeps an expert's rows of A together, and interleaves the experts' columns of B.
        a = wrapper.lora_A[name].weight.unflatten(0, (experts, -1))
        b = wrapper.lora_B[name].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)
        if wrapper._did_swap_in_out_features == self._is_transposed:
            # The loaded class did not tell PEFT which side is the input, so the two have changed places.
            a, b = b.mT, a.mT
        return a, b, wrapper.scaling[name]


def _stored_stack(weight: Any, shape: torch.Size) -> Stack:
    if not isinstance(weight, Tensor) or not weight.numel():
        raise UnsuitableError("this model's experts are not held as one stack of matrices")
    stack: Stack = weight
    if state := getattr(weight, "quant_state", None):
        stack = _from_bitsandbytes(weight, state, shape)
    elif hasattr(weight, "mxfp4_scales"):
        stack = _from_mxfp4(weight)
    elif weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise UnsuitableError(f"it cannot read experts that are held as {weight.dtype}")
    if tuple(stack.shape) != tuple(shape):
        raise UnsuitableError(f"this model's experts are held as {list(stack.shape)}, not as {list(shape)}")
    return stack


def _from_bitsandbytes(weight: Tensor, state: Any, shape: torch.Size) -> FourBitStack:
    # A checkpoint that was saved in 4 bits may record the stack with its leading dimensions joined.
    if (state.shape[-1], torch.Size(state.shape).numel()) != (shape[-1], shape.numel()):
        raise UnsuitableError(f"this model's experts are held as {list(state.shape)}, not as {list(shape)}")
    if shape[-1] % GROUP:
        raise UnsuitableError(f"4-bit experts need a width that {GROUP} divides, and these have {shape[-1]}")
    codes = weight.data.view(-1).view(torch.uint8).view(*shape[:2], -1)
    stack = FourBitStack(codes, tuple(state.code.tolist()), True, state.blocksize, state.absmax)
    if not state.nested:
        return stack
    return replace(
        stack,
        scale_values=state.state2.code.to(codes.device),
        outer_scales=state.state2.absmax,
        outer_block=state.state2.blocksize,
        scale_offset=torch.as_tensor(state.offset, dtype=torch.float32, device=codes.device),
    )


def _from_mxfp4(weight: Any) -> FourBitStack:
    """Unsloth keeps the checkpoint's blocks as the parameter, and hangs their scales on it."""
    codes = weight.data.flatten(2).contiguous()
    scales = weight.mxfp4_scales.to(codes.device).flatten()
    return FourBitStack(codes, MXFP4_VALUES, False, GROUP, scales, transposed=weight.mxfp4_transposed)
