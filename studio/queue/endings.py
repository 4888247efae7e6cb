"""What becomes of a job whose worker has gone: it is finished, stopped, failed or launched again."""

import os
from pathlib import Path

import psutil
from pydantic import ValidationError

from ..files import NO_ROOM
from ..protocol.job_folder import JobFolder
from ..protocol.specs import STAGES
from ..recipe.cluster import ClusterJob
from ..store.database import Store
from ..store.tables import Chat, Dataset, Generation, Job, Run, Status
from . import states
from .kinds import kind_of

MAX_RESTARTS = 3


def conclude(store: Store, job: Job, disk_was_full: bool) -> None:
    # safetensors removes the file that did not fit, and raises an error of its own.
    disk_was_full |= any(os.strerror(code) in (job.ending or {}).get("message", "") for code in NO_ROOM)
    match job.ending:
        case {"kind": "finished", "result": result}:
            try:
                kind_of(job).accept(store, job, result)
            except (OSError, ValidationError) as error:
                end(store, job, Status.failed, f"The job's result could not be read: {error}")
            else:
                _tidy(store, job)
        # A worker may have had no room to say so, and libraries say it in words of their own.
        case None | {"kind": "failed", "bad_input": False} if disk_was_full:
            fail_for_lack_of_room(store, job, store.home.jobs)
        case {"kind": "failed", "message": message, "bad_input": bad_input}:
            end(store, job, Status.failed, message, bad_input)
        case _ if states.on_cluster(job) and job.cluster_job and job.cluster_job.cancelled:
            end(store, job, Status.stopped, note="" if job.stopping else _cancelled(job.cluster_job))
        case {"kind": "stopped"} if _was_stopped_on_purpose(job):
            end(store, job, Status.stopped)
        case _:
            _restart(store, job)


def fail_for_lack_of_room(store: Store, job: Job, place: Path) -> None:
    again = "resume the run" if isinstance(job, Run) else "try again"
    end(store, job, Status.failed, f"The disk that holds {place} is full. Free some space and {again}.")


def _restart(store: Store, job: Job) -> None:
    """The worker was killed, the machine went down, or the cluster took its nodes back."""
    folder = store.folder(job)
    with store.write() as session:
        job = session.get_one(type(job), job.id)
        what, advice = _interruption(job, folder)
        if job.stopping:
            states.end(session, job, Status.stopped)
        elif isinstance(job, Chat):
            states.end(session, job, Status.failed, f"The playground's worker was cut off. {advice}")
        elif job.restarts >= MAX_RESTARTS:
            states.end(session, job, Status.failed, f"{what} {job.restarts + 1} times in a row. {advice}")
        else:
            job.restarts += 1
            where = "from its newest checkpoint, if it has one" if job.stage == "train" else "from the start"
            where = "with the replies that it has" if isinstance(job, Generation) else where
            attempt = f"attempt {job.restarts} of {MAX_RESTARTS}"
            states.warn(session, job, f"{what}. It goes on {where} ({attempt}).", passing=True)
            states.wait(session, job, job.stage)
    _tidy(store, job)


def end(
    store: Store, job: Job, status: Status, error: str | None = None, bad_input: bool = False, note: str = ""
) -> None:
    with store.write() as session:
        job = session.get_one(type(job), job.id)
        if note:
            states.warn(session, job, note)
        states.end(session, job, status, error, bad_input)
    _tidy(store, job)


def _tidy(store: Store, job: Job) -> None:
    # While writing, so that nobody queues the job again in between.
    with store.write() as session:
        if (current := session.get(type(job), job.id)) and not current.active:
            kind_of(current).tidy(store, session, current)


def _was_stopped_on_purpose(job: Job) -> bool:
    """And not by a shutdown, by a cluster, or by torchrun because another rank died."""
    before_boot = job.launched_at is not None and job.launched_at.timestamp() < psutil.boot_time()
    return job.stopping or not (before_boot or states.ranks_of(job) or states.on_cluster(job))


def _cancelled(job: ClusterJob) -> str:
    return f"The job was ended on the cluster ({job.detail}). Resume the run to submit it again."


def _interruption(job: Job, folder: JobFolder) -> tuple[str, str]:
    """What happened, and what to do if it keeps happening."""
    if states.on_cluster(job) and job.cluster_job:
        return (
            f"The cluster's job ended early, as {job.cluster_job.detail}",
            "Check that the nodes see the job's folder, the model and Python at the same paths, and that the "
            f"time limit and RAM are enough to reach a checkpoint. The log is {folder.log}.",
        )
    if STAGES[job.stage].needs_torch:
        fix = " or choose a smaller model"
    else:
        fix = " or split any very long rows" if job.dataset_ids or isinstance(job, Dataset) else ""
    return (
        "The worker was cut off",
        f"Most often the system is short of memory: close other programs{fix}, and try again. "
        f"The log is {folder.log}.",
    )
