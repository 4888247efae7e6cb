"""Whole weights without Unsloth, in the class and the formats that a run was trained in."""

import re
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, GenerationConfig, Mxfp4Config
from transformers.pytorch_utils import Conv1D

from ...errors import TuneloftError
from ...models.formats import PACKED_BYTES
from ...protocol.manifest import Manifest
from ...protocol.results import Fingerprint
from ...recipe import Precision
from . import four_bits
from .adapters import adapted_layers
from .memory import free_memory
from .outline import find_class, is_expert_stack, read_config
from .precision import DTYPES
from .stored import WeightFiles, stored_as, weight_groups

# The formats that transformers can widen to 16 bits as it loads.
WIDENING: dict[str, Any] = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}


@dataclass(frozen=True)
class Weights:
    """Whole weights as they are loaded. Runs for which these are equal share them."""

    folder: Path
    precision: Precision
    # The parameters to hold in 4 bits: a QLoRA adapter has learnt to go with their rounding.
    quantised: frozenset[str]
    trust_remote_code: bool
    # Where an adapter expects the text layers, which tells the class. None where any class will do.
    layers: str | None = None
    # Two runs may have found different models in one folder.
    base_fingerprint: Fingerprint | None = None

    @classmethod
    def of(cls, manifest: Manifest, folder: Path, adapter: Path | None = None) -> "Weights":
        trust, layers = manifest.recipe.trust_remote_code, adapted_layers(adapter) if adapter else None
        quantised, fingerprint = frozenset(manifest.quantised), manifest.base.fingerprint
        return cls(folder, manifest.plain_precision, quantised, trust, layers, fingerprint)

    @property
    def stored_as(self) -> str | None:
        return stored_as(self.folder)

    @property
    def has_packed_experts(self) -> bool:
        return self.stored_as == "mxfp4" or any(map(is_expert_stack, self.quantised))

    @property
    def suits_transformers(self) -> bool:
        """Whether it loads them at all, if larger than they were in training."""
        return not (self.stored_as == "bitsandbytes" and self.has_packed_experts)

    def outline(self) -> tuple[Any, Any]:
        return find_class(self.folder, self.trust_remote_code, self.layers)

    def bytes_needed(self, plainly: bool) -> int:
        stored, wide = self.stored_as, DTYPES[self.precision].itemsize

        def bytes_each(name: str) -> float:
            if plainly and (is_expert_stack(name) or stored in WIDENING):
                return wide
            if stored == "mxfp4" and is_expert_stack(name):
                return PACKED_BYTES["mxfp4"]
            return PACKED_BYTES["bitsandbytes"] if name in self.quantised else wide

        return int(sum(one.numel() * bytes_each(name) for name, one in self.outline()[1].named_parameters()))


def load_as_trained(weights: Weights, device: str) -> Any:
    """In no more memory than training held them in."""
    if weights.has_packed_experts or weights.stored_as == "fp8":
        return _load_packed(weights, device)
    return load_plainly(weights, device_map=device)


def load_plainly(weights: Weights, **placement: Any) -> Any:
    """With transformers alone. What it cannot hold in 4 bits is given the same rounding in 16."""
    dtype, options = DTYPES[weights.precision], {}
    if widening := WIDENING.get(weights.stored_as or ""):
        options["quantization_config"] = widening(dequantize=True)
    elif weights.quantised and not weights.stored_as:
        options["quantization_config"] = _four_bit_config(weights)
    model, found = weights.outline()[0].from_pretrained(
        weights.folder,
        dtype=dtype,
        trust_remote_code=weights.trust_remote_code,
        output_loading_info=True,
        **options,
        **placement,
    )
    _refuse_missing(weights, found["missing_keys"])
    if widening:
        finish_widening(model, dtype)
    for name in weights.quantised:
        if not getattr(weight := model.get_parameter(name), "quant_state", None):
            weight.data = four_bits.rounded(weight.data)
    four_bits.keep_layout(model)
    return model.eval()


def finish_widening(model: Any, dtype: torch.dtype) -> None:
    """transformers leaves a widened weight, and one that it renamed, in the stored type."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.dtype != torch.float32:
            weight.data = weight.data.to(dtype)


def grow_vocabulary(model: Any, size: int) -> None:
    """By the config: an embedding may have more rows than the head, as Llama 3.2 Vision's does."""
    if model.config.get_text_config().vocab_size != size:
        model.resize_token_embeddings(size)


def _four_bit_config(weights: Weights) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[weights.precision],
        llm_int8_skip_modules=[four_bits.left_whole(weights.outline()[1], weights.quantised)],
    )


def _load_packed(weights: Weights, device: str) -> Any:
    """A parameter at a time, so that only one is ever whole."""
    dtype, trust, files = DTYPES[weights.precision], weights.trust_remote_code, WeightFiles(weights.folder)
    kind = weights.outline()[0]
    # Buffers that no file holds, such as the rotary frequencies, are computed here.
    with init_empty_weights(include_buffers=False):
        model = kind.from_config(read_config(weights.folder, trust), dtype=dtype, trust_remote_code=trust)
    empty = model.state_dict()
    _prepare_to_pack(model, weights)

    missing, in_32_bits = set(empty), model._get_dtype_plan(dtype)
    for group in weight_groups(files, model):
        if group.name is None:
            continue
        key = next(iter(group.sources))
        if blocks := files.mxfp4(key, device):
            _put(model, group.name, four_bits.packed_mxfp4(*blocks))
            missing.discard(group.name)
            continue
        for name, weight in group.load(files, model, device).items():
            wide = any(re.search(pattern, name) for pattern in in_32_bits)
            weight = weight.to(torch.float32 if wide else empty[name].dtype).reshape(empty[name].shape)
            if name in weights.quantised:
                weight = four_bits.packed(_outputs_first(model, name, weight), files.four_bit_type(key))
            _put(model, name, weight)
            missing.discard(name)
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    _refuse_missing(weights, missing)

    for name, buffer in list(model.named_buffers()):
        _put(model, name, buffer.to(device))
    if (weights.folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(weights.folder)
    four_bits.keep_layout(model)
    free_memory()
    return model.eval()


def _prepare_to_pack(model: Any, weights: Weights) -> None:
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    if weights.has_packed_experts:
        stacks = (name for name, _ in model.named_parameters() if is_expert_stack(name))
        for experts in {model.get_submodule(name.rpartition(".")[0]) for name in stacks}:
            four_bits.compute_from_packed(experts, deepcopy(experts))
    if not all(map(is_expert_stack, weights.quantised)):
        config = _four_bit_config(weights)
        replace_with_bnb_linear(model, config.llm_int8_skip_modules, config)
        # PEFT chooses its layers by this.
        model.is_loaded_in_4bit = True


def _outputs_first(model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
    module = model.get_submodule(name.rpartition(".")[0])
    return weight.T if getattr(module, "source_cls", None) is Conv1D else weight


def _put(model: Any, name: str, weight: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if leaf in module._parameters and not isinstance(weight, torch.nn.Parameter):
        weight = torch.nn.Parameter(weight, requires_grad=False)
    setattr(module, leaf, weight)


def _refuse_missing(weights: Weights, missing: set[str]) -> None:
    if missing:
        raise TuneloftError(
            f"The files in {weights.folder} lack {min(missing)}. Download or export the model again."
        )
