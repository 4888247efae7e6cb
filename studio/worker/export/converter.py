"""Runs llama.cpp's converter, with a config under the names that it knows: `-m THIS CONVERTER ARGUMENTS`.

It reads the config through transformers, which has since renamed settings. It fails for lack of some, and
silently leaves out others.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

# Where a family lists its layers, and what the converter calls them there.
LAYER_LISTS = {"granitemoehybrid": "layer_types", "nemotron_h": "layers_block_type"}
OLD_LAYER_NAMES = {"full_attention": "attention", "linear_attention": "mamba"}


def old_layer_names(config: dict[str, Any]) -> dict[str, list[str]]:
    """For config.json too, which the converter reads for itself in the families that have Mamba layers."""
    key = LAYER_LISTS.get(str(config.get("model_type")), "")
    return {key: [OLD_LAYER_NAMES.get(kind, kind) for kind in config[key]]} if config.get(key) else {}


def with_old_names(read: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """`stored` is config.json, which has the old names unless transformers has saved it anew."""
    settings = stored | read | old_layer_names(read)
    if text := read.get("text_config"):
        settings["text_config"] = with_old_names(text, stored.get("text_config") or {})
    if "long_factor" in (rope := read.get("rope_parameters") or {}):
        settings["rope_scaling"] = rope
    if "block_auto_adjust_ff_dim" in read:
        settings["block_ff_dim"] = read["intermediate_size"]
    if "linear_attention" in (kinds := read.get("layer_types") or []) and "full_attention" in kinds:
        settings["full_attention_interval"] = kinds.index("full_attention") + 1
    if str(read.get("model_type")).startswith("gemma4") and "head_dim" in read and kinds:
        layers = (read.get("per_layer_config") or {}).values()
        full: dict[str, Any] = next(iter(layers), {})
        settings["global_head_dim"] = full.get("head_dim", read["head_dim"])
        settings["num_global_key_value_heads"] = full.get("num_key_value_heads")
    return settings


def main() -> None:
    from transformers import AutoConfig

    read_config = AutoConfig.from_pretrained

    def read_with_old_names(folder: Any, **options: Any) -> Any:
        config = read_config(folder, **options)
        settings = with_old_names(config.to_dict(), json.loads(Path(folder, "config.json").read_bytes()))
        vars(config)["to_dict"] = lambda: settings
        return config

    AutoConfig.from_pretrained = read_with_old_names
    del sys.argv[0]
    # As when it is run by itself: newer releases import a package that lies beside it.
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
