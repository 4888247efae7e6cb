"""A request while it is being answered, and what the scheduler needs of a way to decode."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from .requests import GenerationRequest, TokenScore


@dataclass(eq=False)
class ActiveRow:
    request: GenerationRequest
    stop_ids: frozenset[int] = frozenset()
    written: list[int] = field(default_factory=list)
    # Tokens that have been asked of the device. The last may not have come back yet.
    launched: int = 0
    ended: bool = False
    prompt_scores: list[TokenScore] | None = None

    def __post_init__(self) -> None:
        sampling = self.request.sampling
        self.seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
        self.has_penalties = bool(sampling.presence_penalty or sampling.frequency_penalty)
        # Whether the host must have seen each token before the next can be drawn.
        self.needs_history = self.has_penalties or self.request.constraint is not None

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*self.request.prompt, *self.written)

    @property
    def cache_key(self) -> tuple[bool, tuple[int, ...]]:
        """Rows that have the same get the same keys and values."""
        return self.request.adapter, self.tokens

    @property
    def position(self) -> int:
        """Of the newest token, which the next step reads."""
        return len(self.request.prompt) + self.launched - 1

    @property
    def wants_prompt_scores(self) -> bool:
        return self.request.score_prompt and not self.written


class Decoder(Protocol):
    """`read` and `advance` draw a token for each row, and give what `drawing.Drawing` does."""

    # Whether a step can be launched before the one before it has come back.
    runs_ahead: bool
    # The adapters that it can leave out for single rows.
    switched: Collection[Any]

    def admit(self, waiting: Sequence[ActiveRow], places: int) -> int:
        """How many of these rows, from the first, to read now. At least one, if it holds none."""

    def read(self, rows: Sequence[ActiveRow]) -> Tensor: ...

    def make_room(self, rows: Sequence[ActiveRow]) -> bool:
        """For one more token in each. False if memory is short, and other rows could give theirs up."""

    def advance(self, rows: Sequence[ActiveRow]) -> Tensor: ...

    def release(self, row: ActiveRow) -> None: ...

    def rest(self) -> None:
        """No row is left, so memory may be given back."""

    def refresh(self) -> None:
        """Trained weights have changed."""
