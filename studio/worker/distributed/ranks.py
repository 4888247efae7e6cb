"""The processes that torchrun starts for one run. In a process that is alone, all of this is trivial."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")
# The others wait while the first rank saves or judges. A dead rank is noticed by torchrun, not by this.
PATIENCE = timedelta(hours=12)


def join(on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        # accelerate calls a rank's CPU `cpu:0`, where torch.load does not know how to put an optimizer.
        torch.serialization.register_package(11, lambda _: None, lambda x, to: x if to == "cpu:0" else None)
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else None
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=PATIENCE, device_id=device)


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_first() -> bool:
    """The first rank alone writes to the job folder."""
    return own() == 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank. It is also how they wait for each other."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def add_up(tensors: Sequence[torch.Tensor]) -> None:
    if dist.is_initialized():
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            pending.wait()


def is_sharded(model: Any) -> bool:
    return dist.is_initialized() and hasattr(model, "unshard")


def reshard(model: Any) -> None:
    """FSDP keeps some weights whole for a backward pass. If none follows, they stand in for the real ones."""
    for module in filter(is_sharded, model.modules()) if is_sharded(model) else ():
        module.reshard()


def agreed(model: Any, value: Value) -> Value:
    """A pass through a sharded model takes every rank, so all must decide as the first one does."""
    return gather(value)[0] if is_sharded(model) else value
