"""Rows of token ids with a loss mask, end to end on disk and memory-mapped."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..images.marks import ImageSpan
from ..records import Records, RecordWriter

Ids = Sequence[int] | NDArray[Any]
# `rows` holds two numbers a row: its length, and how many of its tokens are trained.
_TYPES = {"ids": "<i4", "mask": "?", "rows": "<i8"}


class TokenFile:
    def __init__(self, folder: Path) -> None:
        self._ids, self._mask, rows = (_map(folder / f"{name}.bin", kind) for name, kind in _TYPES.items())
        self.lengths: NDArray[np.int64] = np.array(rows[0::2])
        # Nothing predicts position 0, so it never counts.
        self.trained: NDArray[np.int64] = np.array(rows[1::2])
        self._ends = np.cumsum(self.lengths)
        self._images = Records(folder / "images")
        self.has_images = bool(len(self._images))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Copies of a row's ids and mask. The mask is true where the token is a target."""
        span = slice(self._ends[index] - self.lengths[index], self._ends[index])
        return np.array(self._ids[span], dtype=np.int64), np.array(self._mask[span])

    def images(self, index: int) -> list[ImageSpan]:
        """In the row's order. Their files are in the prepared folder's `images/`."""
        found = self._images.find(int(index) % len(self)) if self.has_images else None
        return [ImageSpan(*values) for values in found or ()]


class TokenWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self._files = {name: self.enter_context((folder / f"{name}.bin").open("wb")) for name in _TYPES}
        self._folder, self._count = folder, 0
        self._images: RecordWriter | None = None

    def add(self, ids: Ids, mask: Ids, images: Sequence[ImageSpan] = ()) -> None:
        if len(ids) != len(mask):
            raise ValueError(f"{len(ids)} ids need as many mask values, not {len(mask)}")
        targets = np.array(mask, dtype=bool)
        targets[:1] = False
        for name, values in (("ids", ids), ("mask", targets), ("rows", (len(ids), targets.sum()))):
            self._files[name].write(np.asarray(values, dtype=_TYPES[name]).tobytes())
        if images:
            self._images = self._images or self.enter_context(RecordWriter(self._folder / "images"))
            self._images.add(self._count, list(map(astuple, images)))
        self._count += 1


def _map(path: Path, kind: str) -> NDArray[Any]:
    # An empty file cannot be mapped.
    return np.memmap(path, dtype=kind, mode="r") if path.stat().st_size else np.empty(0, dtype=kind)
