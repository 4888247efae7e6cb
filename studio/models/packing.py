"""Which models the packed engine takes. The planner and the engine both ask here."""

from collections.abc import Mapping
from typing import Any

# These have layers of our own. Every other ordinary decoder runs through transformers' layers.
FUSED_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text", "phi3", "gemma3_text"})
DELTA_RULE_FAMILIES = frozenset({"qwen3_5_text", "qwen3_5_moe_text"})
WIDEST_FLASH_HEAD = 256
_SINK_FAMILIES = frozenset({"gpt_oss"})
_ATTENTION_LAYERS = frozenset({"attention", "full_attention", "sliding_attention"})
_UNSUPPORTED = {
    "attention_dropout": "dropout inside attention",
    "resid_pdrop": "dropout between layers",
    "hidden_dropout": "dropout between layers",
    "attn_logit_softcapping": "a soft cap on attention scores",
    "alibi": "ALiBi positions",
    "cross_attention_layers": "cross-attention",
    "router_jitter_noise": "noise in its routers",
    "output_router_logits": "a loss that balances its experts",
}


def obstacle_to_sharing(config: Mapping[str, Any]) -> str | None:
    """Why the packed engine must compute each row's prefix for itself."""
    if config["model_type"] in DELTA_RULE_FAMILIES:
        return "this model's recurrent state would have to be copied to each row"
    return None


def obstacle_to_packing(config: Mapping[str, Any], has_bf16_kernels: bool = True) -> str | None:
    """Why a text model's config, with its defaults filled in, rules the packed engine out.

    `has_bf16_kernels` is False for a run on a GPU in another format than bf16, as on a T4.
    """
    family = config["model_type"]
    for key, feature in _UNSUPPORTED.items():
        if config.get(key):
            return f"this model has {feature}"
    if family in FUSED_FAMILIES:
        return None

    kinds = set(config.get("layer_types") or ())
    known = _ATTENTION_LAYERS | ({"linear_attention"} if family in DELTA_RULE_FAMILIES else set())
    if unknown := sorted(kinds - known):
        return f"the {family} architecture has {unknown[0]} layers"
    if not kinds and any(key.startswith("mamba_") for key in config):
        return f"the {family} architecture has state-space layers"
    if not (rope := config.get("rope_parameters")):
        return f"the {family} architecture has no rotary positions"
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return "this model's rotary positions change with a row's length"

    experts = any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
    if not has_bf16_kernels and (experts or family in DELTA_RULE_FAMILIES | _SINK_FAMILIES):
        return f"its kernels for the {family} architecture need bf16, and so an Ampere GPU or a newer one"
    return None
