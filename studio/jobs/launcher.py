"""Workers as processes on this machine. Nothing ties one to the process that launched it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from ..job_folder import JobFolder
from ..settings import Home

WORKER = (sys.executable, "-m", "tuneloft.worker")
# In the environment of a worker and of all that it starts.
MARK = "TUNELOFT_JOB"


@dataclass(frozen=True)
class Worker:
    pid: int
    # Seconds from boot to the process's start, which no change of the clock moves.
    started: float


class LocalLauncher:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    def launch(self, folder: JobFolder) -> Worker:
        with folder.log.open("ab") as log:
            child = subprocess.Popen(
                [*WORKER, str(folder.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=folder.path,
                env=self._environment(folder),
                start_new_session=True,
            )
        self._children[child.pid] = child
        return _identify(psutil.Process(child.pid))

    def find(self, folder: JobFolder) -> Worker | None:
        """The worker of a dispatcher that died before it could write the pid down."""
        for process in _processes_of(folder):
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == process.pid:
                    return _identify(process)
        return None

    def is_alive(self, worker: Worker) -> bool:
        if child := self._children.get(worker.pid):
            if child.poll() is None:
                return True
            del self._children[worker.pid]
        try:
            process = psutil.Process(worker.pid)
            same = abs(_identify(process).started - worker.started) < 0.005
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def ask_to_stop(self, worker: Worker) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGTERM)

    def kill(self, folder: JobFolder) -> None:
        """End the worker and whatever it started, so that nothing keeps the device."""
        for process in _processes_of(folder):
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _environment(self, folder: JobFolder) -> dict[str, str]:
        environment = {
            **os.environ,
            "TUNELOFT_HOME": str(self._home.root),
            "TUNELOFT_JOBS": str(self._home.jobs),
            "PYTHONUNBUFFERED": "1",
            MARK: str(folder.path),
        }
        environment.pop("TUNELOFT_TOKEN", None)
        if token := self._home.hub_token():
            environment["HF_TOKEN"] = token
        if key := self._home.wandb_key():
            environment["WANDB_API_KEY"] = key
        return environment


def _identify(process: psutil.Process) -> Worker:
    return Worker(process.pid, process.create_time() - psutil.boot_time())


def _processes_of(folder: JobFolder) -> Iterator[psutil.Process]:
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(MARK) == str(folder.path):
            yield process
