"""How a worker tells the studio what it is doing, and hears that it should stop."""

import os
import signal
import sys
import time
from pathlib import Path

from ..planning.plan import Note
from ..protocol.events import NoteEvent, ProgressEvent
from ..protocol.job_folder import JobFolder
from ..protocol.specs import Progress

PROGRESS_SECONDS = 0.25
# Slurm warns with the second.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Stopped(BaseException):
    """The job was asked to stop. Not an Exception, so that no library's handler swallows it."""


def progress_reporter(folder: JobFolder) -> Progress:
    """A callback that is cheap to call for every row. Standing still is not reported as progress."""
    last, last_time = ("", 0, 0), 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last, last_time
        now = time.monotonic()
        if stage != last[0] or (now - last_time > PROGRESS_SECONDS and (stage, done, total) != last):
            last, last_time = (stage, done, total), now
            folder.append(ProgressEvent(stage=stage, done=done, total=total))

    return report


def write_output_to(log: Path) -> None:
    """For a process that was started before its job was known."""
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())


def announce(folder: JobFolder, stage: str) -> None:
    """A stage whose length is unknown."""
    print(stage, flush=True)
    folder.append(ProgressEvent(stage=stage, done=0, total=0))


def tell(folder: JobFolder, note: Note) -> None:
    print(note.text, flush=True)
    folder.append(NoteEvent(**note.model_dump()))


def inform(folder: JobFolder, text: str) -> None:
    tell(folder, Note(text=text))


def warn(folder: JobFolder, text: str) -> None:
    tell(folder, Note(text=text, level="warning"))
