"""Probes on rows with images. A result holds those images, and no export does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...data.images.store import IMAGES, ImageStore
from ...data.tokens.token_file import TokenFile
from ...protocol.manifest import ImageProbe
from ..vision.forward import position_inputs, through_features, through_the_tower
from ..vision.source import ImageSource
from .probes import POSITIONS, log_probabilities, probe_from

ROWS = 2


def make_image_probes(
    model: Any, dtype: torch.dtype, train: TokenFile, source: ImageSource
) -> list[ImageProbe]:
    """On the base model, and on the shortest rows whose images differ: a probe cannot be cut to length."""
    probes: list[ImageProbe] = []
    for place in train.lengths.argsort(kind="stable").tolist():
        if len(probes) == ROWS:
            break
        if (spans := train.images(place)) and all(spans[0].id != one.images[0].id for one in probes):
            blank = ImageProbe(ids=train[place][0].tolist(), images=spans, candidates=[], base=[], trained=[])
            probe = probe_from(blank.ids, _scores(model, dtype, blank, source))
            probes.append(ImageProbe(**dict(probe), images=spans))
    return probes


def measure(
    model: Any, dtype: torch.dtype, probe: ImageProbe, source: ImageSource, plainly: bool = False
) -> list[list[float]]:
    """`plainly` is from the pixels, as a user of the model would."""
    return _scores(model, dtype, probe, source, plainly).gather(1, torch.tensor(probe.candidates)).tolist()


def keep_images(probes: Sequence[ImageProbe], data: Path, result: Path) -> None:
    for span in (span for probe in probes for span in probe.images):
        ImageStore(result / IMAGES).take(span.id, ImageStore(data / IMAGES))


def _scores(
    model: Any, dtype: torch.dtype, probe: ImageProbe, source: ImageSource, plainly: bool = False
) -> torch.Tensor:
    ids, images = torch.tensor([probe.ids[:-1]], device=model.device), source.of(probe.images)
    positions = {} if plainly else position_inputs(model, ids.shape[1], [images])
    count = min(POSITIONS, len(probe.ids) - probe.images[-1].end)
    seeing = through_the_tower(model, ids, images) if plainly else through_features(model, dtype, ids, images)
    with seeing as inputs:
        return log_probabilities(model, dtype, probe.ids, **inputs, **positions)[-count:]
