"""A GGUF's projector, and its check on rows with images. llama.cpp scales and frames those its own way."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from ...data.images.sight import sight_of
from ...data.images.store import IMAGES, ImageStore
from ...files import editing
from ...protocol.manifest import SURE, ImageProbe, Manifest
from ...protocol.results import Check
from .comparison import WITH_IMAGES
from .llama_server import LlamaServer

# Where llama-server puts an image, with the tokens that frame it.
MARKER = "<__media__>"
POSITIONS = 8


def fit_the_processor(merged: Path) -> None:
    """llama.cpp cuts SmolVLM's images into tiles whatever the processor says, unless the size is 0."""
    for path in merged.glob("*processor_config.json"):
        with editing(path) as settings:
            images = settings.get("image_processor", settings)
            if images.get("do_image_splitting") is False:
                images["size"] = {"longest_edge": 0}


def check_images(server: LlamaServer, manifest: Manifest, tokenizer: Any, source: Path) -> list[Check]:
    """Where the trained model is sure of a token of its answer, the GGUF must write it too."""
    if not manifest.image_probes:
        return []
    store, agreed = ImageStore(source / IMAGES), []
    for probe in manifest.image_probes:
        files = [_encoded(store, image.id) for image in probe.images]
        for back in range(min(POSITIONS, len(probe.candidates)), 0, -1):
            candidates, trained = probe.candidates[-back], probe.trained[-back]
            prompt = {"prompt_string": _text(probe, back, tokenizer), "multimodal_data": files}
            favourite = candidates[np.argmax(trained)]
            # The server cannot write a part of a character.
            if max(trained) > SURE and "\ufffd" not in tokenizer.decode([*probe.ids[:-back], favourite]):
                agreed.append(server.write(prompt, 1) == [favourite])
    theirs, ours = server.length_of(prompt), len(probe.ids) - 1
    detail = (
        f"It writes {sum(agreed)} of the {len(agreed)} tokens that the trained model is sure of."
        if agreed
        else "It reads images. The trained model is not yet sure of any token to compare on the rows tried."
    )
    if theirs != ours:
        detail += f" llama.cpp scales images its own way: a row of {ours:,} tokens has {theirs:,} there."
    return [Check(name=WITH_IMAGES, passed=all(agreed), detail=detail)]


def _encoded(store: ImageStore, id: str) -> str:
    """llama.cpp reads neither WebP nor TIFF, and turns nothing upright."""
    file = io.BytesIO()
    store.open(id).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def _text(probe: ImageProbe, back: int, tokenizer: Any) -> str:
    """Of all but the row's last tokens."""
    sight, ids = sight_of(tokenizer), probe.ids[:-back]
    assert sight
    frame, texts, done = set(tokenizer.convert_tokens_to_ids(list(sight.frame))), [], 0
    for image in probe.images:
        start, end = image.start, image.end
        while start > done and ids[start - 1] in frame:
            start -= 1
        while end < len(ids) and ids[end] in frame:
            end += 1
        texts.append(ids[done:start])
        done = end
    return MARKER.join(tokenizer.decode(text) for text in [*texts, ids[done:]])
