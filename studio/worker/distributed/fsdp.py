"""FSDP2, through Unsloth. Only runs that shard import this: on a CPU it brings in Unsloth's GPU code."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from unsloth.models import fsdp2_load, fsdp2_native, fsdp2_save

from ...planning.plan import Plan
from ..model.precision import DTYPES
from . import ranks


def loading(plan: Plan) -> AbstractContextManager[Any]:
    """Within this, each rank reads only its own shards. Unsloth cannot do that for 4 bits."""
    in_shards = plan.execution.method != "qlora" and ranks.count() > 1
    return fsdp2_load.fsdp2_sharded_loading() if in_shards else nullcontext()


def shard(model: Any, plan: Plan) -> Any:
    fsdp2_native.install_native_fsdp2_hooks()
    layout = fsdp2_native.FSDP2Config(
        param_dtype=DTYPES[plan.execution.precision],
        device="cpu" if plan.device.kind == "cpu" else None,
        # As planned: left to itself, Unsloth keeps whole whatever seems to fit.
        fit_layout=False,
    )
    return fsdp2_native.shard_model(model, layout)


def gathered(model: Any, trainable_only: bool) -> AbstractContextManager[Any]:
    whole: AbstractContextManager[Any] = fsdp2_save.fsdp2_gathered(model, trainable_only)
    return whole
