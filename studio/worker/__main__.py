"""`python -m tuneloft.worker FOLDER` runs the job in that folder. SIGTERM asks it to stop."""

import gc
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from ..errors import InputError, TuneloftError
from ..files import NO_ROOM, flush_to_disk
from ..home import Home
from ..protocol.events import FailedEvent, FinishedEvent, JobEvent, StoppedEvent
from ..protocol.job_folder import TIED, JobFolder
from ..protocol.results import Prepared
from ..protocol.specs import STAGES
from ..protocol.waiting import unsloth_settings
from .reporting import STOP_SIGNALS, Stopped

LOST_RANK_SIGNS = ("closed by peer", "reset by peer", "Broken pipe", "ncclRemoteError")
# How long the other ranks leave to the first, for a failure that they all meet.
FIRST_RANK_SECONDS = 5
SECONDS_TO_LEAVE = 10


class QuietFolder(JobFolder):
    """For every rank but the first."""

    def append(self, event: JobEvent) -> None:
        if isinstance(event, FailedEvent):
            seen = self.events.stat().st_size
            time.sleep(FIRST_RANK_SECONDS)
            if not any(isinstance(other, FailedEvent) for other, _ in self.read(max(0, seen - 4096))):
                message = f"On rank {os.environ['RANK']}: {event.message}"
                super().append(FailedEvent(message=message, bad_input=event.bad_input))


def main(folder: JobFolder) -> int:
    return 1 if isinstance(run_job(folder), FailedEvent) else 0


def run_job(folder: JobFolder) -> JobEvent:
    """Returns how it ended."""
    ending: JobEvent
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        folder = QuietFolder(folder.path)
    for request in STOP_SIGNALS:
        signal.signal(request, _stop)
    configure_libraries()
    try:
        if os.environ.pop(TIED, None):
            threading.Thread(target=_leave_with_the_studio, daemon=True).start()
        spec = folder.read_spec()
        if spec.kind == "train":
            os.environ |= unsloth_settings(Prepared.model_validate_json(folder.prepared.read_bytes()).plan)
        stage = STAGES[spec.kind]
        if not stage.needs_torch:
            hide_torch()
        # Imported late: torch takes seconds.
        result = import_for_good(f".jobs.{stage.module}").run(spec, folder)
        # Or a power cut could leave a job on record as finished, with zeros for its tokens or its export.
        for made in filter(Path.exists, (folder.prepared, folder.data, folder.result)):
            flush_to_disk(made)
    except Stopped:
        ending = StoppedEvent()
    except Exception as error:
        if not isinstance(error, InputError):
            traceback.print_exc()
        ending = FailedEvent(message=_describe(error, folder), bad_input=isinstance(error, InputError))
        # The rank that failed says why. If it could not, the run is resumed as after any sudden death.
        if _lost_a_rank(error):
            return ending
    else:
        ending = FinishedEvent(result=result.model_dump(mode="json"))
    folder.append(ending)
    return ending


def import_for_good(name: str) -> ModuleType:
    """The libraries make millions of objects, and Unsloth then asks for dozens of searches for garbage."""
    # In a waiting worker, freezing again would keep what the last job has left.
    if module := sys.modules.get(resolve_name(name, __package__)):
        return module
    gc.disable()
    try:
        return importlib.import_module(name, __package__)
    finally:
        gc.freeze()
        gc.enable()


def _stop(*_: object) -> None:
    raise Stopped


def _leave_with_the_studio() -> None:
    os.read(0, 1)
    # To the main thread, whose wait for a question only a signal of its own ends.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    # No dispatcher is left to kill a worker that does not listen.
    time.sleep(SECONDS_TO_LEAVE)
    os._exit(1)


def _lost_a_rank(error: Exception) -> bool:
    """A process that is alone has lost some other connection, such as a tracker's or the Hub's."""
    has_others = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    signs = any(sign in str(error) for sign in LOST_RANK_SIGNS)
    return has_others and isinstance(error, RuntimeError) and signs


def _describe(error: Exception, folder: JobFolder) -> str:
    if isinstance(error, TuneloftError):
        return str(error)
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return f"The disk that holds {folder.path} is full. Free some space and try again."
    return f"{type(error).__name__}: {error}\nThe log has the details."


def configure_libraries() -> None:
    kernels = Home.from_environment().cache / "kernels"
    defaults = {
        "UNSLOTH_DISABLE_STATISTICS": "1",
        # Its kernels for the delta rule take minutes to tune, which only training on the stock path repays.
        "UNSLOTH_DISABLE_VENDORED_FLA": "1",
        "UNSLOTH_COMPILE_LOCATION": str(kernels / "unsloth"),
        "TORCHINDUCTOR_CACHE_DIR": str(kernels / "inductor"),
        "TRITON_CACHE_DIR": str(kernels / "triton"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
        # The order in which the planner sees the GPUs.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def hide_torch() -> None:
    """Libraries that would import it if they could then take it for missing."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def leave(status: int) -> None:
    """Tearing down torch takes seconds, during which the device would stay taken."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    leave(main(JobFolder(Path(sys.argv[1]).resolve())))
