"""The config of a tiny model of each family. Each name is transformers' model type."""

import os
from copy import deepcopy

# SmolLM2's.
WHOLE_VOCABULARY = 49152
# With all of that, the head is most of a tiny model's work on a CPU.
SMALL_VOCABULARY = WHOLE_VOCABULARY if os.environ.get("TEST_ON_GPU") else 4096
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": WHOLE_VOCABULARY,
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
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA_RULE = {
    **SIZES,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
# As E2B is: embeddings for each layer, shared keys, wider heads in the full layers and a soft cap.
GEMMA_4 = {
    **SIZES,
    **GEMMA,
    "num_hidden_layers": 4,
    "layer_types": 2 * GEMMA["layer_types"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "final_logit_softcapping": 3.0,
}
GEMMA_4_VISION = {**VISION, "num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.5, "logits_scaling": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 256.0, "original_max_position_embeddings": 16}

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
    "gemma4": {"text_config": GEMMA_4, "vision_config": GEMMA_4_VISION, "audio_config": None},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5": {"text_config": DELTA_RULE, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": {**DELTA_RULE, **EXPERTS, "shared_expert_intermediate_size": 64},
        "vision_config": QWEN_VISION,
    },
    "qwen3_moe": {**SIZES, **EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "mixtral": {**SIZES, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "mistral3": {
        "text_config": {
            **SIZES,
            "model_type": "ministral3",
            "head_dim": 32,
            "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.1},
        },
        "vision_config": {**VISION, "model_type": "pixtral"},
    },
    "granite": {**SIZES, **GRANITE, "attention_multiplier": 0.2},
    "granitemoehybrid": {
        **SIZES,
        **GRANITE,
        "attention_multiplier": 0.2,
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "position_embedding_type": "rope",
    },
    "olmo2": SIZES,
    "olmo3": {**SIZES, "sliding_window": 8, "layer_types": GEMMA["layer_types"]},
    "smollm3": {**SIZES, "no_rope_layers": [1, 0]},
    # The packed engine does not take this one: it caps its attention scores.
    "gemma2": {**SIZES, **GEMMA},
}


def with_vocabulary(settings, size):
    """A deep copy, since transformers writes into the dictionaries that it is given."""
    settings = deepcopy(settings)
    text = settings.get("text_config", settings)
    text |= {name: size for name in text if name.startswith("vocab_size")}
    return settings


def tiny_config(family, vocabulary=SMALL_VOCABULARY, **changes):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **with_vocabulary(FAMILIES[family] | changes, vocabulary))


def tiny_network(family, dtype, **changes):
    """In the class of the family's real checkpoints, with seeded random weights."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in FAMILIES[family] else AutoModelForCausalLM
    model = kind.from_config(tiny_config(family, **changes), dtype=dtype)
    return vary_constants(model, family)


def vary_constants(model, family):
    import torch

    for name, weight in model.named_parameters():
        # These start as constants, which would hide a mix-up between them.
        if "norm" in name or name.endswith("bias"):
            weight.data += 0.1 * torch.randn_like(weight)
        # Gemma 4 does not scale its attention scores: these weights do, as in the real checkpoints.
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):
            weight.data *= 0.2
        # Or a recurrent state would fade within a token, and so would a leak of it.
        if name.endswith("A_log"):
            weight.data -= 5
    return model
