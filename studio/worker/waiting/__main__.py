"""`python -m tuneloft.worker.waiting LIBRARIES FOLDER` imports those, then follows orders on standard input.

When that closes, it leaves: at once, or after the job that it was given.
"""

import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from ...protocol.events import FinishedEvent
from ...protocol.job_folder import TIED, JobFolder
from ...protocol.waiting import Order, Readiness, WaitingFolder
from ..__main__ import configure_libraries, leave, run_job
from ..reporting import STOP_SIGNALS, write_output_to
from .libraries import LIBRARIES, ImportedLibraries


class OrderReader:
    """Listens on a thread of its own, so that a worker leaves with its studio even while it imports."""

    def __init__(self) -> None:
        # What a job starts must not read the orders.
        self.descriptor = os.dup(0)
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), 0)
        self.orders: SimpleQueue[Order] = SimpleQueue()
        self.has_job = self.closed = False
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def job_is_done(self) -> None:
        with self._lock:
            self.has_job = False
            if self.closed:
                leave(0)

    def _listen(self) -> None:
        with open(self.descriptor, "rb", closefd=False) as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    order = Order.model_validate_json(line)
                    self.has_job |= order.kind == "job"
                    self.orders.put(order)
        with self._lock:
            self.closed = True
            if not self.has_job:
                leave(0)


class WaitingWorker:
    def __init__(self, libraries: ImportedLibraries, place: WaitingFolder) -> None:
        self._libraries, self._place, self._reader = libraries, place, OrderReader()

    def serve(self) -> None:
        imports = self._libraries.imports()
        while True:
            # An order does not wait for imports that it may not need.
            while self._reader.orders.empty() and (step := next(imports, None)):
                step()
            if self._reader.orders.empty():
                self._report("waiting")
            order = self._reader.orders.get()
            if order.kind == "load":
                self._load(JobFolder(order.folder))
            elif not self._do_job(order):
                return

    def _load(self, planned: JobFolder) -> None:
        self._report("loading")
        try:
            self._libraries.load_base(planned)
        except Exception:
            if not self._reader.has_job:
                raise
            # The job tries for itself, and tells the user.
            traceback.print_exc()

    def _do_job(self, order: Order) -> bool:
        """True if it can take another."""
        folder = JobFolder(order.folder)
        write_output_to(folder.log)
        print(self._place.log.read_text(errors="replace"), end="", flush=True)
        os.truncate(self._place.log, 0)
        os.chdir(folder.path)
        for name, value in order.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if TIED in os.environ:
            os.dup2(self._reader.descriptor, 0)
        self._libraries.before_job(folder)

        ending = run_job(folder)
        for request in STOP_SIGNALS:
            signal.signal(request, signal.SIG_DFL)
        # A failure or a stop may have cut anything short.
        if self._reader.closed or not isinstance(ending, FinishedEvent):
            return False
        if not self._libraries.tidy_after(folder):
            return False
        os.chdir(self._place.path)
        write_output_to(self._place.log)
        self._report("waiting")
        self._reader.job_is_done()
        os.truncate(folder.taken_by, 0)
        return True

    def _report(self, doing: Literal["loading", "waiting"]) -> None:
        self._place.write("readiness", Readiness(doing=doing, held_bytes=self._libraries.held_bytes()))


def main(libraries: str, folder: str) -> None:
    try:
        configure_libraries()
        WaitingWorker(LIBRARIES[libraries](), WaitingFolder(Path(folder))).serve()
        leave(0)
    except BaseException:
        traceback.print_exc()
    finally:
        leave(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
