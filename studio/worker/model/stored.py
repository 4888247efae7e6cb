"""A model's weight files, read a parameter at a time: unpacked, and in the layout that it is loaded in."""

import json
import math
import re
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ...errors import TuneloftError
from ...models.formats import read_json, stored_format
from ...models.snapshots import WEIGHTS

# What bitsandbytes, FP8 and MXFP4 store beside a weight.
_SCALES = re.compile(
    r"(\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+|_scale_inv|activation_scale|_proj_scales)$"
)
_FOUR_BIT_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_FOUR_BIT_SCALES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def stored_as(folder: Path) -> str | None:
    return stored_format(read_json(folder / "config.json"))


def fp8_block(folder: Path) -> list[int] | None:
    """The rows and columns that share a scale. None where a whole matrix does."""
    return (read_json(folder / "config.json").get("quantization_config") or {}).get("weight_block_size")


class WeightFiles:
    """By the keys that the files would have, were nothing in them quantised."""

    def __init__(self, folder: Path) -> None:
        self._block = fp8_block(folder)
        self._paths: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        for path in sorted(folder.glob(WEIGHTS)):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    self._paths[key], self._shapes[key] = path, file.get_slice(key).get_shape()
        self.keys = [re.sub(r"_proj_blocks$", "_proj", key) for key in self._paths if not _SCALES.search(key)]

    def bytes_in_16_bits(self, key: str) -> int:
        if state := self._four_bit_state(key):
            return 2 * math.prod(json.loads(self._get(state).numpy().tobytes())["shape"])
        return 2 * math.prod(self._shapes[key]) if key in self._shapes else 4 * self._count(f"{key}_blocks")

    def four_bit_type(self, key: str) -> str | None:
        """nf4 or fp4, for a weight that bitsandbytes has stored."""
        return state.rpartition("__")[2] if (state := self._four_bit_state(key)) else None

    def mxfp4(self, key: str, device: str) -> tuple[Tensor, Tensor] | None:
        """The blocks and their scales, for a weight that is stored so."""
        if key in self._paths:
            return None
        return self._get(f"{key}_blocks").to(device), self._get(f"{key}_scales").to(device)

    def read(self, key: str, device: str = "cpu") -> Tensor:
        if packed := self.mxfp4(key, device):
            return _from_mxfp4(*packed)
        weight = self._get(key).to(device)
        if state := self._four_bit_state(key):
            parts = (state, *(key + ending for ending in _FOUR_BIT_SCALES))
            return _from_four_bits(weight, {part: self._get(part) for part in parts if part in self._paths})
        if (scales := f"{key}_scale_inv") in self._paths:
            return _from_fp8(weight, self._get(scales).to(device), self._block)
        return weight.bfloat16() if weight.is_floating_point() and weight.element_size() == 1 else weight

    def _four_bit_state(self, key: str) -> str | None:
        return next((key + ending for ending in _FOUR_BIT_STATES if key + ending in self._paths), None)

    def _count(self, key: str) -> int:
        return math.prod(self._shapes[key])

    def _get(self, key: str) -> Tensor:
        # Opened each time, since an open file keeps in memory all that was read from it.
        with safe_open(self._paths[key], "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


def _from_four_bits(codes: Tensor, parts: dict[str, Tensor]) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    weight: Tensor = dequantize_4bit(codes, QuantState.from_dict(parts, codes.device))
    return weight


def _from_fp8(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    # A scale in one byte is a power of two.
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if block and scales.ndim >= 2:
        rows, columns = weight.shape[-2:]
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return weight.float().mul_(scales).bfloat16()


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # An expert at a time: unpacking takes ten times the memory of its result.
    pairs = zip(blocks.split(1), scales.split(1), strict=True)
    return torch.cat([convert_moe_packed_tensors(*pair).to(blocks.device) for pair in pairs])


@dataclass
class WeightGroup:
    """Stored weights that transformers loads together, such as a layer's experts into one stack."""

    # The loaded parameter, or the first of several. None for a weight that this class does not load.
    name: str | None
    converter: Any = None
    # For each stored key, the converter's pattern that it matches, and its name just before converting.
    sources: dict[str, tuple[str | None, str]] = field(default_factory=dict)

    def load(self, files: WeightFiles, model: Any, device: str) -> dict[str, Tensor]:
        assert self.name
        if self.converter is None:
            (key,) = self.sources
            return {self.name: files.read(key, device)}
        converter = deepcopy(self.converter)
        for key, (pattern, _) in self.sources.items():
            converter.add_tensor(self.name, key, pattern, files.read(key, device))
        loaded = converter.convert(self.name, model=model, config=model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in loaded.items()}

    def as_stored(self, loaded: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        """Back under the files' keys, which vLLM and llama.cpp expect."""
        if self.converter is None:
            return dict(zip(self.sources, loaded.values(), strict=True))
        model._weight_conversions = [self.converter]
        reverted = revert_weight_conversion(model, loaded)
        if lost := [key for key, (_, name) in self.sources.items() if name not in reverted]:
            raise TuneloftError(
                f"transformers cannot write {lost[0]} as this model stores it. Export the adapter instead."
            )
        return {key: reverted[name] for key, (_, name) in self.sources.items()}


def stored_in_four_bits(folder: Path, model: Any) -> list[str]:
    """The parameters of `model` that bitsandbytes has stored. Publishers leave some whole."""
    files = WeightFiles(folder)
    return [
        one.name
        for one in weight_groups(files, model)
        if one.name and any(map(files.four_bit_type, one.sources))
    ]


def weight_groups(files: WeightFiles, model: Any) -> list[WeightGroup]:
    """Every stored weight, by transformers' own rules for loading it into `model`."""
    rules, loaded = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    groups: dict[str, WeightGroup] = {}
    for key in sorted(files.keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, loaded)
        if name not in loaded:
            name, pattern = key, None
        new = WeightGroup(name if name in loaded else None, by_pattern[pattern] if pattern else None)
        groups.setdefault(name, new).sources[key] = pattern, rename_source_key(key, renamings, [])[0]
    return list(groups.values())
