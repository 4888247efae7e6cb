"""Functions and tables of `jobs`, most from before each kind of job was declared in one place."""

from typing import Any, Self

from sqlmodel import Session

from ..protocol.specs import Spec
from ..queue.kinds import KINDS, JobKind, kind_of
from ..service import records, runs, views
from ..store.database import Store
from ..store.tables import Dataset, Evaluation, Export, Job, PlanJob, Push, Trial

NOT_FOUND = {table: kind.not_found for table, kind in KINDS.items() if kind.not_found != JobKind.not_found}


def spec_for(store: Store, job: Job) -> Spec:
    return kind_of(job).spec(store, job)


def accept_result(store: Store, job: Job, result: dict[str, Any]) -> None:
    kind_of(job).accept(store, job, result)


def tidy(store: Store, session: Session, job: Job) -> None:
    kind_of(job).tidy(store, session, job)


# Each of these keeps the name that the argument of `of` had.
class ReleasedDatasetView(views.DatasetView):
    @classmethod
    def of(cls, dataset: Dataset) -> Self:  # type: ignore[override]
        return super().of(dataset)


class ReleasedPushView(views.PushView):
    @classmethod
    def of(cls, push: Push) -> Self:  # type: ignore[override]
        return super().of(push)


class ReleasedTrialView(views.TrialView):
    @classmethod
    def of(cls, trial: Trial) -> Self:  # type: ignore[override]
        return super().of(trial)


class ScoringView(views.EvaluationView):
    @classmethod
    def of(cls, scoring: Evaluation) -> Self:  # type: ignore[override]
        return super().of(scoring)


class PreviewView(views.PlanView):
    @classmethod
    def of(cls, preview: PlanJob) -> Self:
        return super().of(preview)


def get_dataset(store: Store, id: str) -> Dataset:
    return records.get(store, Dataset, id)


def stop_import(store: Store, id: str) -> Dataset:
    return records.stop(store, Dataset, id)


def get_evaluation(store: Store, id: str) -> Evaluation:
    return records.get(store, Evaluation, id)


def stop_evaluation(store: Store, id: str) -> Evaluation:
    return records.stop(store, Evaluation, id)


def get_export(store: Store, id: str) -> Export:
    return records.get(store, Export, id)


def stop_export(store: Store, id: str) -> Export:
    return records.stop(store, Export, id)


def get_push(store: Store, id: str) -> Push:
    return records.get(store, Push, id)


def stop_push(store: Store, id: str) -> Push:
    return records.stop(store, Push, id)


def get_plan(store: Store, id: str) -> PlanJob:
    return records.get(store, PlanJob, id)


def stop_plan(store: Store, id: str) -> PlanJob:
    return records.stop(store, PlanJob, id)


def get_trial(store: Store, id: str) -> Trial:
    return records.get(store, Trial, id)


def stop_trial(store: Store, id: str) -> Trial:
    return records.stop(store, Trial, id)


def has_hub_token(store: Store) -> bool:
    return bool(store.home.hub_token())


def has_wandb_key(store: Store) -> bool:
    return bool(store.home.wandb_key())


def list_evaluations(store: Store, run_id_or_name: str) -> list[Evaluation]:
    return runs.jobs_of(store, Evaluation, run_id_or_name)


def list_pushes(store: Store, run_id_or_name: str) -> list[Push]:
    return runs.jobs_of(store, Push, run_id_or_name)
