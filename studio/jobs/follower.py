"""Copies a worker's events and log into the database."""

from itertools import islice
from pathlib import Path
from typing import Any

from sqlmodel import Session

from ..job_folder import Event, JobFolder
from ..store import history
from ..store.database import Store
from ..store.tables import Chat, Job, Run
from .records import AnyJob

EVENTS_AT_ONCE = 2000
LOG_BYTES_AT_ONCE = 32_000


def sizes(folder: JobFolder) -> tuple[int, int]:
    """They change when there is something to follow."""
    return _size(folder.events), _size(folder.log)


def rewind_to_files(store: Store, job: Job) -> None:
    """Before a launch. A power cut can take the end off files that were already followed."""
    events, log = sizes(store.folder(job))
    job.events_offset, job.log_offset = min(job.events_offset, events), min(job.log_offset, log)


def follow(store: Store, job: AnyJob) -> AnyJob:
    """Catch up with the job's folder. The offsets move in the transaction that stores what was read."""
    folder = store.folder(job)
    while True:
        events = list(islice(folder.read_events(job.events_offset), EVENTS_AT_ONCE))
        text, log_offset = _read_log(folder, job.log_offset)
        if not events and not text:
            return job
        with store.write() as session:
            job = session.get_one(type(job), job.id)
            if text:
                history.record(session, job, "log", {"text": text})
                job.log_offset = log_offset
            _apply(session, job, events)
        if len(events) < EVENTS_AT_ONCE:
            return job


def _apply(session: Session, job: Job, events: list[Event]) -> None:
    steps: list[dict[str, Any]] = []
    newest_progress = next((event for event in reversed(events) if event.kind == "progress"), None)
    for event in events:
        if steps and (event.kind != "metric" or event.data["step"] <= steps[-1]["step"]):
            _flush(session, job, steps)
        if event.kind == "metric":
            steps.append(event.data)
        elif event.kind != "progress" or event is newest_progress:
            _apply_one(session, job, event)
        job.events_offset = event.end
    _flush(session, job, steps)


def _flush(session: Session, job: Job, steps: list[dict[str, Any]]) -> None:
    if steps and isinstance(job, Run):
        history.record_metrics(session, job, steps)
    steps.clear()


def _apply_one(session: Session, job: Job, event: Event) -> None:
    match event.kind, job:
        case "finished" | "stopped" | "failed", _:
            job.ending = {"kind": event.kind, **event.data}
            return
        case "evaluation", Run():
            history.record_evaluation(session, job, event.data)
            return
        case "rewind", Run():
            # A cluster starts a job again without the studio.
            job.ending = None
            history.rewind(session, job, event.data["step"])
            return
        case "note", _ if event.data in history.events_of(session, job, "note"):
            # A resumed worker says again what it said the first time.
            return
        case "engine", Run():
            job.engine = event.data
        case "listening", Chat(stopping=False):
            job.socket = event.data["socket"]
        case "progress", _:
            job.progress = event.data
        case "checkpoint", _:
            job.restarts = 0
    history.record(session, job, event.kind, event.data)


def _read_log(folder: JobFolder, offset: int) -> tuple[str, int]:
    """New whole lines, and where they end. Of a flood, only the last lines."""
    size = _size(folder.log)
    if size <= offset:
        return "", offset
    start = max(offset, size - LOG_BYTES_AT_ONCE)
    with folder.log.open("rb") as file:
        file.seek(start)
        lines, newline, _ = file.read(size - start).rpartition(b"\n")
    if not newline:
        return "", offset
    gap = f"[{start - offset:,} bytes more are in the log file]\n" if start > offset else ""
    return gap + lines.decode(errors="replace") + "\n", start + len(lines) + 1


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
