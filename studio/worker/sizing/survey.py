"""Counts a model's weights, and what its layers keep for the backward pass, from its outline.

The prepare job has no torch, so it runs `python -m tuneloft.worker.sizing.survey FOLDER OUT [--trust]`.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...files import atomic_write
from ...models.census import Census, Matrix
from ...models.packing import WIDEST_FLASH_HEAD
from ..model.adapters import projections
from ..model.outline import find_class, is_expert_stack

# The last projection of a block, whose result joins the residual.
_OUTWARD = re.compile(r"(o|out|down|c)_proj|output_linear|w2|wo|fc2|dense(_4h_to_h)?|per_layer_projection")
_ROUTER = re.compile(r"router|\.gate$")
# As in the packed engine's delta rule.
_CHUNK = 64


@dataclass
class _LayerWidths:
    kept: int = 0
    intermediate: int = 0
    query_width: int = 0
    key_width: int = 0
    recurrent_state: int = 0
    suits_flash: bool = True


def take_census(model: Any) -> Census:
    decoder = model.get_decoder()
    config, hidden = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]
    stack = max((one for one in decoder.modules() if isinstance(one, nn.ModuleList)), key=_count)
    picks = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    layers = [_survey_layer(layer, hidden, picks) for layer in stack]
    text_weights = _count(decoder, model.get_output_embeddings())
    per_layer = getattr(decoder, "embed_tokens_per_layer", None)
    return Census(
        matrices=tuple(replace(one, count=count) for one, count in Counter(_matrices(model)).items()),
        text_weights=text_weights,
        other_weights=_count(model) - text_weights,
        kept=tuple(layer.kept for layer in layers),
        intermediate=max(layer.intermediate for layer in layers),
        query_width=sum(layer.query_width for layer in layers) // len(layers),
        key_width=sum(layer.key_width for layer in layers) // len(layers),
        layer_inputs=per_layer.embedding_dim if per_layer else 0,
        recurrent_state=sum(layer.recurrent_state for layer in layers),
        own_code=type(decoder).__module__.startswith("transformers_modules"),
        without_flash=tuple(layer.query_width for layer in layers if not layer.suits_flash),
    )


def _count(*modules: Any) -> int:
    return sum(weight.numel() for weight in {weight for one in modules for weight in one.parameters()})


def _size(module: Any) -> tuple[int, int] | None:
    """A projection's inputs and outputs."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else None


def _stacks(module: Any) -> Iterator[Matrix]:
    for name, weight in module.named_parameters(recurse=False):
        if is_expert_stack(f".{name}"):
            experts, outputs, inputs = (
                weight.mT if getattr(module, "is_transposed", False) else weight
            ).shape
            yield Matrix(name, inputs, outputs, 1, experts)


def _matrices(model: Any) -> Iterator[Matrix]:
    text, adaptable = set(model.get_decoder().modules()), set(projections(model))
    for path, module in model.named_modules():
        if module not in text or module is model.get_output_embeddings():
            continue
        yield from _stacks(module)
        size, routes = _size(module), bool(_ROUTER.search(path))
        # Most routers are not linear layers, but have a weight like theirs.
        if routes and getattr(getattr(module, "weight", None), "ndim", 0) == 2:
            size = module.weight.shape[1], module.weight.shape[0]
        if size:
            yield Matrix(path.rpartition(".")[2], *size, 1, adaptable=path in adaptable, routes=routes)


def _survey_layer(layer: Any, hidden: int, picks: int) -> _LayerWidths:
    """Each norm keeps its input, and projections theirs once. Attention and gates keep what is projected."""
    found = _LayerWidths(kept=hidden * sum("Norm" in type(child).__name__ for child in layer.children()))
    for module in layer.modules():
        sizes = {name: size for name, child in module.named_children() if (size := _size(child))}
        inward = [size for name, size in sizes.items() if not _OUTWARD.fullmatch(name)]
        outward = sum(size[0] for name, size in sizes.items() if _OUTWARD.fullmatch(name))
        found.kept += sum({inputs for inputs, _ in inward}) + sum(outputs for _, outputs in inward) + outward
        # Only the first product's result, for each pick.
        found.kept += picks * sum(stack.outputs for stack in _stacks(module) if stack.name != "down_proj")
        if "in_proj_qkv" in sizes:
            # What the convolution gives, and the rule's result and its matrix for each chunk.
            found.kept += sizes["in_proj_qkv"][1] + outward + _CHUNK * module.num_v_heads
            found.recurrent_state += module.num_v_heads * module.head_k_dim * module.head_v_dim
        elif "Attention" in type(module).__name__:
            _add_attention(found, module, sizes, outward)
        else:
            found.intermediate = max(found.intermediate, outward)
    return found


def _add_attention(found: _LayerWidths, module: Any, sizes: dict[str, tuple[int, int]], query: int) -> None:
    key = query // getattr(module, "num_key_value_groups", 1)
    found.query_width += query
    found.key_width += key
    # DeepSeek's queries are wider than its values.
    head = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", 0)
    found.suits_flash = getattr(module, "v_head_dim", head) == head <= WIDEST_FLASH_HEAD
    for name, child in module.named_children():
        if "Norm" in type(child).__name__:
            found.kept += query if name.startswith("q") else key
    if sizes.get("q_proj", (0, 0))[1] == 2 * query:
        # Half of it is a gate, which keeps its sigmoid and the result before it.
        found.kept += 2 * query


def write_census(folder: Path, trust_remote_code: bool, out: Path) -> None:
    _, outline = find_class(folder, trust_remote_code, layers=None)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as partial:
        partial.write_bytes(TypeAdapter(Census).dump_json(take_census(outline)))


if __name__ == "__main__":
    write_census(Path(sys.argv[1]), "--trust" in sys.argv[3:], Path(sys.argv[2]))
