"""The sizes of a model that decide what training it costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .census import Census, Matrix
from .formats import PACKED_BYTES, stored_format
from .packing import FUSED_FAMILIES, obstacle_to_packing


@dataclass(frozen=True)
class ModelShape:
    family: str
    layers: int
    hidden: int
    # Where the layers differ, these three are means.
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
    # Weights that are stored packed and stay so when loaded, and their format.
    packed_weights: int = 0
    packed_as: str | None = None
    # From the model's own modules. Without it, the layers are taken to be like Llama's.
    counted: Census | None = None
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape":
        """From the text model's config, with transformers' defaults filled in. Exact for fused families."""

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
            # Gemma 4 has a dense MLP beside its experts. Others have the experts in its place.
            intermediate=intermediate if not experts or "gemma4" in family else 0,
            query_width=heads * head,
            key_width=first("num_key_value_heads", default=heads) * head,
            vocabulary=first("vocab_size"),
            tied=bool(config.get("tie_word_embeddings")),
            context_length=first("max_position_embeddings", "n_positions") or None,
            expert_weights=3 * experts * hidden * first("moe_intermediate_size", default=intermediate),
            active_share=chosen / experts if experts else 0.0,
            experts_per_token=chosen if experts else 0,
            needs_compiling=family in ("gemma3_text", "gpt_oss") or (head > 128 and "gemma4" not in family),
            config=config,
        )

    def with_census(self, census: Census) -> "ModelShape":
        experts = [matrix for matrix in census.matrices if matrix.experts]
        return replace(
            self,
            counted=census,
            layers=len(census.kept),
            intermediate=census.intermediate,
            query_width=census.query_width,
            key_width=census.key_width,
            expert_weights=sum(matrix.weights for matrix in experts) // len(census.kept),
            active_share=self.experts_per_token / experts[0].experts if experts else 0.0,
            other_weights=census.other_weights,
        )

    def as_stored(self, config: Mapping[str, Any], file_bytes: int) -> "ModelShape":
        """`config` is the whole of config.json. FP8 is widened on loading, so it is like 16 bits."""
        stored = stored_format(config)
        if stored not in PACKED_BYTES:
            return replace(self, prequantised=stored is not None)
        each, whole = PACKED_BYTES[stored], self.text_weights + self.other_weights
        if stored == "mxfp4":
            packed = self.layers * self.expert_weights
        elif file_bytes:
            # Publishers leave some layers in 16 bits. The size of the files says how much.
            packed = min(whole, max(0, int((2 * whole - file_bytes) / (2 - each))))
        else:
            packed = self.quantisable_weights
        return replace(self, prequantised=True, packed_weights=packed, packed_as=stored)

    def obstacle(self, has_bf16_kernels: bool = True) -> str | None:
        """Why the packed engine does not take this model."""
        if self.census.own_code and not self.fused:
            return "this model's layers are its publisher's own code"
        return obstacle_to_packing({**self.config, "model_type": self.family}, has_bf16_kernels)

    @property
    def tuned(self) -> bool:
        return self.obstacle() is None

    @property
    def fused(self) -> bool:
        return self.family in FUSED_FAMILIES

    @cached_property
    def census(self) -> Census:
        return self.counted or self._like_llama()

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The matrices that can take an adapter, as (inputs, outputs). Of several sizes, the first."""
        adaptable = (matrix for matrix in self.census.matrices if matrix.adaptable and not matrix.experts)
        return {matrix.name: (matrix.inputs, matrix.outputs) for matrix in reversed(list(adaptable))}

    @cached_property
    def dense_weights(self) -> int:
        return sum(matrix.weights for matrix in self.census.matrices if not matrix.experts)

    @property
    def layer_weights(self) -> int:
        return self.dense_weights + self.layers * self.expert_weights

    @cached_property
    def quantisable_weights(self) -> int:
        """What QLoRA holds in 4 bits: routers stay whole."""
        return sum(matrix.weights for matrix in self.census.matrices if not matrix.routes)

    @property
    def active_weights(self) -> float:
        """Weights in the layers that one token is multiplied by."""
        return self.dense_weights + self.layers * self.expert_weights * self.active_share

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def text_weights(self) -> int:
        return self.census.text_weights

    def adapter_weights(self, rank: int, targets: Sequence[str], on_experts: bool = False) -> int:
        dense = [matrix for matrix in self.census.matrices if matrix.adaptable and not matrix.experts]
        chosen = [matrix for matrix in dense if matrix.name in targets] or dense
        chosen += [matrix for matrix in self.census.matrices if matrix.experts and on_experts]
        return rank * sum(matrix.copies * (matrix.inputs + matrix.outputs) for matrix in chosen)

    def _like_llama(self) -> Census:
        hidden, inner, query, key = self.hidden, self.intermediate, self.query_width, self.key_width
        if self.family == "phi3":
            inward = {"qkv_proj": query + 2 * key, "gate_up_proj": 2 * inner}
        else:
            inward = {"q_proj": query, "k_proj": key, "v_proj": key, "gate_proj": inner, "up_proj": inner}
        sizes = {name: (hidden, width) for name, width in inward.items()}
        sizes |= {"o_proj": (query, hidden), "down_proj": (inner, hidden)}
        matrices = [Matrix(name, *size, self.layers) for name, size in sizes.items() if all(size)]
        kept = 4 * hidden + 2 * query + 2 * key + 3 * inner
        if self.family in ("qwen3", "gemma3_text"):
            kept += query + key + (2 * hidden if self.family == "gemma3_text" else 0)
        if self.expert_weights and self.active_share:
            experts = max(1, round(self.experts_per_token / self.active_share))
            width = self.expert_weights // (3 * experts * hidden)
            matrices.append(Matrix("gate_up_proj", hidden, 2 * width, self.layers, experts))
            matrices.append(Matrix("down_proj", width, hidden, self.layers, experts))
            kept += 2 * width * self.experts_per_token
        return Census(
            matrices=tuple(matrices),
            text_weights=sum(matrix.weights for matrix in matrices) + self.head_weights * (2 - self.tied),
            other_weights=self.other_weights,
            kept=(kept,) * self.layers,
            intermediate=inner,
            query_width=query,
            key_width=key,
        )
