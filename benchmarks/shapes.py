"""The configs of real models. Speed and memory depend on the shape alone, so the weights can be random.

NAME-tiny has the layout of NAME, and runs on a CPU.
"""

from copy import deepcopy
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


def _every(period: int, others: str, layers: int) -> list[str]:
    return [others if (layer + 1) % period else "full_attention" for layer in range(layers)]


_QWEN_3_5_4B = {
    "model_type": "qwen3_5",
    **_TIED,
    "text_config": {
        **_sizes(2560, 9216, 32, 16, 4, 248320),
        **_TIED,
        "head_dim": 256,
        "layer_types": _every(4, "linear_attention", 32),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2560,
    },
}
_QWEN_3_VL_4B = {
    "model_type": "qwen3_vl",
    **_TIED,
    "text_config": {
        **_sizes(2560, 9728, 36, 32, 8, 151936),
        **_TIED,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {**_QWEN_3_5_4B["vision_config"], "deepstack_visual_indexes": [5, 11, 17]},
    # Its marks for images come after SmolLM2's own tokens.
    "vision_start_token_id": 49152,
    "image_token_id": 49153,
    "vision_end_token_id": 49154,
    "video_token_id": 49155,
}
_GEMMA_4 = {**_TIED, "head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
_GEMMA_4_E2B = {
    "model_type": "gemma4",
    "text_config": {
        **_sizes(1536, 6144, 35, 8, 1, 262144),
        **_GEMMA_4,
        "layer_types": _every(5, "sliding_attention", 35),
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    "vision_config": {"use_clipped_linears": True},
    "audio_config": {"use_clipped_linears": True},
}


def _gemma_4_experts(layers: int) -> dict[str, Any]:
    return {
        "model_type": "gemma4",
        "text_config": {
            **_sizes(2816, 2112, layers, 16, 8, 262144),
            **_GEMMA_4,
            "layer_types": _every(6, "sliding_attention", layers),
            "sliding_window": 1024,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
        "vision_config": {
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "head_dim": 72,
            "standardize": True,
        },
    }


def _gpt_oss(layers: int) -> dict[str, Any]:
    return {
        "model_type": "gpt_oss",
        **_sizes(2880, 2880, layers, 64, 8, 201088),
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "layer_types": _every(2, "sliding_attention", layers),
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    }


_KEPT_WHOLE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": _KEPT_WHOLE}}
# Published checkpoints, towers included. Those named -6 are cut to six layers.
CHECKPOINTS: dict[str, dict[str, Any]] = {
    "qwen3.5-4b": _QWEN_3_5_4B,
    "gemma4-e2b": _GEMMA_4_E2B,
    "qwen3-30b-a3b-6": {
        "model_type": "qwen3_moe",
        **_sizes(2048, 6144, 6, 32, 4, 151936),
        "head_dim": 128,
        "rope_theta": 1e6,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gemma4-26b-a4b-6": _gemma_4_experts(6),
    "gemma4-26b-a4b": _gemma_4_experts(30),
    "gpt-oss-20b-6": {**_gpt_oss(6), **_MXFP4},
    "gpt-oss-20b-6-bf16": _gpt_oss(6),
    "gpt-oss-20b": {**_gpt_oss(24), **_MXFP4},
    "granite-8b": {
        "model_type": "granite",
        **_sizes(4096, 12800, 40, 32, 8, 49159),
        **_TIED,
        "rope_theta": 1e7,
        "rms_norm_eps": 1e-5,
        "attention_multiplier": 1 / 128,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 16.0,
    },
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-70b": {"model_type": "llama", **_sizes(8192, 28672, 80, 64, 8, 128256)},
    "llama-8b": {
        "model_type": "llama",
        **_sizes(4096, 14336, 32, 32, 8, 128256),
        "max_position_embeddings": 131072,
    },
    # Llama 2's, with a vocabulary large enough for the tokenizer.
    "llama-7b": {"model_type": "llama", **_sizes(4096, 11008, 32, 32, 32, 49152)},
    "llama-1b": {"model_type": "llama", **_sizes(2048, 8192, 16, 32, 8, 128256), **_TIED},
    "qwen-1.5b": {"model_type": "qwen2", **_sizes(1536, 8960, 28, 12, 2, 151936), **_TIED},
    "gemma-4b": {
        "model_type": "gemma3",
        "text_config": {**_sizes(2560, 10240, 34, 8, 4, 262208), "head_dim": 256, "sliding_window": 1024},
        "vision_config": _SIGLIP,
    },
    **CHECKPOINTS,
    "qwen3-vl-4b": _QWEN_3_VL_4B,
    # One small model of each family, with windows shorter than the rows.
    "llama": {"model_type": "llama", **_SMALL},
    "qwen2": {"model_type": "qwen2", **_SMALL, **_TIED},
    "qwen3": {"model_type": "qwen3", **_SMALL, "head_dim": 128},
    "mistral": {"model_type": "mistral", **_SMALL, "sliding_window": 32},
    "phi3": {"model_type": "phi3", **_SMALL, "sliding_window": 32, "partial_rotary_factor": 0.75},
    "gemma3": {"model_type": "gemma3_text", **_SMALL, "head_dim": 256, "sliding_window": 32},
}

TINY = "-tiny"
_TINY_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "vocab_size": 49216,
    "sliding_window": 32,
    "num_experts": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def config_of(name: str) -> dict[str, Any]:
    config = deepcopy(SHAPES[name.removesuffix(TINY)])
    if name.endswith(TINY):
        text = config.get("text_config", config)
        text |= {key: small for key, small in _TINY_TEXT.items() if text.get(key)}
        text["num_hidden_layers"] = 4
        if "layer_types" in text:
            text["layer_types"] = _every(2, text["layer_types"][0], 4)
        if text.get("hidden_size_per_layer_input"):
            text["vocab_size_per_layer_input"] = text["vocab_size"]
        for tower in (config[key] for key in ("vision_config", "audio_config") if key in config):
            tower["depth" if "depth" in tower else "num_hidden_layers"] = 1
            if "deepstack_visual_indexes" in tower:
                tower |= {"deepstack_visual_indexes": [0], "out_hidden_size": text["hidden_size"]}
    return config
