"""Where a row's images come from: their files, the run's image processor, and the features kept of them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ...data.images.marks import ImageSpan
from ...errors import TuneloftError
from ...models.towers import Tower
from ...planning.images import TOWER_PATCHES
from ..model.precision import inference
from .families import family_of, processor_options, tower_features
from .feature_files import FeatureFiles

THREADS = min(8, os.cpu_count() or 1)


@cache
def _threads() -> ThreadPoolExecutor:
    """Decoding, resizing and reading files all release the interpreter's lock."""
    return ThreadPoolExecutor(THREADS, "images")


@dataclass(frozen=True)
class RowImage:
    span: ImageSpan
    source: "ImageSource" = field(compare=False)


def load_image_processor(folder: Path) -> Any:
    # Only now: it imports torchvision, which text has no use for.
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder)


class ImageSource:
    def __init__(
        self, open: Callable[[str], Image], processor: Any, kept: FeatureFiles | None = None
    ) -> None:
        """`open` takes an image's id. Features may be `kept` only for a tower that does not change."""
        self._open, self.processor, self.kept = open, processor, kept
        self._tower: Tower | None = None

    def of(self, spans: Iterable[ImageSpan]) -> tuple[RowImage, ...]:
        return tuple(RowImage(span, self) for span in spans)

    def pixels(self, config: Any, spans: Sequence[ImageSpan]) -> dict[str, Tensor]:
        """The model's inputs for these images, on the CPU. It takes them in order, whatever their rows."""
        opened = [self._open(span.id) for span in spans]
        found = self.processor([opened], return_tensors="pt", **processor_options(config))
        return {name: torch.as_tensor(found[name]) for name in family_of(config).pixel_inputs}

    def grid(self, span: ImageSpan) -> tuple[int, int]:
        """The rows and columns of a Qwen image's tokens."""
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        side, pixels = self.processor.patch_size * self.processor.merge_size, self.processor.size
        height, width = smart_resize(
            span.height, span.width, side, pixels["shortest_edge"], pixels["longest_edge"]
        )
        return height // side, width // side

    def features(self, model: Any, dtype: torch.dtype, spans: Sequence[ImageSpan]) -> Tensor:
        """Of these images' tokens in order, as [tokens, depth, width] on the model's device."""
        counts, on_gpu = [span.tokens for span in spans], model.device.type == "cuda"
        whole = torch.empty(sum(counts), *self._token_shape(model), dtype=dtype, pin_memory=on_gpu)
        lacking = [span for span in spans if self.kept is None or span.id not in self.kept]
        made = dict(self._make(model, dtype, lacking))

        def fill(span: ImageSpan, place: Tensor) -> None:
            if span.id in made:
                place.copy_(made[span.id])
            elif self.kept:
                self.kept.read(span.id, place)

        list(_threads().map(fill, spans, whole.split(counts)))
        return whole.to(model.device, non_blocking=True)

    def keep(
        self, model: Any, dtype: torch.dtype, spans: Sequence[ImageSpan], tick: Callable[[int, int], None]
    ) -> int:
        """The features of as many of these, from the first, as there is room for. Gives how many."""
        room, fitting = self.kept.room if self.kept else 0, []
        depth, width = self._token_shape(model)
        for span in spans:
            if (room := room - span.tokens * depth * width * dtype.itemsize) >= 0:
                fitting.append(span)
        for done, _ in enumerate(self._make(model, dtype, fitting), start=1):
            tick(done, len(fitting))
        return len(fitting)

    def _make(
        self, model: Any, dtype: torch.dtype, spans: Sequence[ImageSpan]
    ) -> Iterator[tuple[str, Tensor]]:
        for group, pixels in self._read_ahead(model, list({span.id: span for span in spans}.values())):
            with inference(model, dtype):
                inputs = {name: tensor.to(model.device) for name, tensor in pixels.items()}
                features = tower_features(model, inputs).to(dtype)
            counts = [span.tokens for span in group]
            if len(features) != sum(counts):
                raise TuneloftError(
                    f"The vision tower made {len(features):,} tokens of images that have {sum(counts):,} in "
                    "their rows. The model's processor does not fit its config: download the model again."
                )
            if not features.isfinite().all():
                raise TuneloftError("The vision tower's output is not finite. Use bf16 or fp32 as precision.")
            for span, own in zip(group, features.cpu().split(counts), strict=True):
                if self.kept:
                    self.kept.keep(span.id, own)
                yield span.id, own

    def _read_ahead(
        self, model: Any, spans: Sequence[ImageSpan]
    ) -> Iterator[tuple[list[ImageSpan], dict[str, Tensor]]]:
        """Groups for the tower with their pixels, of which the next few are being prepared meanwhile."""
        # Pixtral's attention is over all of a group's patches, of whichever image.
        patches = 0 if model.config.model_type == "mistral3" else TOWER_PATCHES[model.device.type]
        most = patches // self._tower_of(model).patches_per_token
        groups: list[list[ImageSpan]] = []
        for span in spans:
            if not groups or span.tokens + sum(one.tokens for one in groups[-1]) > most:
                groups.append([])
            groups[-1].append(span)
        ahead: deque[Future[dict[str, Tensor]]] = deque()
        for place, group in enumerate(groups):
            for later in groups[place + len(ahead) : place + THREADS]:
                ahead.append(_threads().submit(self.pixels, model.config, later))
            yield group, ahead.popleft().result()

    def _token_shape(self, model: Any) -> tuple[int, int]:
        return self._tower_of(model).depth, model.config.get_text_config().hidden_size

    def _tower_of(self, model: Any) -> Tower:
        family_of(model.config)
        self._tower = self._tower or Tower.from_config(model.config.to_dict())
        return self._tower
