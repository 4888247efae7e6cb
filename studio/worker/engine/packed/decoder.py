"""A model's layers over packed rows: our fused ones where a family has them, or else transformers' own."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ....models.packing import FUSED_FAMILIES, obstacle_to_packing
from ..interface import UnsuitableError
from .fused import FusedDecoder
from .gradients import AdapterCopies
from .kernels import Kernels
from .packing import Context
from .projections import Project
from .tiled import TiledDecoder
from .twin import TwinDecoder


class PackedDecoder(Protocol):
    def __call__(self, embedded: Tensor, context: Context, ids: Tensor) -> Tensor:
        """The final hidden states, as [tokens, width]."""


def decoder_for(
    model: Any,
    dtype: torch.dtype,
    copies: AdapterCopies,
    run: Kernels,
    longest: int,
    checkpointed_layers: int = 0,
    dropout: torch.Generator | None = None,
    project: Project | None = None,
    tiled: bool = False,
    offloaded_layers: int = 0,
) -> PackedDecoder:
    config = model.get_decoder().config
    has_bf16_kernels = model.device.type == "cpu" or dtype == torch.bfloat16
    if obstacle := obstacle_to_packing(config.to_dict(), has_bf16_kernels):
        raise UnsuitableError(obstacle)
    if config.model_type in FUSED_FAMILIES and tiled:
        decoder = TiledDecoder(model, dtype, copies, run, longest, checkpointed_layers, dropout)
        decoder.offloaded_layers = offloaded_layers
        return decoder
    if config.model_type in FUSED_FAMILIES:
        return FusedDecoder(model, dtype, copies, run, longest, checkpointed_layers, dropout, project)
    return TwinDecoder(model, dtype, copies, run, checkpointed_layers, dropout, project)
