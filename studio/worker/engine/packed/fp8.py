"""A frozen matrix whose products run in 8 bits, with a scale for each token and each row of weights."""

from typing import Any

import torch
from torch import Tensor

DTYPE, LARGEST = torch.float8_e4m3fn, 448.0
# The kernel wants widths that are multiples of 16. Narrow matrices are gates, which gain nothing.
_GRAIN, _NARROWEST = 16, 64

# Values in 8 bits, and a column of what to multiply each row by.
Rounded = tuple[Tensor, Tensor]


def round_rows(x: Tensor) -> Rounded:
    scales = x.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / LARGEST
    return (x / scales).to(DTYPE), scales


def suits(linear: Any) -> bool:
    weight = linear.weight
    is_plain = not weight.requires_grad and not getattr(weight, "quant_state", None)
    return is_plain and all(width >= _NARROWEST and width % _GRAIN == 0 for width in weight.shape)


class Fp8Matrix:
    """Two copies, because the kernel reads a matrix only along its rows. The weight itself is untouched."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._by_output, self._by_input = round_rows(weight), round_rows(weight.T.contiguous())

    def forward(self, x: Rounded) -> Tensor:
        return product(x, self._by_output, self._dtype)

    def backward(self, dy: Rounded) -> Tensor:
        return product(dy, self._by_input, self._dtype)


def product(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    """`left` times the transpose of `right`."""
    return torch._scaled_mm(left[0], right[0].T, left[1], right[1].T, out_dtype=dtype, use_fast_accum=True)
