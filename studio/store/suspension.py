"""A process that is suspended, as by Ctrl-Z, keeps its locks. This finds it, for those who wait."""

from contextlib import suppress
from pathlib import Path

import psutil


def is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def suspended_holder(file: Path) -> str | None:
    """A sentence that names a suspended process which has the file open, and the fix."""
    for pid in filter(is_suspended, psutil.pids()):
        with suppress(psutil.Error):
            if any(opened.path == str(file) for opened in psutil.Process(pid).open_files()):
                return (
                    f"Process {pid} is suspended and holds {file.name}. "
                    f"Wake it with `fg` in its terminal or `kill -CONT {pid}`, or end it."
                )
    return None
