"""Workers as processes on this machine. Only the playground's, and one with no job, leave with the studio."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import psutil

from ..home import Home
from ..protocol.job_folder import MARK as MARK
from ..protocol.job_folder import TIED, JobFolder
from ..protocol.waiting import Order, WaitingFolder

WORKER = (sys.executable, "-m", "tuneloft.worker")
TORCHRUN = ("-m", "torch.distributed.run")
# The system chooses the port, so that jobs side by side never meet.
ON_LOOPBACK = ("--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


@dataclass(frozen=True)
class Worker:
    pid: int
    # Seconds from boot to the process's start, which no change of the clock moves.
    started: float


class LocalLauncher:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    def launch(
        self, folder: JobFolder, mask: Mapping[str, str | None], ranks: int | None = None, tied: bool = False
    ) -> Worker:
        """With `ranks`, the worker is torchrun, which ends them all when one dies.

        A `tied` worker leaves when its standard input closes, as it does however this process ends.
        """
        changes, torchrun = {**mask, MARK: str(folder.path), TIED: "1" if tied else None}, None
        if ranks:
            torchrun = [*ON_LOOPBACK, f"--nproc-per-node={ranks}"]
            changes |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            # torchrun would leave each rank one thread.
            cores = max(1, len(os.sched_getaffinity(0)) // ranks)
            changes["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(cores))
        folder.taken_by.unlink(missing_ok=True)
        return self._start(command(folder, torchrun), folder, environment(self._home, changes), tied)

    def start_waiting(self, place: WaitingFolder, libraries: str, variables: Mapping[str, str]) -> Worker:
        """It takes orders until its standard input closes."""
        arguments = [*waiting_command(), libraries, str(place.path)]
        return self._start(arguments, place, {**variables, MARK: str(place.path)}, tied=True)

    def order(self, worker: Worker, order: Order) -> None:
        child = self._children.get(worker.pid)
        if child is None or child.stdin is None or child.stdin.closed:
            raise BrokenPipeError(errno.EPIPE, "The worker has gone")
        os.write(child.stdin.fileno(), order.model_dump_json().encode() + b"\n")

    def _start(
        self, arguments: list[str], folder: JobFolder | WaitingFolder, variables: dict[str, str], tied: bool
    ) -> Worker:
        # Those that were dismissed, and that nobody has asked about since.
        for gone in [pid for pid, child in self._children.items() if child.poll() is not None]:
            _untie(self._children.pop(gone))
        with folder.log.open("ab") as log:
            child = subprocess.Popen(
                arguments,
                stdin=subprocess.PIPE if tied else subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=folder.path,
                env=variables,
                start_new_session=True,
            )
        self._children[child.pid] = child
        return _identify(psutil.Process(child.pid))

    def find(self, folder: JobFolder) -> Worker | None:
        """The worker of a dispatcher that died before it could write the pid down."""
        leaders = []
        for process in _processes_of(folder):
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == process.pid:
                    leaders.append(_identify(process))
        # Ranks lead sessions too, but torchrun came first.
        return min(leaders, key=lambda worker: worker.started, default=None)

    def is_alive(self, worker: Worker) -> bool:
        if child := self._children.get(worker.pid):
            if child.poll() is None:
                return True
            _untie(self._children.pop(worker.pid))
        return is_running(worker)

    def is_at_work(self, worker: Worker, folder: JobFolder) -> bool:
        """A waiting worker may outlive its job."""
        return self.is_alive(worker) and _taker_of(folder) != ""

    def ask_to_stop(self, worker: Worker) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGTERM)
            # A suspended process hears nothing.
            os.kill(worker.pid, signal.SIGCONT)

    def untie(self, worker: Worker) -> None:
        if child := self._children.get(worker.pid):
            _untie(child)

    def dismiss_tied(self) -> None:
        for child in self._children.values():
            _untie(child)

    def kill(self, folder: JobFolder) -> None:
        """End the worker and whatever it started, so that nothing keeps the device."""
        for process in _processes_of(folder):
            with contextlib.suppress(psutil.Error):
                process.kill()


def waiting_command() -> Sequence[str]:
    """Empty with another program in the worker's place, which knows nothing of waiting."""
    return (*WORKER[:-1], "tuneloft.worker.waiting") if WORKER[-1] == "tuneloft.worker" else ()


def is_running(worker: Worker) -> bool:
    try:
        process = psutil.Process(worker.pid)
        same = abs(_identify(process).started - worker.started) < 0.005
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def command(
    folder: JobFolder, torchrun: Sequence[str] | None = None, python: str = sys.executable
) -> list[str]:
    """With torchrun's options, it starts a worker for each rank."""
    worker = [python, *WORKER[1:], str(folder.path)]
    return worker if torchrun is None else [python, *TORCHRUN, *torchrun, "--no-python", *worker]


def environment(home: Home, changes: Mapping[str, str | None]) -> dict[str, str]:
    """For a worker. A change to None unsets the variable."""
    secrets = {"HF_TOKEN": home.hub_token(), "WANDB_API_KEY": home.wandb_key()}
    variables = {
        **os.environ,
        **{name: secret for name, secret in secrets.items() if secret},
        "TUNELOFT_HOME": str(home.root),
        "TUNELOFT_JOBS": str(home.jobs),
        "TUNELOFT_TOKEN": None,
        "PYTHONUNBUFFERED": "1",
        **changes,
    }
    return {name: value for name, value in variables.items() if value is not None}


def _untie(child: subprocess.Popen[bytes]) -> None:
    if child.stdin:
        child.stdin.close()


def _identify(process: psutil.Process) -> Worker:
    return Worker(process.pid, process.create_time() - psutil.boot_time())


def _taker_of(folder: JobFolder) -> str | None:
    try:
        return folder.taken_by.read_text()
    except OSError:
        return None


def _processes_of(folder: JobFolder) -> Iterator[psutil.Process]:
    # Others see a process's environment as it was at its start.
    marks = {str(folder.path), _taker_of(folder)} - {None, ""}
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(MARK) in marks:
            yield process
