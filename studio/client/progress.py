"""Waits for a job, with a progress bar where there is a terminal or a notebook to draw it."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from ..errors import ConflictError, InputError, TuneloftError
from ..files import filling, stays_inside
from ..protocol.specs import STAGES
from ..queue.stalls import stall_of
from ..service.views import RunView
from ..store.tables import JobState, Status
from ..units import duration
from .connection import Connection
from .remote import Unreachable

POLL_SECONDS = 0.25
# A job goes on while its studio restarts, and so does the wait for it.
SECONDS_OF_SILENCE = 120
AnyState = TypeVar("AnyState", bound=JobState)


class ProgressBar:
    def __init__(self, bar: tqdm) -> None:
        self._bar = bar

    def show(self, text: str, done: int, total: int) -> None:
        self._bar.n, self._bar.total = min(done, total), total or None
        self._bar.bar_format = "{percentage:3.0f}% |{bar:20}| {desc}" if total else "[{elapsed}] {desc}"
        self._bar.set_description_str(_one_line(text))


@contextmanager
def progress_bar(wanted: bool | None) -> Iterator[ProgressBar]:
    """Plain text, which a notebook redraws as a terminal does, and with no widgets to install."""
    shown = sys.stderr.isatty() or "ipykernel" in sys.modules if wanted is None else wanted
    with tqdm(disable=not shown, leave=False, bar_format="{desc}", file=sys.stderr) as bar:
        yield ProgressBar(bar)


def tell(text: str) -> None:
    tqdm.write(_one_line(text), file=sys.stderr)


def _one_line(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def wait_for(
    look: Callable[[], AnyState], progress: bool | None, stop: Callable[[], object] | None = None
) -> AnyState:
    """The job once it has ended. With `stop`, an interrupt stops it, and is raised once it has."""
    told: set[str] = set()
    with progress_bar(progress) as bar:
        try:
            return _follow(look, bar, told)
        except KeyboardInterrupt:
            if stop:
                with suppress(ConflictError):
                    stop()
                _follow(look, bar, told)
            raise


def _follow(look: Callable[[], AnyState], bar: ProgressBar, told: set[str]) -> AnyState:
    heard_at = time.monotonic()
    while True:
        try:
            job, heard_at = look(), time.monotonic()
        except Unreachable:
            if time.monotonic() - heard_at > SECONDS_OF_SILENCE:
                raise
            bar.show("The studio does not answer. Trying again", 0, 0)
        else:
            for text in _warnings_of(job):
                if text not in told:
                    told.add(text)
                    tell(text)
            if not job.active:
                return job
            bar.show(*_describe(job))
        time.sleep(POLL_SECONDS)


def _warnings_of(job: JobState) -> Iterator[str]:
    if stall := stall_of(job):
        yield f"The job makes no progress. {stall.advice}"
    if isinstance(job, RunView):
        yield from (note.text for note in job.notes if note.level == "warning")
        yield from job.verdict.warnings if job.verdict else ()


def _describe(job: JobState) -> tuple[str, int, int]:
    if job.stopping:
        return "Stopping", 0, 0
    if job.progress:
        return job.progress["stage"], job.progress["done"], job.progress["total"]
    if job.status == Status.queued and STAGES[job.stage].needs_device:
        return "Waiting for its turn", 0, 0
    if not (isinstance(job, RunView) and job.step and job.total_steps):
        return STAGES[job.stage].doing, 0, 0
    loss = "" if job.loss is None else f", loss {job.loss:.4f}"
    left = f", {duration(job.seconds_left)} left" if job.seconds_left else ""
    return f"Step {job.step:,}/{job.total_steps:,}{loss}{left}", job.step, job.total_steps


def raise_if_failed(job: JobState, bad_input: bool = False) -> None:
    if job.status == Status.failed:
        raise (InputError if bad_input else TuneloftError)(job.error)


def copy_export(connection: Connection, id: str, out: Path, progress: bool | None) -> None:
    sizes, done = connection.export_files(id), 0
    if strays := [name for name in sizes if not stays_inside(name)]:
        raise TuneloftError(f"The export lists {strays[0]!r}, which is outside its folder. Export it again.")
    with filling(out, "`out`", list(sizes)), progress_bar(progress) as bar:
        for name, size in sizes.items():
            with (out / name).open("wb") as file:
                for block in connection.read_export(id, name):
                    done += file.write(block)
                    bar.show(f"Writing {name}", done, sum(sizes.values()))
                if file.tell() != size:
                    raise TuneloftError(f"{name} arrived incomplete. Export the run again.")
