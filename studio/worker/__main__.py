"""`python -m tuneloft.worker FOLDER` runs the job in that folder. SIGTERM asks it to stop."""

import errno
import gc
import importlib
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InputError, TuneloftError
from ..job_folder import EventKind, JobFolder
from ..planning.plan import Plan
from ..prepared import Prepared
from ..settings import Home
from .reporting import STOP_SIGNALS, Stopped

# Each has `run(spec, folder)`, which returns a pydantic model. Imported late: torch takes seconds.
MODULES = {
    "import": ".importing",
    "prepare": ".preparing",
    "train": ".training",
    "evaluate": ".evaluating",
    "export": ".exporting",
    "push": ".pushing",
    "try": ".trying",
    "sample": ".trying",
    "fetch": ".fetching",
    "chat": ".chatting",
}
WITHOUT_TORCH = ("import", "prepare", "push", "try", "fetch")


LOST_RANK_SIGNS = ("closed by peer", "reset by peer", "Broken pipe", "ncclRemoteError")
# How long the other ranks leave to the first, for a failure that they all meet.
FIRST_RANK_SECONDS = 5


class QuietFolder(JobFolder):
    """For every rank but the first."""

    def emit(self, kind: EventKind, **data: Any) -> None:
        if kind == "failed":
            seen = self.events.stat().st_size
            time.sleep(FIRST_RANK_SECONDS)
            if not any(event.kind == "failed" for event in self.read_events(max(0, seen - 4096))):
                super().emit(kind, **{**data, "message": f"On rank {os.environ['RANK']}: {data['message']}"})


def main(folder: JobFolder) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        folder = QuietFolder(folder.path)
    for request in STOP_SIGNALS:
        signal.signal(request, _stop)
    configure_libraries()
    try:
        spec = folder.read_spec()
        if spec.kind == "train":
            os.environ |= unsloth_settings(Prepared.model_validate_json(folder.prepared.read_bytes()).plan)
        if spec.kind in WITHOUT_TORCH:
            # Libraries that would import torch if they could now take it for missing.
            sys.modules["torch"] = None  # type: ignore[assignment]
        result = _import_for_good(MODULES[spec.kind]).run(spec, folder)
    except Stopped:
        folder.emit("stopped")
        return 0
    except Exception as error:
        if not isinstance(error, InputError):
            traceback.print_exc()
        # The rank that failed says why. If it could not, the run is resumed as after any sudden death.
        if not _lost_a_rank(error):
            folder.emit("failed", message=_describe(error, folder), bad_input=isinstance(error, InputError))
        return 1
    folder.emit("finished", result=result.model_dump(mode="json"))
    return 0


def unsloth_settings(plan: Plan) -> dict[str, str]:
    """It decides on its patches when it is imported, from the environment."""
    execution, settings = plan.execution, {}
    if execution.parallelism == "fsdp":
        settings["UNSLOTH_FSDP2"] = "1"
    if plan.device.kind != "cpu" and execution.engine == "stock" and not execution.compile:
        settings["UNSLOTH_COMPILE_DISABLE"] = "1"
    return settings


def _import_for_good(name: str) -> ModuleType:
    """The libraries make millions of objects, and Unsloth then asks for dozens of searches for garbage."""
    gc.disable()
    try:
        return importlib.import_module(name, __package__)
    finally:
        gc.freeze()
        gc.enable()


def _stop(*_: object) -> None:
    raise Stopped


def _lost_a_rank(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in LOST_RANK_SIGNS)


def _describe(error: Exception, folder: JobFolder) -> str:
    if isinstance(error, TuneloftError):
        return str(error)
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"The disk that holds {folder.path} is full. Free some space and try again."
    return f"{type(error).__name__}: {error}\nThe log has the details."


def configure_libraries() -> None:
    kernels = Home.from_environment().cache / "kernels"
    defaults = {
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": str(kernels / "unsloth"),
        "TORCHINDUCTOR_CACHE_DIR": str(kernels / "inductor"),
        "TRITON_CACHE_DIR": str(kernels / "triton"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
        # The order in which the planner sees the cards.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


if __name__ == "__main__":
    status = main(JobFolder(Path(sys.argv[1]).resolve()))
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing down torch takes seconds, during which the card would stay taken.
    os._exit(status)
