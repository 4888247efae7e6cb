"""The sizes of a model that decide what training it costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# The architectures whose layers `worker.tuned` knows.
TUNED_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text"})


@dataclass(frozen=True)
class ModelShape:
    family: str
    layers: int
    hidden: int
    intermediate: int
    query_width: int
    key_width: int
    vocabulary: int
    tied: bool
    context_length: int | None = None
    # Mixture of experts: weights in a layer's experts, and the share of them that one token meets.
    expert_weights: int = 0
    active_share: float = 0.0
    # Whatever else the checkpoint holds, such as a vision tower: loaded, never trained.
    other_weights: int = 0
    prequantised: bool = False
    experts_per_token: int = 0
    # Unsloth gives it flex attention, which uncompiled keeps a score for every pair of tokens.
    needs_compiling: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape":
        """From the text model's config, with transformers' defaults filled in."""

        def first(*names: str, default: int = 0) -> int:
            values = (config.get(name) for name in names)
            value = next((value for value in values if value), default)
            return max(value) if isinstance(value, list) else int(value)

        hidden, heads = (
            first("hidden_size", "n_embd", "d_model"),
            first("num_attention_heads", "n_head", default=1),
        )
        head = first("head_dim", default=hidden // heads)
        intermediate = first("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        experts = first("num_experts", "num_local_experts", "n_routed_experts")
        chosen, family = first("num_experts_per_tok", "top_k_experts"), config["model_type"]
        return cls(
            family=family,
            layers=first("num_hidden_layers", "n_layer"),
            hidden=hidden,
            intermediate=intermediate,
            query_width=heads * head,
            key_width=first("num_key_value_heads", default=heads) * head,
            vocabulary=first("vocab_size"),
            tied=bool(config.get("tie_word_embeddings")),
            context_length=first("max_position_embeddings", "n_positions") or None,
            expert_weights=3 * experts * hidden * first("moe_intermediate_size", default=intermediate),
            active_share=chosen / experts if experts else 0.0,
            experts_per_token=chosen if experts else 0,
            needs_compiling=family in ("gemma3_text", "gpt_oss") or (head > 128 and "gemma4" not in family),
        )

    @property
    def tuned(self) -> bool:
        return self.family in TUNED_FAMILIES

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """A layer's matrices, as (inputs, outputs)."""
        hidden, inner, query, key = self.hidden, self.intermediate, self.query_width, self.key_width
        shared = {"o_proj": (query, hidden), "down_proj": (inner, hidden)}
        if self.family == "phi3":
            return {"qkv_proj": (hidden, query + 2 * key), "gate_up_proj": (hidden, 2 * inner), **shared}
        attention = {"q_proj": (hidden, query), "k_proj": (hidden, key), "v_proj": (hidden, key)}
        return {**attention, "gate_proj": (hidden, inner), "up_proj": (hidden, inner), **shared}

    @property
    def dense_weights(self) -> int:
        return self.layers * sum(inputs * outputs for inputs, outputs in self.projections.values())

    @property
    def layer_weights(self) -> int:
        return self.dense_weights + self.layers * self.expert_weights

    @property
    def active_weights(self) -> float:
        """Weights in the layers that one token is multiplied by."""
        return self.dense_weights + self.layers * self.expert_weights * self.active_share

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def text_weights(self) -> int:
        return self.layer_weights + self.head_weights * (1 if self.tied else 2)

    def adapter_weights(self, rank: int, targets: Sequence[str]) -> int:
        known = self.projections
        chosen = [known[name] for name in targets if name in known] or known.values()
        return self.layers * rank * sum(map(sum, chosen))
