"""Rows laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..interface import TokenRow
from . import attention, delta_rule


@dataclass(frozen=True)
class Packed:
    """One batch, still on the host."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    # Random numbers from which `kernels.drop` derives each token's mask.
    keys: NDArray[np.int32]
    # Where each row starts, and where the last ends. Padding counts as further rows.
    bounds: list[int]
    # The positions whose next token is trained, and those tokens.
    predicting: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float32] | None


def pack(rows: Sequence[TokenRow], keys: Sequence[NDArray[np.int32]], size: int, longest: int) -> Packed:
    lengths = [len(row.ids) for row in rows]
    padding = size - sum(lengths)
    lengths += [min(longest, padding - start) for start in range(0, padding, longest)]
    ids = np.concatenate([*(row.ids for row in rows), np.zeros(padding)]).astype(np.int64)
    predicting = np.flatnonzero(np.concatenate([np.append(row.mask[1:], False) for row in rows]))
    return Packed(
        ids=ids,
        positions=np.concatenate([np.arange(length) for length in lengths]),
        keys=np.concatenate([*keys, np.zeros(padding, np.int32)]),
        bounds=[0, *accumulate(lengths)],
        predicting=predicting,
        targets=ids[predicting + 1],
        weights=None if rows[0].weights is None else np.concatenate([row.weights for row in rows]),
    )


class Context(Protocol):
    """Where each token stands, and what it may look at."""

    @property
    def positions(self) -> Tensor: ...

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    def earlier(self, layer: int, x: Tensor, count: int) -> Tensor | None:
        """The `count` values of `x` before each token, for a convolution. None if they are in `x` itself."""

    def recur(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        """The gated delta rule, from the state that each token's row has reached."""


@dataclass(frozen=True)
class PackedContext:
    """A packed batch on the device, as the layers read it."""

    positions: Tensor
    keys: Tensor
    bounds: Tensor
    # No row is longer than this.
    longest: int
    dropout_rate: Tensor

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attention.attend(query, key, value, self.bounds, self.longest, scale, window, sinks)

    def earlier(self, layer: int, x: Tensor, count: int) -> None:
        return None

    def recur(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        return delta_rule.over_packed_rows(inputs)
