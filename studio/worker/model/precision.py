"""The number format and the mode that a model's passes run in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ...recipe import Precision
from ..distributed import ranks

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def native_precision() -> Precision:
    """For a model that has no run to say what it was trained in."""
    if not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


@contextmanager
def inference(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """For passes that leave a model in training as they found it."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), uncompiled(), autocast(model.device, dtype):
            yield
    finally:
        ranks.reshard(model)
        for module, training in modes.items():
            module.training = training


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def uncompiled() -> AbstractContextManager[Any]:
    """For a few passes through Unsloth's layers, which would otherwise spend half a minute compiling."""
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
