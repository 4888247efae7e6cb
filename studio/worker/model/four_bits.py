"""Weights in 4 bits, held as Unsloth holds them in training. transformers does that for no expert."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.packed.expert_weights import ExpertProjection
from ..engine.packed.experts import GroupedExperts
from ..engine.packed.kernels import Kernels
from .outline import is_expert_stack


def left_whole(model: Any, quantised: Collection[str]) -> str:
    """The modules for bitsandbytes to skip, as a pattern: it would take a name for a prefix.

    Each is named. On a GPU, Unsloth also tries other spellings of a module, which "all but" would match.
    """
    holders = {name.rpartition(".")[0] for name, _ in model.named_parameters(remove_duplicate=False)}
    others = holders - {name.removesuffix(".weight") for name in quantised}
    return f"(?:{'|'.join(map(re.escape, sorted(others)))})$"


def packed(weight: Tensor, stored_as: str | None = None) -> Any:
    """One that was stored in 4 bits keeps its scales whole, which a second rounding would move."""
    from bitsandbytes.nn import Params4bit

    parameter = Params4bit(
        weight.contiguous(),
        requires_grad=False,
        quant_type=stored_as or "nf4",
        compress_statistics=not stored_as,
    )
    return parameter.to(weight.device)


def rounded(weight: Tensor) -> Tensor:
    """What `packed` stands for. A QLoRA adapter has learnt to go with this rounding."""
    from bitsandbytes.functional import dequantize_4bit

    parameter = packed(weight)
    whole: Tensor = dequantize_4bit(parameter.data, parameter.quant_state)
    return whole


def packed_mxfp4(blocks: Tensor, scales: Tensor) -> Any:
    parameter: Any = nn.Parameter(blocks, requires_grad=False)
    parameter.mxfp4_scales, parameter.mxfp4_transposed = scales, True
    return parameter


def keep_layout(model: Any) -> None:
    """On some CPUs, bitsandbytes would rearrange the weights at their first use, under the engine's feet."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def compute_from_packed(experts: Any, outline: Any) -> None:
    """Have `experts` compute without unpacking a stack. `outline` is their copy on the meta device."""
    # As a child, the outline would add its empty weights to the model's.
    vars(experts)["packed_outline"] = outline
    experts.forward = partial(_forward, outline, experts)


@contextmanager
def adding_adapters(model: Any) -> Iterator[None]:
    """PEFT sizes an expert's adapter by its stack, and would add the two together at each pass."""
    held = [
        (module, name, weight)
        for module in model.modules()
        if "packed_outline" in vars(module)
        for name, weight in module.named_parameters()
        if is_expert_stack(f".{name}")
    ]
    for module, name, weight in held:
        shape = getattr(module.packed_outline, name).shape
        setattr(module, name, nn.Parameter(torch.zeros((), device=weight.device).expand(shape), False))
    try:
        yield
    finally:
        for module, name, weight in held:
            setattr(module, name, weight)
    for wrapper in model.modules():
        if hasattr(wrapper, "parameter_name") and "packed_outline" in vars(inner := wrapper.get_base_layer()):
            wrapper.forward = partial(_forward, inner.packed_outline, wrapper)


def _forward(
    outline: Any, experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if hidden_states.is_cuda and torch.cuda.get_device_capability(hidden_states.device) >= (8, 0):
        # The loop below takes seconds for each pass through a whole model.
        grouped = GroupedExperts(outline, experts, outline.down_proj.dtype, Kernels(False))
        return grouped.forward(hidden_states, top_k_index, top_k_weights)
    up = ExpertProjection(outline, experts, "gate_up_proj" if outline.has_gate else "up_proj")
    down = ExpertProjection(outline, experts, "down_proj")
    activate = outline._apply_gate if outline.has_gate else outline.act_fn
    result = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in torch.unique(top_k_index).tolist():
        tokens, picks = torch.where(top_k_index == expert)
        x = _project(activate(_project(hidden_states[tokens], up, expert)), down, expert)
        result.index_add_(0, tokens, x.float() * top_k_weights[tokens, picks, None])
    return result.to(hidden_states.dtype)


def _project(x: Tensor, projection: ExpertProjection, expert: int) -> Tensor:
    y = x @ projection.stack[expert].to(x.dtype).T
    a, b, scale = projection.adapter
    if a is not None and b is not None:
        y = y + scale * (x @ a[expert].to(x.dtype).T) @ b[expert].to(x.dtype).T
    return y if projection.bias is None else y + projection.bias[expert].to(y.dtype)
