"""The gated delta rule: over packed rows in training, over prompts, and for one new token.

Its inputs are queries, keys and values as [tokens, heads, width], then the log of each head's decay and the
strength of its update. Several heads of values share one of keys.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ....planning.steps import split_padded
from ..interface import UnsuitableError

# Both implementations work through this many tokens at a time.
CHUNK = 64
PROMPT_TOKENS = 4096
# Triton's search among fla's settings takes over two minutes. These won it on an H200: warps, stages, tiles.
SETTINGS: dict[str, tuple[int, int, dict[str, int]]] = {
    "chunk_local_cumsum_scalar_kernel": (1, 3, {}),
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel": (1, 3, {"BK": 64}),
    "recompute_w_u_fwd_kernel": (4, 3, {}),
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": (4, 3, {"BV": 32}),
    "chunk_fwd_kernel_o": (4, 3, {"BK": 64, "BV": 64}),
    "chunk_bwd_kernel_dv_local": (4, 3, {}),
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": (4, 3, {"BV": 32}),
    "chunk_bwd_kernel_dqkwg": (4, 3, {}),
    "prepare_wy_repr_bwd_kernel": (4, 3, {}),
}


def over_packed_rows(inputs: Sequence[Tensor]) -> Tensor:
    """Rows stay apart only through the decay at each one's first token."""
    rule = _kernels() if inputs[0].is_cuda else _plain
    recalled: Tensor = rule(*(x[None] for x in inputs))[0]
    return recalled.squeeze(0)


def over_prompts(inputs: Sequence[Tensor], bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Also gives each row's last state. In plain torch, so that a first answer waits for no compiler."""
    query, key, value, log_decay, strength = inputs
    lengths = bounds.diff()
    recalled = torch.empty_like(value)
    states = value.new_empty(len(lengths), value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
    for rows in split_padded(sizes := lengths.tolist(), PROMPT_TOKENS):
        positions = torch.arange(sizes[rows[0]], device=value.device)
        real = positions < lengths[rows, None]
        places = (bounds[rows, None] + positions) * real
        # Padding neither decays the state nor adds to it.
        gates = (x[places] * real[..., None] for x in (log_decay, strength))
        found, states[rows] = _plain(query[places], key[places], value[places], *gates)
        recalled[places[real]] = found[real]
    return recalled, states


def step(inputs: Sequence[Tensor], states: Tensor) -> Tensor:
    """One token for each row. `states`, of [rows, heads, key width, value width], moves on in place."""
    query, key, value, log_decay, strength = (x.float() for x in inputs)
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], dim=1)[:, :, None] for x in (query, key))
    with torch.autocast(states.device.type, enabled=False):
        states *= log_decay.exp()[..., None, None]
        states.addcmul_(key.mT, (value[:, :, None] - key @ states) * strength[..., None, None])
        recalled: Tensor = (query @ states)[:, :, 0] * query.shape[-1] ** -0.5
    return recalled.to(inputs[2].dtype)


def _plain(query: Tensor, key: Tensor, value: Tensor, *gates: Tensor) -> tuple[Tensor, Tensor]:
    from .modeling import private_module

    rule = inspect.unwrap(private_module("qwen3_5").torch_chunk_gated_delta_rule)
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    with torch.autocast(value.device.type, enabled=False):
        recalled, states = rule(query, key, value, *gates, output_final_state=True)
    return recalled, states


@cache
def _kernels() -> Callable[..., Any]:
    """fla's, from the copy that Unsloth ships with its corrections for Hopper and Blackwell."""
    from unsloth_zoo.temporary_patches import fla_vendor

    if "fla" not in sys.modules and not (
        fla_vendor._torch_triton_cuda_supported() and fla_vendor._inject_vendored_fla()[0]
    ):
        raise UnsuitableError("the delta rule's kernels do not run on this GPU")
    rule: Callable[..., Any] = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    settle_searches()
    return rule


def settle_searches() -> None:
    """The settings need Hopper's shared memory. Other GPUs search once, and Triton keeps what it finds."""
    if torch.cuda.get_device_capability() == (9, 0):
        for name, search in searches().items():
            settled = [c for c in search.configs if (c.num_warps, c.num_stages, c.kwargs) == SETTINGS[name]]
            search.configs = settled or search.configs


def searches() -> dict[str, Any]:
    """Triton's autotuner for each kernel in `SETTINGS`."""
    modules = [module for name, module in sys.modules.items() if name.startswith("fla.ops.")]
    kernels = {name: vars(module)[name] for module in modules for name in SETTINGS.keys() & vars(module)}
    return {name: kernel if hasattr(kernel, "configs") else kernel.fn for name, kernel in kernels.items()}
