"""Which of transformers' classes a model is loaded in, and that class without its weights."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ...errors import InputError

# A model that also sees may have both. Its text layers have other names in each.
CLASSES = (AutoModelForImageTextToText, AutoModelForCausalLM)
_LAYERS = re.compile(r"(?:base_model\.model\.)?(.+?)\.\d+\.")
_TOWER = re.compile(r"\b(visual|vision_tower|vision_model)\.")
# The parameters that hold one matrix for each expert of a mixture.
_STACK = re.compile(r"\.(gate_up|up|down)_proj$")


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    """Of the model in 16 bits, however it is stored."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def classes_for(config: Any) -> list[Any]:
    own_code = getattr(config, "auto_map", None) or {}
    return [kind for kind in CLASSES if type(config) in kind._model_mapping or kind.__name__ in own_code]


def find_class(folder: Path, trust_remote_code: bool, layers: str | None) -> tuple[Any, Any]:
    """The class that has its text layers at the path `layers`, and its model on the meta device."""
    for kind in classes_for(read_config(folder, trust_remote_code)):
        with torch.device("meta"):
            outline = kind.from_config(
                read_config(folder, trust_remote_code), trust_remote_code=trust_remote_code
            )
        if layers is None or layers in dict(outline.named_modules()):
            return kind, outline
    wanted = f"with the adapter's {layers}" if layers else "that continues text"
    raise InputError(f"transformers cannot load {folder} as a model {wanted}. Put the run's own base there.")


def layers_in(names: Iterable[str]) -> str | None:
    """The path to the text layers, from the names of an adapter's weights."""
    of_text = (name for name in names if not _TOWER.search(name))
    return next((found[1] for name in of_text if (found := _LAYERS.match(name))), None)


def is_expert_stack(name: str) -> bool:
    return bool(_STACK.search(name))
