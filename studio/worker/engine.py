"""What the trainer asks of an engine: gradients for a step's rows, and the loss of held-out rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ..recipe import Precision

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
IGNORED = -100


class Row(NamedTuple):
    ids: NDArray[Any]
    # True where the token is to be predicted. The first never is: nothing comes before it.
    mask: NDArray[Any]

    @property
    def trained(self) -> int:
        return int(np.count_nonzero(self.mask[1:]))

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.where(self.mask, self.ids.astype(np.int64), IGNORED)


@dataclass(frozen=True)
class Limits:
    """The two ways to trade speed for memory. Neither changes a gradient."""

    token_budget: int
    checkpointed_layers: int


class Engine(Protocol):
    def accumulate(self, rows: Sequence[Row], step: int) -> torch.Tensor:
        """Set each `.grad` from the mean loss over these rows' trained tokens, and return that loss."""

    def summed_loss(self, rows: Sequence[Row]) -> float:
        """The loss summed over these rows' trained tokens, without dropout or gradients."""


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def uncompiled() -> AbstractContextManager[Any]:
    """For a few passes through Unsloth's layers, which would otherwise spend half a minute compiling."""
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
