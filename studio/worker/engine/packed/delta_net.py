"""Qwen3.5's linear attention layer over packed rows: a short convolution, then the gated delta rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .modeling import current

# The log of the decay at a row's first token. Its exponential is zero in 32 bits, so the state is emptied
# and the kernels need no row bounds, which would change their shapes from one batch to the next.
FORGET = -120.0


class DeltaNet(nn.Module):
    def __init__(
        self,
        outline: Any,
        loaded: Any,
        norm: Callable[[Tensor, Tensor], Tensor],
        linears: Callable[[Sequence[str]], Callable[[Tensor], list[Tensor]]],
    ) -> None:
        super().__init__()
        self._inward = linears(["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"])
        self._outward, self._norm = linears(["out_proj"]), norm
        self._weights = loaded.conv1d.weight, loaded.A_log, loaded.dt_bias
        self._layer, self._reach = outline.layer_idx, outline.conv_kernel_size - 1
        self._key_shape = outline.num_k_heads, outline.head_k_dim

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        context = current.context
        mixed, gate, strength, decay = self._inward(hidden_states.squeeze(0))
        earlier = context.earlier(self._layer, mixed, self._reach)
        inputs = current.run(
            _rule_inputs, mixed, strength, decay, context.positions, earlier, self._weights, self._key_shape
        )
        recalled = context.recur(self._layer, inputs)
        return self._outward(self._norm(recalled, gate.view(recalled.shape)).flatten(1))[0][None]


def _rule_inputs(
    mixed: Tensor,
    strength: Tensor,
    decay: Tensor,
    positions: Tensor,
    earlier: Tensor | None,
    weights: tuple[Tensor, Tensor, Tensor],
    key_shape: tuple[int, int],
) -> tuple[Tensor, ...]:
    taps, log_rate, bias = weights
    # Convolving again in the backward pass is cheaper than keeping the result in 32 bits.
    query, key, value = checkpoint(
        _convolve, mixed, positions, earlier, taps, key_shape, use_reentrant=False, preserve_rng_state=False
    )
    log_decay = -log_rate.float().exp() * functional.softplus(decay.float() + bias)
    log_decay = torch.where(positions[:, None] == 0, FORGET, log_decay)
    return query, key, value.unflatten(1, (decay.shape[1], -1)), log_decay, strength.sigmoid()


def _convolve(
    x: Tensor, positions: Tensor, earlier: Tensor | None, taps: Tensor, key_shape: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    taps = taps[:, 0].float()
    total = x * taps[:, -1]
    for back in range(1, taps.shape[1]):
        before = functional.pad(x, (0, 0, back, 0))[: len(x)] if earlier is None else earlier[:, -back]
        total = total + torch.where(positions[:, None] >= back, before, 0) * taps[:, -1 - back]
    width = key_shape[0] * key_shape[1]
    query, key, value = functional.silu(total).split([width, width, x.shape[1] - 2 * width], dim=1)

    def unit(heads: Tensor) -> Tensor:
        heads = heads.unflatten(1, key_shape)
        return (heads * torch.rsqrt(heads.pow(2).sum(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return unit(query), unit(key), value.to(x.dtype).contiguous()
