"""The files of an adapter or a merged model, as transformers and PEFT expect them."""

import json
import re
import shutil
from pathlib import Path

from safetensors import safe_open

from ...files import editing, link_or_copy
from ...models.snapshots import WEIGHTS
from ...protocol.manifest import Manifest
from ...protocol.specs import ExportFormat, Progress
from .model_card import model_card

# Only what is named here is exported: a result also holds rows of the data, and a checkpoint the optimizer.
TOKENIZER_FILES = ("tokenizer*", "chat_template.*", "*_tokens*.json", "vocab.*", "merges.txt", "*.tiktoken")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
PROCESSOR_FILES = "*processor_config.json"
# What a merged model needs of its base, apart from weights and the tokenizer.
BASE_FILES = ("config.json", "generation_config.json", PROCESSOR_FILES, "*.py")
MODEL_FILES = (WEIGHTS, "model.safetensors.index.json")


def write_export(
    source: Path,
    base: Path | None,
    format: ExportFormat,
    out: Path,
    progress: Progress,
    in_32_bits: bool = False,
) -> None:
    manifest = Manifest.load(source)
    wanted = (*TOKENIZER_FILES, *BASE_FILES, *(ADAPTER_FILES if format == "adapter" else MODEL_FILES))
    for path in source.iterdir():
        if any(map(path.match, wanted)):
            # Weights are large and never edited; the small files may be.
            (link_or_copy if path.match(WEIGHTS) else shutil.copyfile)(path, out / path.name)

    if format == "adapter":
        with editing(out / "adapter_config.json") as config:
            config.update(base_model_name_or_path=manifest.base.name, revision=manifest.base.commit)
    else:
        if base is not None:
            _merge_into(out, source, base, manifest, progress, in_32_bits)
        _fit_configs(out, manifest, in_32_bits)
    (out / "README.md").write_text(model_card(manifest, format, sees=_sees(out)), encoding="utf-8")


def _sees(export: Path) -> bool:
    if (export / "config.json").exists():
        config = json.loads((export / "config.json").read_bytes())
        return "vision_config" in config and "auto_map" not in config
    with safe_open(export / "adapter_model.safetensors", "np") as saved:
        return any(re.search(r"\.model\.(language|text)_model\.layers\.", name) for name in saved.keys())  # noqa: SIM118


def _merge_into(
    out: Path, adapter: Path, base: Path, manifest: Manifest, progress: Progress, in_32_bits: bool
) -> None:
    from .merging import merge  # Imports torch, which the other exports do without.

    merge(adapter, base, manifest, out, progress, in_32_bits)
    for path in (path for pattern in BASE_FILES for path in base.glob(pattern)):
        # A run with images has its own processor, which holds the size that it trained at.
        if not (path.match(PROCESSOR_FILES) and (adapter / path.name).exists()):
            shutil.copyfile(path, out / path.name)


def _fit_configs(out: Path, manifest: Manifest, in_32_bits: bool) -> None:
    with editing(out / "config.json") as config:
        text = config.get("text_config", config)
        if text.get("vocab_size_per_layer_input") and text.get("vocab_size") != manifest.vocabulary_size:
            text["vocab_size_per_layer_input"] = manifest.vocabulary_size
        text["vocab_size"] = manifest.vocabulary_size
        if in_32_bits:
            config.setdefault("dtype", "float32")
        for part in (config, text):
            part.pop("_name_or_path", None)
            part.pop("quantization_config", None)
            for key in {"dtype", "torch_dtype"} & part.keys():
                part[key] = "float32" if in_32_bits else "bfloat16" if part[key] == "float32" else part[key]
            if part.get("use_cache") is False:  # Training turns it off.
                part["use_cache"] = True
        stops = config.get("eos_token_id")
    with editing(out / "generation_config.json") as generation:
        stops = generation.get("eos_token_id", stops)
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        generation["eos_token_id"] = list(dict.fromkeys([*manifest.stop_token_ids, *stops]))
        # With this mark, transformers would rebuild the file from the model's config.
        generation.pop("_from_model_config", None)
        generation.pop("use_cache", None)
