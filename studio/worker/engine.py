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

# cuDNN plans its attention afresh for each new length, which takes longer than a token or a small batch.
torch.backends.cuda.enable_cudnn_sdp(False)


class Row(NamedTuple):
    ids: NDArray[Any]
    # True where the token is to be predicted. The first never is: nothing comes before it.
    mask: NDArray[Any]
    # DPO and GRPO: how much each trained token's loss counts. Negative to make the token less likely.
    weights: Any = None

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
    def accumulate(self, rows: Sequence[Row], step: int, divisor: float) -> torch.Tensor:
        """Set each `.grad` from these rows' summed loss over `divisor`, and return that loss."""

    def gradients(self) -> list[torch.Tensor]:
        """What `accumulate` has set, laid out alike on every rank."""

    def summed_loss(self, rows: Sequence[Row]) -> float:
        """The loss summed over these rows' trained tokens, without dropout or gradients."""

    def log_probabilities(self, rows: Sequence[Row]) -> list[torch.Tensor]:
        """Of each row's trained tokens, on the CPU. Like weighted losses, they are at GRPO's temperature."""


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def uncompiled() -> AbstractContextManager[Any]:
    """For a few passes through Unsloth's layers, which would otherwise spend half a minute compiling."""
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
