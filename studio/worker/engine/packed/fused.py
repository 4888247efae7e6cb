"""Fused layers over packed rows, computed from the loaded model's own weights.

Llama, Mistral, Qwen 2, 3 and 3-VL, Phi-3 and Gemma 3 differ only in the few branches below.
`check.py` compares the outcome with the model's own forward pass at the start of every run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...model.precision import uncompiled
from ..interface import UnsuitableError
from . import kernels
from .gradients import AdapterCopies
from .images import ImageContext
from .packing import Context, PackedContext
from .projections import Project, Projections

GATES = {"silu": kernels.silu_gate, "gelu_pytorch_tanh": kernels.gelu_gate}
Rotation = tuple[Tensor, Tensor]


class FusedDecoder:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        copies: AdapterCopies,
        run: kernels.Kernels,
        longest: int,
        checkpointed_layers: int,
        dropout: torch.Generator | None,
        project: Project | None = None,
    ) -> None:
        text = model.get_decoder()
        config = text.config
        project = project or partial(Projections, gradients=copies, run=run, dropout=dropout)

        self._layers = [
            FusedLayer(layer, config, n, dtype, run, project) for n, layer in enumerate(text.layers)
        ]
        # The sum of Gemma's blocks grows past fp16's largest number.
        overflows = config.model_type == "gemma3_text" and dtype == torch.float16
        self._residual_dtype = torch.float32 if overflows else dtype
        self._final_norm = text.norm.weight
        self._checkpointed_layers = checkpointed_layers
        kinds = {layer.rotation_kind for layer in self._layers}
        rotary = text.rotary_emb
        self._rotations = {kind: _rotation_table(rotary, kind, longest, model.device) for kind in kinds}
        self._axis_of = _axis_of_each_frequency(rotary, model.device) if _has_axes(rotary) else None

    def __call__(self, embedded: Tensor, context: Context, ids: Tensor | None = None) -> Tensor:
        rotations, additions = self.rotations_in(context), self.additions_in(context)
        # Each block's update is added to the residual by the next norm, which saves a pass over memory.
        residual = embedded.to(self._residual_dtype)
        update = torch.zeros_like(residual, requires_grad=torch.is_grad_enabled())
        for index, layer in enumerate(self._layers):
            inputs = (residual, update, rotations[layer.rotation_kind], context)
            if index < self._checkpointed_layers:
                residual, update = checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                residual, update = layer(*inputs)
            if index < len(additions):
                update = update + additions[index]
        return self._layers[-1].add_and_norm(residual, update, self._final_norm)[1]

    def rotations_in(self, context: Context) -> dict[str | None, Rotation]:
        tables, images = self._rotations.items(), _images_in(context)
        if images is None or images.axes is None or self._axis_of is None:
            return {kind: (cos[context.positions], sin[context.positions]) for kind, (cos, sin) in tables}
        positions = images.axes[self._axis_of].T[:, None].contiguous()
        return {kind: (cos.gather(0, positions), sin.gather(0, positions)) for kind, (cos, sin) in tables}

    def additions_in(self, context: Context) -> Sequence[Tensor]:
        """To the outputs of the first layers, from a vision tower's deeper features."""
        images = _images_in(context)
        return (images and images.additions) or ()


