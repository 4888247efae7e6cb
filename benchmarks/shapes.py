"""Writes a model of a real shape with random weights: `shapes.py NAME TOKENIZER FOLDER`.

Speed and memory depend on the shape alone, and this needs no licence and no download.
"""

import sys
from typing import Any


def _sizes(hidden: int, inner: int, layers: int, heads: int, keys: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }


_TIED = {"tie_word_embeddings": True}
_SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 896,
    "patch_size": 14,
    "vision_use_head": False,
}
_SMALL = _sizes(1024, 3072, 6, 16, 4, 49152)
SHAPES: dict[str, dict[str, Any]] = {
    "llama-70b": {"model_type": "llama", **_sizes(8192, 28672, 80, 64, 8, 128256)},
    "llama-8b": {"model_type": "llama", **_sizes(4096, 14336, 32, 32, 8, 128256)},
    # Llama 2's, with a vocabulary large enough for the tokenizer.
    "llama-7b": {"model_type": "llama", **_sizes(4096, 11008, 32, 32, 32, 49152)},
    "llama-1b": {"model_type": "llama", **_sizes(2048, 8192, 16, 32, 8, 128256), **_TIED},
    "qwen-1.5b": {"model_type": "qwen2", **_sizes(1536, 8960, 28, 12, 2, 151936), **_TIED},
    "gemma-4b": {
        "model_type": "gemma3",
        "text_config": {**_sizes(2560, 10240, 34, 8, 4, 262208), "head_dim": 256, "sliding_window": 1024},
        "vision_config": _SIGLIP,
    },
    # A mixture of experts like Gemma 4 26B-A4B, with a fifth of the layers.
    "gemma4-moe": {
        "model_type": "gemma4_text",
        **_sizes(2816, 2112, 6, 16, 8, 262144),
        **_TIED,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    # One small model of each family, with windows shorter than the rows.
    "llama": {"model_type": "llama", **_SMALL},
    "qwen2": {"model_type": "qwen2", **_SMALL, **_TIED},
    "qwen3": {"model_type": "qwen3", **_SMALL, "head_dim": 128},
    "mistral": {"model_type": "mistral", **_SMALL, "sliding_window": 32},
    "phi3": {"model_type": "phi3", **_SMALL, "sliding_window": 32, "partial_rotary_factor": 0.75},
    "gemma3": {"model_type": "gemma3_text", **_SMALL, "head_dim": 256, "sliding_window": 32},
}


def write_model(name: str, tokenizer: str, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    # Unsloth wants a pad token other than the stop token.
    AutoTokenizer.from_pretrained(tokenizer, pad_token="<|endoftext|>").save_pretrained(folder)
    if "vision_config" in SHAPES[name]:
        _write_processor(folder)


def _write_processor(folder: str) -> None:
    """The multimodal checkpoint comes with one, and Unsloth loads it."""
    from transformers import AutoTokenizer, Gemma3ImageProcessor, Gemma3Processor

    images = {"boi_token": "<repo_name>", "eoi_token": "<file_sep>", "image_token": "<filename>"}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=images)
    Gemma3Processor(Gemma3ImageProcessor(), tokenizer, tokenizer.chat_template).save_pretrained(folder)


if __name__ == "__main__":
    write_model(*sys.argv[1:])
