"""Copies a worker's events and log into the database."""

from itertools import islice
from pathlib import Path
from typing import Any

from sqlmodel import Session

from ..protocol import events
from ..protocol.job_folder import JobFolder
from ..store import history
from ..store.database import Store
from ..store.tables import AnyJob, Chat, Job, Run

EVENTS_AT_ONCE = 2000
LOG_BYTES_AT_ONCE = 32_000


def sizes(folder: JobFolder) -> tuple[int, int]:
    """They change when there is something to follow."""
    return _size(folder.events), _size(folder.log)


def rewind_to_files(store: Store, job: Job) -> None:
    """Before a launch. A power cut can take the end off files that were already followed."""
    written, log = sizes(store.folder(job))
    job.events_offset, job.log_offset = min(job.events_offset, written), min(job.log_offset, log)


def follow(store: Store, job: AnyJob) -> AnyJob:
    """Catch up with the job's folder. The offsets move in the transaction that stores what was read."""
    folder = store.folder(job)
    while True:
        news = list(islice(folder.read(job.events_offset), EVENTS_AT_ONCE))
        text, log_offset = _read_log(folder, job.log_offset)
        if not news and not text:
            return job
        # The reserve is for ending a job, and a flood of metrics would use it up.
        with store.write(may_use_reserve=False) as session:
            job = session.get_one(type(job), job.id)
            if text:
                history.record(session, job, "log", {"text": text})
                job.log_offset = log_offset
            if news:
                _apply(session, job, [event for event, _ in news])
                job.events_offset = news[-1][1]
        if len(news) < EVENTS_AT_ONCE:
            return job


def _apply(session: Session, job: Job, news: list[events.JobEvent]) -> None:
    steps: list[dict[str, Any]] = []
    newest_progress = next((one for one in reversed(news) if isinstance(one, events.ProgressEvent)), None)
    for event in news:
        if steps and (not isinstance(event, events.MetricEvent) or event.step <= steps[-1]["step"]):
            _flush(session, job, steps)
        if isinstance(event, events.MetricEvent):
            steps.append(event.data)
        elif not isinstance(event, events.ProgressEvent) or event is newest_progress:
            _apply_one(session, job, event)
    _flush(session, job, steps)


def _flush(session: Session, job: Job, steps: list[dict[str, Any]]) -> None:
    if steps and isinstance(job, Run):
        history.record_metrics(session, job, steps)
    steps.clear()


def _apply_one(session: Session, job: Job, event: events.JobEvent) -> None:
    match event, job:
        case events.FinishedEvent() | events.StoppedEvent() | events.FailedEvent(), _:
            job.ending = event.model_dump()
            return
        case events.HeldOutEvent(), Run():
            history.record_evaluation(session, job, event.data)
            return
        case events.VerdictEvent(verdict=verdict), Run():
            # A cluster's answers may not be here until its job has ended.
            if not job.cluster_job:
                history.record_verdict(job, verdict)
            return
        case events.RewindEvent(step=step), Run():
            # A cluster starts a job again without the studio.
            job.ending = None
            history.rewind(session, job, step)
            return
        case events.NoteEvent(), _ if event.data in history.events_of(session, job, "note"):
            # A resumed worker says again what it said the first time.
            return
        case events.EngineEvent(), Run():
            job.engine = event.data
        case events.ListeningEvent(socket=socket), Chat(stopping=False):
            job.socket = socket
        case events.ProgressEvent(), _:
            job.progress = event.data
        case events.CheckpointEvent(), _:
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
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return 0
