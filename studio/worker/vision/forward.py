"""Rows' images in a pass: their features, their positions, and the inputs of the model's own forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .families import core_of, family_of, features_in_place, positions_on_axes
from .source import RowImage


def features_of(model: Any, dtype: torch.dtype, images: Sequence[RowImage]) -> Tensor:
    parts = [
        source.features(model, dtype, [image.span for image in group])
        for source, group in groupby(images, lambda image: image.source)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def axes_of(length: int, images: Sequence[RowImage]) -> NDArray[np.int64]:
    """A row's positions in a family that `has_axes`."""
    return positions_on_axes(length, [(image.span.start, *image.source.grid(image.span)) for image in images])


@contextmanager
def through_features(
    model: Any, dtype: torch.dtype, ids: Tensor, images: Sequence[RowImage]
) -> Iterator[dict[str, Any]]:
    """What a pass over `ids` needs besides, for all its rows' images. Positions on axes are the caller's."""
    if not images:
        yield {}
        return
    with features_in_place(model, features_of(model, dtype, images)) as inputs:
        yield inputs | _token_types(model, ids)


@contextmanager
def through_the_tower(model: Any, ids: Tensor, images: Sequence[RowImage]) -> Iterator[dict[str, Any]]:
    """The same as the model's processor gives it, with nothing of ours."""
    if not images:
        yield {}
        return
    pixels = images[0].source.pixels(model.config, [image.span for image in images])
    try:
        yield {name: tensor.to(ids.device) for name, tensor in pixels.items()} | _token_types(model, ids)
    finally:
        if family_of(model.config).has_axes:
            # It would shift the positions of the next text that is read on from a cache.
            core_of(model).rope_deltas = None


def position_inputs(model: Any, length: int, rows: Sequence[Sequence[RowImage]]) -> dict[str, Tensor]:
    """For `through_features`, where rows with these images are padded on the right to one length."""
    if not (any(rows) and family_of(model.config).has_axes):
        return {}
    axes = np.stack([axes_of(length, images) for images in rows], axis=1)
    return {"position_ids": torch.from_numpy(axes).to(model.device)}


def _token_types(model: Any, ids: Tensor) -> dict[str, Tensor]:
    name = family_of(model.config).token_types
    return {name: (ids == model.config.image_token_id).long()} if name else {}
