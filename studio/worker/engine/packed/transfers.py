"""From the host's arrays to the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload(array: NDArray[Any], into: Tensor) -> None:
    """As `to_device`, into a buffer that stays where it is."""
    tensor = torch.from_numpy(array)
    into.copy_(tensor.pin_memory() if into.is_cuda else tensor, non_blocking=True)


def load_bounds(buffer: Tensor, bounds: Sequence[int]) -> None:
    """Spare places repeat the end, which makes them empty rows."""
    padded = np.pad(np.array(bounds, np.int32), (0, len(buffer) - len(bounds)), mode="edge")
    buffer.copy_(to_device(padded, buffer.device))
