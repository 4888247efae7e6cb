"""How a model is stored, and which forms cannot be trained, from its small files alone."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError

# Bytes a weight, with its share of the scales, in the formats that stay packed when loaded.
PACKED_BYTES = {"bitsandbytes": 0.516, "bitsandbytes-8bit": 1.0, "mxfp4": 17 / 32}
_TRAINABLE = {None, "fp8", *PACKED_BYTES}
_TITLES = {"awq": "AWQ", "gptq": "GPTQ", "mlx": "MLX"}
_NOT_FOR_WRITING = ("Model", "ForMaskedLM", "ForPreTraining", "Classification", "ForQuestionAnswering")


def stored_format(config: Mapping[str, Any]) -> str | None:
    """From config.json. None for 16 or 32 bits."""
    stored = config.get("quantization_config") or config.get("quantization")
    if not stored or not isinstance(stored, Mapping):
        return None
    if "quant_method" not in stored and "bits" in stored:
        return "mlx"
    method = str(stored.get("quant_method", "bitsandbytes")).lower()
    return "bitsandbytes-8bit" if method == "bitsandbytes" and stored.get("load_in_8bit") else method


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is not there, or is damaged: transformers says what is wrong with those."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}


def check_format(name: str, folder: Path, files: Collection[str], original: str | None = None) -> None:
    """`files` names the weights too, which need not be here yet. `original` is what they were made from."""
    config = read_json(folder / "config.json")
    has_weights = any(file.startswith("model") and file.endswith(".safetensors") for file in files)
    if "adapter_config.json" in files and not has_weights:
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        raise InputError(
            f"{name} is an adapter, not a whole model. Give its base{f', {base},' if base else ''} as the "
            "model. To train on top of the adapter, merge it into its base and give that folder."
        )
    if any(file.lower().endswith(".gguf") for file in files) and not has_weights:
        raise in_gguf(name, original)
    stored = stored_format(config) or ("gptq" if "quantize_config.json" in files else None)
    if stored and stored not in _TRAINABLE:
        raise InputError(
            f"{name} is quantised with {_TITLES.get(stored, stored)}, which is for inference and cannot be "
            f"trained here. Choose {_source(original)}. With method: qlora, that is held in 4 bits too."
        )
    weights = read_json(folder / "model.safetensors.index.json").get("weight_map", ())
    if any(".gate_up_projs." in key for key in weights):
        raise InputError(
            f"{name} stores its experts in a layout that only Unsloth reads, so a result could not be "
            f"chatted with or exported. Choose {_source(original)}, whose experts are in 4 bits already."
        )
    if {"sentence_bert_config.json", "config_sentence_transformers.json"} & set(files):
        raise not_for_writing(name, "an embedding model")
    classes, own_code = config.get("architectures") or [], config.get("auto_map") or {}
    headless = [one for one in classes if one.endswith(_NOT_FOR_WRITING) and "LMHead" not in one]
    if headless and len(headless) == len(classes) and "AutoModelForCausalLM" not in own_code:
        raise not_for_writing(name, f"a {headless[0]}, which embeds or classifies")


def in_gguf(name: str, original: str | None = None) -> InputError:
    return InputError(
        f"{name} is in GGUF, llama.cpp's format, which cannot be trained. Choose {_source(original)}. "
        "Most results can be exported as a GGUF."
    )


def _source(original: str | None) -> str:
    return "the model that it was made from" + (f", {original}" if original else "")


def not_for_writing(name: str, what: str) -> InputError:
    return InputError(
        f"{name} is not a model that continues text: it is {what}. Choose a causal language model, such as "
        "one from the suggested list. It can learn to classify by writing the label."
    )
