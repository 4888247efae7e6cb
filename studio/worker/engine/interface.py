"""What the trainer asks of an engine: gradients for a step's rows, and scores for any rows."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ...data.tokens.token_file import TokenFile
from ...planning.prefixes import MOST_REPEATS, SharedRows
from ..vision.source import ImageSource, RowImage

IGNORED = -100

# cuDNN plans its attention afresh for each new length, which takes longer than a token or a small batch.
torch.backends.cuda.enable_cudnn_sdp(False)


class UnsuitableError(Exception):
    """Why this model cannot take the tuned path."""


def why_unsuitable(error: Exception) -> str:
    if isinstance(error, UnsuitableError):
        return str(error)
    # A kernel that this card or this build lacks, for one.
    traceback.print_exception(error)
    return f"it failed to start ({type(error).__name__}: {str(error).strip()[:200]})"


class TokenRow(NamedTuple):
    ids: NDArray[Any]
    # True where the token is to be predicted. The first never is: nothing comes before it.
    mask: NDArray[Any]
    # DPO and GRPO: how much each trained token's loss counts. Negative to make the token less likely.
    weights: Any = None
    images: tuple[RowImage, ...] = ()

    @classmethod
    def read(cls, tokens: TokenFile, place: int, source: ImageSource | None) -> "TokenRow":
        spans = tokens.images(place)
        if spans and source is None:
            raise ValueError("a row with images cannot be read without them")
        return cls(*tokens[place], images=source.of(spans) if source else ())

    @classmethod
    def all_trained(cls, ids: NDArray[Any]) -> "TokenRow":
        return cls(ids, np.ones(len(ids), bool))

    def without_images(self) -> "TokenRow":
        kept = np.ones(len(self.ids), bool)
        for image in self.images:
            kept[image.span.start : image.span.end] = False
        return TokenRow(self.ids[kept], self.mask[kept])

    @property
    def trained(self) -> int:
        return int(np.count_nonzero(self.mask[1:]))

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.where(self.mask, self.ids.astype(np.int64), IGNORED)


def what_is_shared(rows: Sequence[TokenRow]) -> SharedRows:
    return SharedRows.of([row.ids for row in rows], images=[[one.span for one in row.images] for row in rows])


@dataclass(frozen=True)
class MemoryLimits:
    """The ways to trade speed for memory. None changes a gradient."""

    token_budget: int
    checkpointed_layers: int
    # For long rows on the fused layers: the MLP works in tiles, and some layers' inputs wait in RAM.
    tiled: bool = False
    offloaded_layers: int = 0
    # Where prefixes are shared, a batch holds at most so many of their tokens for each of its budget.
    repeats_per_token: int = MOST_REPEATS


class Engine(Protocol):
    # Those that the last `accumulate` sent through the layers: a shared one once, and no padding.
    computed_tokens: int

    def accumulate(self, rows: Sequence[TokenRow], step: int, divisor: float) -> torch.Tensor:
        """Set each `.grad` from these rows' summed loss over `divisor`, and return that loss."""

    def gradients(self) -> list[torch.Tensor]:
        """What `accumulate` has set, laid out alike on every rank."""

    def log_probabilities(self, rows: Sequence[TokenRow]) -> list[torch.Tensor]:
        """Of each row's trained tokens, on the CPU. Like weighted losses, they are at GRPO's temperature."""


def summed_losses(engine: Engine, rows: Sequence[TokenRow]) -> list[float]:
    """Of each row's trained tokens. Every held-out loss, in training and in a verdict, is made of these."""
    return [-scores.sum().item() for scores in engine.log_probabilities(rows)]
