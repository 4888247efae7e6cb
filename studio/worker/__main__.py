"""`python -m tuneloft.worker FOLDER` runs the job in that folder. SIGTERM asks it to stop."""

import errno
import importlib
import os
import signal
import sys
import traceback
from pathlib import Path

from ..errors import InputError, TuneloftError
from ..job_folder import JobFolder
from ..settings import Home
from .reporting import Stopped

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


def main(folder: JobFolder) -> int:
    signal.signal(signal.SIGTERM, _stop)
    configure_libraries()
    try:
        spec = folder.read_spec()
        if spec.kind in WITHOUT_TORCH:
            # Libraries that would import torch if they could now take it for missing.
            sys.modules["torch"] = None  # type: ignore[assignment]
        result = importlib.import_module(MODULES[spec.kind], __package__).run(spec, folder)
    except Stopped:
        folder.emit("stopped")
        return 0
    except Exception as error:
        if not isinstance(error, InputError):
            traceback.print_exc()
        folder.emit("failed", message=_describe(error, folder), bad_input=isinstance(error, InputError))
        return 1
    folder.emit("finished", result=result.model_dump(mode="json"))
    return 0


def _stop(*_: object) -> None:
    raise Stopped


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