class FusedLayer:
    def __init__(
        self,
        layer: Any,
        config: Any,
        index: int,
        dtype: torch.dtype,
        run: kernels.Kernels,
        project: Project,
    ) -> None:
        attention, mlp, gemma = layer.self_attn, layer.mlp, config.model_type == "gemma3_text"
        fused = hasattr(attention, "qkv_proj")
        self._run, self._index, self._dtype = run, index, dtype
        self._qkv = project(
            [attention.qkv_proj] if fused else [attention.q_proj, attention.k_proj, attention.v_proj]
        )
        self._output = project([attention.o_proj])
        self._gate_up = project([mlp.gate_up_proj] if fused else [mlp.gate_proj, mlp.up_proj])
        self._down = project([mlp.down_proj])

        activation = config.hidden_activation if gemma else config.hidden_act
        if activation not in GATES:
            raise UnsuitableError(f"it does not support the {activation} activation")
        self._gate = GATES[activation]

        self._norm_style = (config.rms_norm_eps, 1.0 if gemma else 0.0)
        self._before_attention = layer.input_layernorm.weight
        self._before_mlp = (
            layer.pre_feedforward_layernorm if gemma else layer.post_attention_layernorm
        ).weight
        self._after_attention = layer.post_attention_layernorm.weight if gemma else None
        self._after_mlp = layer.post_feedforward_layernorm.weight if gemma else None
        self._head_norms = (
            (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else None
        )

        self._head_width, self._scale = attention.head_dim, attention.scaling
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        kinds = getattr(config, "layer_types", None)
        sliding = kinds[index] == "sliding_attention" if kinds else config.model_type in ("mistral", "phi3")
        self._window = config.sliding_window if sliding else None
        self.rotation_kind: str | None = config.layer_types[index] if gemma else None

    def __call__(
        self, residual: Tensor, update: Tensor, rotation: Rotation, context: Context
    ) -> tuple[Tensor, Tensor]:
        residual, x = self.add_and_norm(residual, update, self._before_attention)
        update = self._norm(self._attention(x, rotation, context), self._after_attention, residual.dtype)
        residual, x = self.add_and_norm(residual, update, self._before_mlp)
        return residual, self._norm(self._mlp(x, context), self._after_mlp, residual.dtype)

    def attention_update(self, residual: Tensor, rotation: Rotation, context: Context) -> Tensor:
        """What the first half adds, for callers that keep the residual in one part."""
        attended = self._attention(self.norm(residual, self._before_attention), rotation, context)
        return self._norm(attended, self._after_attention, residual.dtype)

    def mlp_update(self, residual: Tensor, context: Context) -> Tensor:
        update = self._mlp(self.norm(residual, self._before_mlp), context)
        return self._norm(update, self._after_mlp, residual.dtype)

    def keep_mlp_gradients(self) -> None:
        for projections in self._gate_up, self._down:
            cast(Projections, projections).keep_gradients()

    def norm(self, residual: Tensor, weight: Tensor) -> Tensor:
        return self._norm(residual, weight, self._dtype)

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        both = self._run(kernels.add_and_norm, residual, update, weight, *self._norm_style, self._dtype)
        return cast(tuple[Tensor, Tensor], both)

    def _attention(self, x: Tensor, rotation: Rotation, context: Context) -> Tensor:
        parts = tuple(y.unflatten(1, (-1, self._head_width)) for y in self._qkv(x, context))
        query, key, value = parts if len(parts) == 3 else parts[0].split(self._heads, dim=1)
        if self._head_norms:
            query, key = self._run(
                kernels.norm_and_rotate, query, key, *rotation, self._head_norms, *self._norm_style
            )
        else:
            query, key = self._run(kernels.rotate, query, key, *rotation)
        attended = context.attend(self._index, query, key, value, self._scale, self._window)
        return self._output(attended.flatten(1), context)[0]

    def _mlp(self, x: Tensor, context: Context) -> Tensor:
        parts = self._gate_up(x, context)
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=1)
        return self._down(self._run(self._gate, gate, up), context)[0]

    def _norm(self, x: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        return x if weight is None else self._run(kernels.norm, x, weight, *self._norm_style, dtype)


def _images_in(context: Context) -> ImageContext | None:
    return context.images if isinstance(context, PackedContext) else None


def _has_axes(rotary: Any) -> bool:
    return hasattr(rotary, "mrope_section")


def _axis_of_each_frequency(rotary: Any, device: torch.device) -> Tensor:
    """Time, height or width: the one along which a step turns it, in the model's own module."""
    one_step = torch.eye(3, dtype=torch.int64, device=device)[:, None]
    with uncompiled():
        _, sin = rotary(torch.zeros(1, device=device), one_step)
    axes: Tensor = sin[0, :, : sin.shape[-1] // 2].argmax(0)
    return axes


def _rotation_table(rotary: Any, kind: str | None, longest: int, device: torch.device) -> Rotation:
    """Cosines and sines by position, from the model's own module, so that any rope scaling carries over."""
    positions = torch.arange(longest, device=device)[None]
    positions = positions.expand(3, 1, -1) if _has_axes(rotary) else positions
    with uncompiled():
        cos, sin = rotary(torch.zeros(1, device=device), positions, *([kind] if kind else []))
    half = cos.shape[-1] // 2
    return cos[0, :, None, :half].contiguous(), sin[0, :, None, :half].contiguous()
