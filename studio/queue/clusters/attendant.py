"""Does for a run on a cluster what the dispatcher does for a local worker: starts, watches and ends it."""

import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from ...errors import TuneloftError
from ...recipe import RecipeError
from ...recipe.cluster import Cluster, ClusterJob, Target
from ...store import history
from ...store.database import Store
from ...store.tables import Run, Status, now
from .. import follower, states
from .kubernetes import Kubernetes
from .scheduler import SECONDS_TO_CHECKPOINT, Scheduler, SchedulerError
from .slurm import Slurm

# Schedulers are shared, and dislike being asked often.
SECONDS_BETWEEN_LOOKS = 5.0
TIME_TO_CHECKPOINT = timedelta(seconds=SECONDS_TO_CHECKPOINT)
TIME_TO_EXIT = timedelta(seconds=30)
REQUEUED = (
    "The cluster has taken its nodes back. The run goes on from its newest checkpoint at its next turn."
)
SCHEDULERS: dict[Target, type[Scheduler]] = {"slurm": Slurm, "kubernetes": Kubernetes}


class Attendant:
    """Unless `patient`, it asks in the background, so that a slow scheduler holds up no other job."""

    def __init__(self, store: Store, patient: bool) -> None:
        self._store, self._patient = store, patient
        self._askers = ThreadPoolExecutor(4, thread_name_prefix="cluster")
        self._open: dict[str, Future[ClusterJob]] = {}
        self._answered_at: dict[str, float] = {}

    @staticmethod
    def claim(run: Run) -> None:
        """The name is on record before the cluster hears of it, so that no job is lost or doubled."""
        by_hand = run.recipe.cluster and run.recipe.cluster.by_hand
        detail = "waiting to be submitted by hand" if by_hand else "being submitted"
        run.cluster_job = ClusterJob(name=f"tuneloft-{run.id}-{secrets.token_hex(3)}", detail=detail)

    def submit(self, run: Run) -> None:
        scheduler = scheduler_of(self._store, run)
        scheduler.write_files()
        if scheduler.cluster.by_hand:
            return
        try:
            scheduler.submit()
        except SchedulerError as error:
            scheduler.withdraw()
            raise SchedulerError(
                f"{scheduler.title} did not take the job: {error} Resume the run to try again, "
                "or clone it with other cluster settings."
            ) from None

    def attend(self, run: Run) -> Run | None:
        """The run, once this turn on the cluster is over."""
        scheduler = scheduler_of(self._store, run)
        # Asked before reading, so that the last event is never missed.
        seen = None if scheduler.cluster.by_hand else self._look(scheduler, run)
        offset, run = run.events_offset, follower.follow(self._store, run)
        assert run.cluster_job
        if scheduler.cluster.by_hand:
            seen = _told_by_events(run, run.cluster_job, moved=run.events_offset > offset)
        # Each time, because a job that has only just started removes it. Failing that, the deadline comes.
        with suppress(OSError):
            if run.stopping and not scheduler.folder.stop_request.exists():
                scheduler.folder.stop_request.touch()
        run = self._record(run, seen or run.cluster_job, scheduler)
        if seen is None or seen.state != "ended":
            return None
        scheduler.withdraw()
        self._answered_at.pop(scheduler.name, None)
        return run

    def _look(self, scheduler: Scheduler, run: Run) -> ClusterJob | None:
        name = scheduler.name
        if name not in self._open:
            # Sooner when an end is in sight.
            pause = min(1, SECONDS_BETWEEN_LOOKS) if run.stopping or run.ending else SECONDS_BETWEEN_LOOKS
            if name in self._answered_at and time.monotonic() < self._answered_at[name] + pause:
                return None
            self._open[name] = self._askers.submit(_visit, scheduler, run)
        if not (self._patient or self._open[name].done()):
            return None
        self._answered_at[name] = time.monotonic()
        return self._open.pop(name).result()

    def _record(self, run: Run, seen: ClusterJob, scheduler: Scheduler) -> Run:
        deadline = run.kill_at or _deadline(run, scheduler)
        if seen == run.cluster_job and deadline == run.kill_at:
            return run
        with self._store.write() as session:
            run = session.get_one(Run, run.id)
            requeued = run.status == Status.running and seen.state == "waiting" and not run.stopping
            run.cluster_job, run.kill_at = seen, deadline
            if requeued:
                states.warn(session, run, REQUEUED)
            if seen.state == "running":
                run.status, run.started_at = Status.running, run.started_at or now()
            elif seen.state == "waiting":
                run.status, run.progress = Status.queued, None
            history.record_status(session, run)
        return run


def _deadline(run: Run, scheduler: Scheduler) -> datetime | None:
    """When to cancel a job that should be ending by itself."""
    if run.ending and (run.stopping or run.ending["kind"] != "stopped" or not _goes_on(scheduler)):
        return now() + TIME_TO_EXIT
    return now() + TIME_TO_CHECKPOINT if run.stopping else None


def _goes_on(scheduler: Scheduler) -> bool:
    return scheduler.requeues or scheduler.cluster.by_hand


def _visit(scheduler: Scheduler, run: Run) -> ClusterJob:
    assert run.cluster_job
    overdue = run.kill_at is not None and now() > run.kill_at
    try:
        seen = scheduler.look()
        if overdue or seen.state == "ended" or (run.stopping and seen.state == "waiting"):
            scheduler.cancel()
    except SchedulerError as error:
        state = "ended" if overdue else run.cluster_job.state
        detail = f"{scheduler.title} cannot be reached: {error}"
        return run.cluster_job.model_copy(update={"state": state, "detail": detail})
    # What the studio cancels itself, it knows the reason for.
    return seen.model_copy(update={"cancelled": seen.cancelled and not overdue})


def _told_by_events(run: Run, before: ClusterJob, moved: bool) -> ClusterJob:
    """Of a job that was submitted by hand, only its folder tells."""
    overdue = run.kill_at is not None and now() > run.kill_at
    if run.ending and run.ending["kind"] == "stopped" and not run.stopping:
        detail = "stopped by the cluster, waiting to be requeued or submitted again"
        return ClusterJob(name=before.name, detail=detail)
    if run.ending or overdue or (run.stopping and before.state == "waiting" and not moved):
        return ClusterJob(name=before.name, state="ended", detail="ended")
    return ClusterJob(name=before.name, state="running", detail="submitted by hand") if moved else before


def scheduler_of(store: Store, run: Run) -> Scheduler:
    assert run.recipe.cluster
    return SCHEDULERS[run.recipe.cluster.target](store, run)


def cluster_obstacle(cluster: Cluster, jobs: Path, model: Path | None = None) -> str | None:
    """Why a run would not start there, as far as that can be known without submitting it."""
    scheduler = SCHEDULERS[cluster.target]
    try:
        scheduler.check(cluster, jobs)
        if model:
            scheduler.check_model(cluster, model)
        if not cluster.by_hand:
            scheduler.check_access(cluster)
    except RecipeError as error:
        return error.problems["cluster"]
    except TuneloftError as error:
        return str(error)
    return None
