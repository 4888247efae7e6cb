"""Which weights get an adapter, and what a saved adapter says of the model that it was trained on."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from ...errors import InputError
from ..vision.families import tower_modules
from .outline import is_expert_stack, layers_in

ADAPTER_FILE = "adapter_model.safetensors"
# What chooses or weighs a mixture's experts, and what Mamba's kernel reads past any adapter.
_FROZEN = re.compile(r"router|\.gate$|shared_expert_gate$|(mamba|mixer)\.out_proj$")


def adapted_layers(adapter: Path) -> str | None:
    with safe_open(adapter / ADAPTER_FILE, "pt") as saved:
        return layers_in(saved.keys())


def projections(model: Any) -> list[str]:
    """Those that text passes through, by their whole names: a vision tower's have the same endings."""
    modules = _in_text_layers(model)
    # Llama 3.2 Vision skips these layers when there is no image.
    for_images = tuple(name.removesuffix("cross_attn") for name in modules if name.endswith(".cross_attn"))
    return [
        name
        for name, module in modules.items()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and not (_FROZEN.search(name) or name.startswith(for_images))
    ]


def target_modules(model: Any, wanted: list[str]) -> list[str]:
    endings = {name: name.rpartition(".")[2] for name in projections(model)}
    if unknown := sorted(set(wanted).difference(endings.values())):
        present = ", ".join(sorted(set(endings.values())))
        raise InputError(f"This model has no {unknown[0]}. Choose target modules from: {present}.")
    return [name for name, ending in endings.items() if not wanted or ending in wanted]


def tower_projections(model: Any) -> list[str]:
    inside = {module for part in tower_modules(model) for module in part.modules()}
    return [name for name, one in model.named_modules() if one in inside and isinstance(one, torch.nn.Linear)]


def expert_stacks(model: Any) -> list[str]:
    return [
        f"{path}.{name}"
        for path, module in _in_text_layers(model).items()
        for name, _ in module.named_parameters(recurse=False)
        if is_expert_stack(f".{name}")
    ]


def _in_text_layers(model: Any) -> dict[str, Any]:
    text = set(model.get_decoder().modules())
    return {name: one for name, one in model.named_modules() if one in text and re.search(r"\.\d+\.", name)}
