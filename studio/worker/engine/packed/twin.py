"""Any ordinary decoder over packed rows, through transformers' own layers.

The twin is the model's outline, given the loaded model's weights. Its linear layers, experts and delta rule
are ours. Norms and gates are compiled one by one: whole layers would take far longer to compile.
`check.py` compares the outcome with the model's own forward pass at the start of every run.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ...model.precision import autocast
from ..interface import UnsuitableError
from .delta_net import DeltaNet
from .experts import GroupedExperts
from .gradients import AdapterCopies
from .kernels import Kernels
from .modeling import current, outline_of
from .packing import Context, PackedContext
from .projections import Project, Projections

# Linear layers that read one input.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# A module with just these children is a gated MLP: its activation, its inward layers and its outward one.
GATED_MLPS = (
    ("act_fn", "gate_proj", "up_proj", "down_proj"),
    ("activation_fn", "gate_up_proj", "down_proj"),
    ("activation", "input_linear", "output_linear"),
)


class TwinDecoder:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        copies: AdapterCopies,
        run: Kernels,
        checkpointed_layers: int,
        dropout: torch.Generator | None,
        project: Project | None = None,
    ) -> None:
        self._dtype, self._run = dtype, run
        self._projections = project or partial(Projections, gradients=copies, run=run, dropout=dropout)
        loaded = model.get_decoder()
        outline = outline_of(loaded)
        self._embedding = outline.get_input_embeddings()
        self._twin = self._twin_of(outline, loaded)
        layers = [module for module in self._twin.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers[:checkpointed_layers]:
            vars(layer)["forward"] = partial(
                checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
            )
        trained = (name for name, weight in loaded.named_parameters() if weight.requires_grad)
        # Gemma 4's embeddings for each layer would otherwise take a thirtieth of the step, for nothing.
        self._starts_at_layers = bool(layers) and all(name.startswith("layers.") for name in trained)
        if self._starts_at_layers:
            vars(layers[0])["forward"] = partial(_start_gradients, layers[0].forward)
        if hasattr(self._twin, "_deepstack_process"):
            # Qwen3-VL's own picks the image tokens by a mask, which a graph cannot hold.
            vars(self._twin)["_deepstack_process"] = lambda hidden, _, addition: hidden + addition

    def __call__(self, embedded: Tensor, context: Context, ids: Tensor) -> Tensor:
        current.context, current.run = context, self._run
        current.embedded = embedded.detach() if self._starts_at_layers else embedded
        inputs: dict[str, Any] = {"position_ids": context.positions[None]}
        if isinstance(context, PackedContext) and (images := context.images):
            inputs |= {} if images.axes is None else {"position_ids": images.axes[:, None]}
            inputs |= {"deepstack_visual_embeds": images.additions} if images.additions else {}
        # Weights that are being trained are held in 32 bits.
        with autocast(embedded.device, self._dtype):
            output = self._twin(input_ids=ids[None], use_cache=False, **inputs)
        hidden: Tensor = output.last_hidden_state.squeeze(0).to(self._dtype)
        return hidden

    def _twin_of(self, outline: Any, loaded: Any) -> Any:
        if outline is self._embedding:
            # The engine embeds outside its graphs, where trained token rows are applied.
            return _StandIn(lambda ids: current.embedded[None])
        if hasattr(outline, "has_gate"):
            return GroupedExperts(outline, loaded, self._dtype, self._run)
        if hasattr(outline, "in_proj_qkv"):
            norm = self._twin_of(outline.norm, loaded.norm)
            return DeltaNet(outline, loaded, norm, partial(self._linears, loaded))
        children = dict(outline.named_children())
        if names := next((names for names in GATED_MLPS if set(names) == set(children)), None):
            inward, outward = self._linears(loaded, names[1:-1]), self._linears(loaded, names[-1:])
            return _StandIn(partial(_gated_mlp, children[names[0]], inward, outward))

        twin = copy.copy(outline)
        twin._parameters = _weights(outline._parameters, loaded)
        twin._buffers = _weights(outline._buffers, loaded)
        twin._modules = dict(outline._modules)
        linear = [name for name, child in children.items() if type(child) is nn.Linear]
        while linear:
            group = next((group for group in SIBLINGS if linear[0] in group), linear[:1])
            siblings = _Siblings(self._linears(loaded, found := [name for name in linear if name in group]))
            twin._modules |= {name: _StandIn(partial(siblings.output, n)) for n, name in enumerate(found)}
            linear = [name for name in linear if name not in found]
        for name, child in children.items():
            if type(child) is not nn.Linear:
                twin._modules[name] = self._twin_of(child, getattr(loaded, name))
        is_norm = "Norm" in type(outline).__name__ and all(w.ndim == 1 for w in outline.parameters())
        return _StandIn(partial(_norm_by_rows, twin)) if is_norm and not children else twin

    def _linears(self, loaded: Any, names: Sequence[str]) -> Callable[[Tensor], list[Tensor]]:
        projections = self._projections([getattr(loaded, name) for name in names])

        def project(x: Tensor) -> list[Tensor]:
            outputs = projections(x.flatten(0, -2).to(self._dtype), current.context)
            return [y.unflatten(0, x.shape[:-1]) for y in outputs]

        return project


class _StandIn(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


class _Siblings:
    """Whichever is asked first computes them all."""

    def __init__(self, project: Callable[[Tensor], list[Tensor]]) -> None:
        self._project = project
        self._ready: dict[int, tuple[Tensor, Tensor]] = {}

    def output(self, place: int, x: Tensor) -> Tensor:
        if place not in self._ready or self._ready[place][0] is not x:
            self._ready = {n: (x, y) for n, y in enumerate(self._project(x))}
        return self._ready.pop(place)[1]


def _start_gradients(layer: Callable[..., Any], hidden: Tensor, *arguments: Any, **options: Any) -> Any:
    return layer(hidden.detach().requires_grad_(torch.is_grad_enabled()), *arguments, **options)


def _weights(blanks: dict[str, Tensor | None], loaded: Any) -> dict[str, Tensor | None]:
    for name, blank in blanks.items():
        if blank is not None and (blank.ndim > 2 or not isinstance(getattr(loaded, name, None), Tensor)):
            raise UnsuitableError(f"it cannot use the {name} of this model's {type(loaded).__name__}")
    return {name: getattr(loaded, name, None) for name in blanks}


def _gated_mlp(
    activation: Any,
    inward: Callable[[Tensor], list[Tensor]],
    outward: Callable[[Tensor], list[Tensor]],
    x: Tensor,
) -> Tensor:
    gated = current.run(_gate, *inward(x.flatten(0, -2)), activation=activation)
    return outward(gated)[0].view(x.shape)


def _gate(*parts: Tensor, activation: Any) -> Tensor:
    gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=1)
    gated: Tensor = activation(gate) * up
    return gated


def _norm_by_rows(norm: Any, *inputs: Tensor) -> Tensor:
    """As rows, so that all norms of one width share a compiled kernel."""
    normed: Tensor = current.run(_norm, *(x.flatten(0, -2) for x in inputs), norm=norm)
    return normed.view(inputs[0].shape)


def _norm(*inputs: Tensor, norm: Any) -> Tensor:
    normed: Tensor = norm.forward(*inputs)
    return normed.to(inputs[0].dtype)
