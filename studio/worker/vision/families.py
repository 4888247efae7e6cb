"""How each family takes images. The start-up check holds all of this against the model's own forward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import InputError


@dataclass(frozen=True)
class Family:
    # Of the image processor's outputs, those that the model takes.
    pixel_inputs: tuple[str, ...]
    # The input that marks image tokens, where the model needs one.
    token_types: str | None = None
    # `get_image_features` gives a tensor for each image, and not one for them all.
    splits_features: bool = True
    # Tokens have a rotary position on each of three axes: time, height and width.
    has_axes: bool = False


_SMOL = Family(("pixel_values", "pixel_attention_mask"), splits_features=False)
_QWEN = Family(("pixel_values", "image_grid_thw"), "mm_token_type_ids", has_axes=True)
FAMILIES = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": Family(("pixel_values",), "token_type_ids", splits_features=False),
    "gemma4": Family(("pixel_values", "image_position_ids"), "mm_token_type_ids"),
    "mistral3": Family(("pixel_values", "image_sizes")),
}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise InputError(
            "This model was loaded without a vision tower that the studio can use, so it takes only text."
        )
    return FAMILIES[config.model_type]


def core_of(model: Any) -> Any:
    """The module that holds the tower and the language model, under any adapter and without the head."""
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).model


def tower_modules(model: Any) -> list[Any]:
    """The tower, and what projects its output for the language model. Gemma 4's ears are left out."""
    decoder = model.get_decoder()
    parts = core_of(model).named_children()
    return [one for name, one in parts if one is not decoder and "audio" not in name]


def processor_options(config: Any) -> dict[str, Any]:
    """What the family's processor tells its image processor."""
    if config.model_type == "mistral3":
        return {"patch_size": config.vision_config.patch_size * config.spatial_merge_size}
    return {}


def tower_features(model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
    """Of all these images' tokens in order, as [tokens, depth, width]."""
    output = core_of(model).get_image_features(**pixels, return_dict=True)
    pooled = output.pooler_output
    embedded = torch.cat(list(pooled)) if family_of(model.config).splits_features else pooled.flatten(0, -2)
    deeper = getattr(output, "deepstack_features", None) or ()
    return torch.stack([embedded, *(one.to(embedded.dtype) for one in deeper)], dim=1)


@contextmanager
def features_in_place(model: Any, features: Tensor) -> Iterator[dict[str, Any]]:
    """Inputs with which the model's own forward pass takes these, and leaves its tower alone."""
    core, (embedded, *deeper) = core_of(model), features.unbind(1)
    pooled = (embedded,) if family_of(model.config).splits_features else embedded[None]
    output = SimpleNamespace(pooler_output=pooled, deepstack_features=deeper)
    vars(core)["get_image_features"] = lambda *_, **__: output
    try:
        yield {"pixel_values": features.new_empty(0)}
    finally:
        del vars(core)["get_image_features"]


def positions_on_axes(length: int, grids: Sequence[tuple[int, int, int]]) -> NDArray[np.int64]:
    """As [3, length], for images given as (first token, rows, columns).

    An image takes as many positions as its longer side has tokens, and text goes on from there.
    """
    positions = np.tile(np.arange(length), (3, 1))
    for start, rows, columns in grids:
        end = start + rows * columns
        offsets = np.stack([np.zeros(end - start, np.int64), *np.divmod(np.arange(end - start), columns)])
        positions[:, start:end] = positions[0, start] + offsets
        positions[:, end:] -= rows * columns - max(rows, columns)
    return positions
