"""A job whose worker has gone silent says so, in place of its progress and its time left."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from sqlmodel import col, select

from ..store import history
from ..store.database import Store
from ..store.suspension import is_suspended
from ..store.tables import Chat, Job, JobState, Run, StoredMetric
from ..units import duration

SUSPENDED_SECONDS = 5
BETWEEN_STEPS_SECONDS = 120
# Loading, compiling and converting report nothing for minutes.
OTHER_WORK_SECONDS = 600
SLOWEST_STEPS = 5
RECENT_STEPS = 200


class Stall(NamedTuple):
    stage: str
    advice: str


def stall_of(job: JobState) -> Stall | None:
    if job.progress and job.progress.get("stalled") and not job.stopping:
        return Stall(job.progress["stage"], job.progress["stalled"])
    return None


def watch(store: Store, job: Job, since: float) -> None:
    """`since` is when the worker began, by the clock. Its next event takes the notice away again."""
    # The playground waits for questions in silence.
    if job.stopping or job.ending or (isinstance(job, Chat) and job.socket):
        return
    with suppress(FileNotFoundError):
        since = max(since, store.folder(job).events.stat().st_mtime)
    own = job.progress.get("before") if job.progress and job.progress.get("stalled") else job.progress
    notice = _notice(store, job, own, time.time() - since)
    if (progress := notice or own) == job.progress:
        return
    with store.write() as session:
        job = session.get_one(type(job), job.id)
        job.progress = progress
        if notice and isinstance(job, Run):
            job.seconds_left = None
        if progress:
            history.record(session, job, "progress", progress)
        else:
            history.record_status(session, job)


def _notice(store: Store, job: Job, own: dict[str, Any] | None, silence: float) -> dict[str, Any] | None:
    if silence > SUSPENDED_SECONDS and job.pid and is_suspended(job.pid):
        advice = f"Its worker is suspended. `kill -CONT {job.pid}` lets it go on."
    elif silence > BETWEEN_STEPS_SECONDS and silence > _patience(store, job, own):
        last = f"It last reported: {own['stage'].rstrip('.')}. " if own else ""
        again = "stop the run and resume it" if isinstance(job, Run) else "stop it and try again"
        advice = f"{last}Its worker may be slow, or hung. If the log shows nothing new, {again}."
    else:
        return None
    # In whole minutes, so that the notice is seldom written again.
    minutes = silence // 60
    span = "1 min" if minutes == 1 else duration(minutes * 60)
    stage = f"No progress for {span}" if minutes else "No progress"
    return {"stage": stage, "done": 0, "total": 0, "stalled": advice, "before": own}


def _patience(store: Store, job: Job, own: dict[str, Any] | None) -> float:
    if own or not isinstance(job, Run) or not job.step:
        return OTHER_WORK_SECONDS
    newest = select(StoredMetric.seconds).filter_by(run_id=job.id).order_by(col(StoredMetric.event_id).desc())
    with store.read() as session:
        slowest = max(filter(None, session.exec(newest.limit(RECENT_STEPS))), default=0)
    return SLOWEST_STEPS * slowest
