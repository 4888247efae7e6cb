"""Checks an adapter or a merged model on rows with images, through the export's own processor."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from ...data.images.sight import sight_of
from ...data.images.store import IMAGES, ImageStore
from ...protocol.manifest import SURE, Manifest
from ...protocol.results import Check
from ..model import image_probes
from ..vision.source import ImageSource, load_image_processor
from .comparison import WITH_IMAGES, compare

UNLIKELY = math.log(0.2)


def check_images(
    model: Any, dtype: torch.dtype, manifest: Manifest, source: Path, export: Path
) -> list[Check]:
    """Nothing for a run on text alone."""
    if not (probes := manifest.image_probes):
        return []
    if not (processor := _check_processor(manifest, source, export)).passed:
        return [processor]
    images = ImageSource(ImageStore(source / IMAGES).open, load_image_processor(export))
    exported = np.concatenate(
        [image_probes.measure(model, dtype, one, images, plainly=True) for one in probes]
    )
    trained, base = (np.concatenate([getattr(one, side) for one in probes]) for side in ("trained", "base"))
    matches, differs = compare(exported, trained, base, routing_gap=manifest.routing_gap)
    detail = f"{matches.detail} {differs.detail}"
    # Few of an answer's tokens turn on the image, and a mean would hide them.
    if lost := (exported[trained > SURE] < UNLIKELY).any():
        detail += " But it finds a token unlikely that the trained model is sure of."
    passed = matches.passed and differs.passed and not lost
    return [processor, Check(name=WITH_IMAGES, passed=passed, detail=detail)]


def _check_processor(manifest: Manifest, source: Path, export: Path) -> Check:
    # Only now: it imports torchvision, which text has no use for.
    from transformers import AutoProcessor

    span, trust = manifest.image_probes[0].images[0], manifest.recipe.trust_remote_code
    sight = sight_of(AutoTokenizer.from_pretrained(source, trust_remote_code=trust))
    assert sight
    try:
        processor = AutoProcessor.from_pretrained(export, trust_remote_code=trust)
        ids = processor(text=[sight.placeholder], images=[[ImageStore(source / IMAGES).open(span.id)]])
        count = list(ids["input_ids"][0]).count(processor.tokenizer.convert_tokens_to_ids(sight.soft_token))
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        cause = str(error).strip()[:200]
        return Check(name="Processor", passed=False, detail=f"It cannot read an image: {cause}")
    as_trained = "as in training" if count == span.tokens else f"where training had {span.tokens:,}"
    detail = f"It gives an image of {span.width} by {span.height} pixels {count:,} tokens, {as_trained}."
    return Check(name="Processor", passed=count == span.tokens, detail=detail)
