"""Rows laid end to end, each perhaps without the prefix that it shares with the one before."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..interface import TokenRow
from . import attention, delta_rule, image_attention
from .images import ImageContext
from .shared_keys import SharedKeys


@dataclass(frozen=True)
class Packed:
    """One batch, still on the host."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    # Random numbers from which `kernels.drop` derives each token's mask.
    keys: NDArray[np.int32]
    # Where each row starts, and where the last ends. Padding counts as further rows.
    bounds: list[int]
    # The positions whose next token is trained, and those tokens. A shared position comes once for each row.
    predicting: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float32] | None
    # As in `SharedKeys`, where prefixes are shared.
    whole_places: NDArray[np.int64] | None = None
    whole_bounds: Sequence[int] = ()
    # What it was packed from.
    rows: Sequence[TokenRow] = ()
    shared: Sequence[int] = ()


def pack(
    rows: Sequence[TokenRow],
    keys: Sequence[NDArray[np.int32]],
    size: int,
    longest: int,
    shared: Sequence[int] = (),
    most_repeated: int = 0,
) -> Packed:
    """`shared` is how many of each row's first tokens are left out, because the row before has them."""
    shared = shared or [0] * len(rows)
    # Each row's tokens, as places in the batch.
    paths, end = [np.zeros(0, np.int64)], 0
    for row, start in zip(rows, shared, strict=True):
        paths.append(np.concatenate([paths[-1][:start], np.arange(end, end := end + len(row.ids) - start)]))
    paths = paths[1:]
    # As (first position, length). A row that repeats another has nothing of its own.
    spans = [(start, len(row.ids)) for row, start in zip(rows, shared, strict=True) if start < len(row.ids)]
    spans += [(0, length) for length in _filler_rows(size - end, longest)]

    def own(columns: Iterable[NDArray[Any]]) -> NDArray[Any]:
        tokens = np.concatenate([column[start:] for column, start in zip(columns, shared, strict=True)])
        return np.pad(tokens, (0, size - end))

    trained = [np.flatnonzero(row.mask[1:]) for row in rows]
    batch = Packed(
        ids=own(row.ids for row in rows).astype(np.int64),
        positions=np.concatenate([np.arange(*span) for span in spans]),
        keys=own(keys),
        bounds=[0, *accumulate(length - start for start, length in spans)],
        predicting=np.concatenate([path[at] for path, at in zip(paths, trained, strict=True)]),
        targets=np.concatenate(
            [row.ids[at + 1] for row, at in zip(rows, trained, strict=True)], dtype=np.int64
        ),
        weights=None if rows[0].weights is None else np.concatenate([row.weights for row in rows]),
        rows=rows,
        shared=shared,
    )
    if not most_repeated:
        return batch
    whole = [path for path, start in zip(paths, shared, strict=True) if start < len(path)]
    spare = most_repeated - sum(start for start, _ in spans)
    return replace(
        batch,
        whole_places=np.concatenate([*whole, np.arange(end, size), size + np.arange(spare) % size]),
        whole_bounds=[0, *accumulate([length for _, length in spans] + _filler_rows(spare, longest))],
    )


def _filler_rows(tokens: int, longest: int) -> list[int]:
    return [min(longest, tokens - start) for start in range(0, tokens, longest)]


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
    shared: SharedKeys | None = None
    images: ImageContext | None = None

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
        if self.images and self.images.sees_ahead(window):
            return image_attention.attend(
                query, key, value, self.bounds, self.longest, scale, window, self.shared, self.images.blocks
            )
        return attention.attend(
            query, key, value, self.bounds, self.longest, scale, window, sinks, self.shared
        )

    def earlier(self, layer: int, x: Tensor, count: int) -> None:
        return None

    def recur(self, layer: int, inputs: Sequence[Tensor]) -> Tensor:
        return delta_rule.over_packed_rows(inputs)
