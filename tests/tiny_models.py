"""Tiny random models of each family, with a real tokenizer."""

import json
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    # Larger than usual, so that attention matters and a mistake in it shows.
    "initializer_range": 0.1,
}
GEMMA = {"head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
FAMILIES = {
    "llama": SIZES,
    "qwen2": {**SIZES, "tie_word_embeddings": True},
    "qwen3": {**SIZES, "head_dim": 32},
    "mistral": {**SIZES, "sliding_window": 8},
    "phi3": {**SIZES, "sliding_window": 8, "partial_rotary_factor": 0.5},
    "gemma3_text": {**SIZES, **GEMMA},
    "gemma3": {"text_config": {**SIZES, **GEMMA}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4_text": {
        **SIZES,
        **GEMMA,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": {**SIZES, **GEMMA, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def make_model(folder, tokenizer_folder, family="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**FAMILIES[family], **changes})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        # These start as constants, which would hide a mix-up between them.
        if "norm" in name or name.endswith("bias"):
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    if family == "gpt_oss":
        _store_experts_in_mxfp4(Path(folder))
    if family == "gemma3":  # The real checkpoint has a processor, and Unsloth loads it on a GPU.
        from transformers import Gemma3ImageProcessor, Gemma3Processor

        images = {"boi_token": "<repo_name>", "eoi_token": "<file_sep>", "image_token": "<filename>"}
        tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=images)
        Gemma3Processor(Gemma3ImageProcessor(), tokenizer, tokenizer.chat_template).save_pretrained(folder)
    return folder


def make_loud_gemma(folder, tokenizer_folder):
    """As in the real ones, a few channels of the residual grow past fp16's largest number."""
    from safetensors.torch import load_file, save_file

    make_model(folder, tokenizer_folder, "gemma3_text")
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if ".post_" in name:
            weight += 2000
            weight[:8] += 12000
    save_file(weights, folder / "loud", metadata={"format": "pt"})
    (folder / "loud").replace(folder / "model.safetensors")
    return folder


def _store_experts_in_mxfp4(folder):
    """As the real checkpoint does: blocks of 32 four-bit numbers, each with a power of two."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, folder / "packed", metadata={"format": "pt"})
    (folder / "packed").replace(folder / "model.safetensors")
    whole = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": whole}
    (folder / "config.json").write_text(json.dumps(config))
