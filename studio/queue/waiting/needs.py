"""Which workers should be waiting, from the jobs that are coming and from what people are looking at."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ...home import Home
from ...models.bases import difference
from ...protocol.job_folder import JobFolder
from ...protocol.results import Prepared
from ...protocol.specs import STAGES, Libraries, PrepareSpec
from ...protocol.waiting import BaseLoading, leaves_base_as_loaded, unsloth_settings
from ...recipe import Recipe
from ...store.tables import Job, Run
from .. import devices
from ..kinds import kind_of
from . import register

# Since the last sign, for a worker that takes only RAM, and for one that may hold a card.
IDLE_SECONDS = 30 * 60
IDLE_SECONDS_ON_A_CARD = 5 * 60
# For a worker whose job has ended, in case another like it follows.
SECONDS_AFTER_A_JOB = 2 * 60


@dataclass(frozen=True)
class PlannedTraining:
    """A run whose plan is known, whether or not it has been started."""

    folder: JobFolder
    recipe: Recipe
    prepared: Prepared

    @property
    def base(self) -> BaseLoading:
        return BaseLoading.of(self.recipe, self.prepared)

    @property
    def settings(self) -> dict[str, str]:
        return unsloth_settings(self.prepared.plan)

    @property
    def keeps_its_base(self) -> bool:
        return leaves_base_as_loaded(self.recipe, self.prepared)

    @property
    def is_downloaded(self) -> bool:
        model = self.prepared.model.model_copy(update={"fingerprint": None})
        return bool(model.weight_bytes) and difference(model, model.path) is None


@dataclass(frozen=True)
class Need:
    libraries: Libraries
    # By the clock. None for a job that is on its way.
    until: float | None = None
    training: PlannedTraining | None = None
    # Someone is about to train, which is worth a card's memory.
    is_soon: bool = False


def trains_in_one_process(recipe: Recipe, prepared: Prepared | None = None) -> bool:
    sampler = prepared.plan.execution.sampler if prepared else recipe.sampler
    return not (recipe.is_distributed or recipe.cluster or sampler in ("vllm", "vllm_server"))


def of_job(home: Home, job: Job) -> Need | None:
    """What would suit the job's present stage. None if it must have a new process."""
    if isinstance(job, Run) and job.stage == "train":
        if job.prepared is None or not trains_in_one_process(job.recipe, job.prepared):
            return None
        training = PlannedTraining(JobFolder(home.jobs / job.id), job.recipe, job.prepared)
        return Need("unsloth", training=training, is_soon=True)
    libraries = STAGES[job.stage].libraries
    return Need(libraries) if libraries else None


def of_queue(home: Home, jobs: Sequence[Job]) -> Iterator[Need]:
    """In the order of the queue."""
    for job in (job for job in jobs if not job.stopping):
        if isinstance(job, Run) and job.stage != "train":
            if trains_in_one_process(job.recipe):
                yield Need("unsloth", is_soon=True)
        elif job.waits_for_data:
            if libraries := STAGES[kind_of(job).stage_after_import(job)].libraries:
                yield Need(libraries)
        elif not job.launched_at and (need := of_job(home, job)):
            yield need


def of_people(home: Home) -> Iterator[Need]:
    """The most pressing first."""
    (reviewed, plan_id), visited = register.noted(home, "review"), register.noted(home, "visit")[0]
    in_wizard, at_result = register.noted(home, "wizard")[0], register.noted(home, "result")[0]
    needs = [
        Need("data", visited + IDLE_SECONDS),
        Need("unsloth", max(reviewed, in_wizard) + IDLE_SECONDS_ON_A_CARD, is_soon=True),
        # Importing Unsloth touches a card, but a CPU has none to spare.
        *([Need("unsloth", visited + IDLE_SECONDS)] if devices.CPU in devices.pool() else []),
        Need("torch", at_result + IDLE_SECONDS),
    ]
    until = reviewed + IDLE_SECONDS_ON_A_CARD
    if time.time() < until and (training := _reviewed(JobFolder(home.jobs / plan_id))):
        yield Need("unsloth", until, training, is_soon=True)
    yield from (need for need in needs if need.until and time.time() < need.until)


def _reviewed(folder: JobFolder) -> PlannedTraining | None:
    try:
        return _read_plan(folder.path, folder.prepared.stat().st_mtime_ns)
    except (OSError, ValueError):
        # It is still being made, or has made room for newer ones.
        return None


@lru_cache(maxsize=1)
def _read_plan(path: Path, _written: int) -> PlannedTraining | None:
    folder = JobFolder(path)
    spec, prepared = folder.read_spec(), Prepared.model_validate_json(folder.prepared.read_bytes())
    plan = prepared.plan
    if not isinstance(spec, PrepareSpec) or plan.hypothetical or plan.refusal:
        return None
    # A run that goes on from fully tuned weights loads its own copy of them.
    if prepared.model.path.is_relative_to(path) or not trains_in_one_process(spec.recipe, prepared):
        return None
    return PlannedTraining(folder, spec.recipe, prepared)
