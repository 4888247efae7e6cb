"""A packed batch's images: their features among the embeddings, and what the layers need to know of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....models.towers import TwoWayLayers, feature_depth, two_way_layers
from ...vision.families import family_of
from ...vision.forward import axes_of, features_of
from ...vision.source import RowImage
from ..interface import TokenRow
from .image_attention import Blocks, lay_out
from .transfers import load_bounds, to_device


@dataclass(frozen=True)
class ImageContext:
    # Qwen's rotary positions, as [3, tokens].
    axes: Tensor | None
    # For each of Qwen3-VL's first layers, what is added to its output. It is zero for text.
    additions: Sequence[Tensor]
    blocks: Blocks
    two_way_layers: TwoWayLayers

    def sees_ahead(self, window: int | None) -> bool:
        return self.two_way_layers == "all" or (self.two_way_layers == "sliding" and window is not None)


class PackedImages:
    """Buffers at fixed addresses, which a replayed graph needs. They hold one batch."""

    def __init__(self, model: Any, blank: Tensor, most_images: int) -> None:
        """`blank` is as for `Passes`."""
        self._model, self._dtype, self._device = model, blank.dtype, blank.device
        config, size = model.config.to_dict(), len(blank)
        self._token, self._two_way_layers = model.config.image_token_id, two_way_layers(config)
        # Gemma 4's embeddings for each layer read this in an image's place.
        self._filler = model.config.get_text_config().pad_token_id if config["model_type"] == "gemma4" else 0
        has_axes = family_of(model.config).has_axes
        self._axes = blank.new_zeros(3, size, dtype=torch.int64) if has_axes else None
        self._additions = blank.new_zeros(feature_depth(config) - 1, *blank.shape)
        self._orders = torch.arange(size, device=blank.device).repeat(2, 1)
        self._bounds = blank.new_zeros(min(most_images, size) + 1, dtype=torch.int32)

    def load(self, rows: Sequence[TokenRow], shared: Sequence[int], ids: Any) -> tuple[Tensor, Tensor] | None:
        """The places of the batch's image tokens, and their embeddings. It takes those tokens out of `ids`.

        Rows are laid out as `pack` does. No shared prefix ends inside an image.
        """
        size, end, spans = len(ids), 0, []
        images: list[RowImage] = []
        for row, start in zip(rows, shared, strict=True):
            own = [image for image in row.images if image.span.start >= start]
            spans += [(end - start + image.span.start, end - start + image.span.end) for image in own]
            images, end = images + own, end + len(row.ids) - start
        if self._axes is not None:
            axes = [axes_of(len(row.ids), row.images)[:, n:] for row, n in zip(rows, shared, strict=True)]
            padded = np.pad(np.concatenate(axes, axis=1), ((0, 0), (0, size - end)))
            self._axes[:, :size].copy_(to_device(padded, self._device))
        if self._two_way_layers:
            orders, bounds = lay_out(spans, size)
            self._orders[:, :size].copy_(to_device(orders, self._device))
            load_bounds(self._bounds, bounds)
        self._additions[:, :size].zero_()
        if not images:
            return None
        found = np.concatenate(
            [first + np.flatnonzero(ids[first:last] == self._token) for first, last in spans]
        )
        ids[found] = self._filler
        places, features = to_device(found, self._device), features_of(self._model, self._dtype, images)
        self._additions.index_copy_(1, places, features[:, 1:].transpose(0, 1))
        return places, features[:, 0]

    def context(self, size: int) -> ImageContext:
        return ImageContext(
            None if self._axes is None else self._axes[:, :size],
            list(self._additions[:, :size]),
            Blocks(self._orders[0, :size], self._orders[1, :size], self._bounds),
            self._two_way_layers,
        )
