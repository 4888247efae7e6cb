"""Jobs as the JSON API and `--json` show them."""

from typing import Any, Self

from pydantic import BaseModel

from ..data.audit import Audit
from ..data.table import Table
from ..job_folder import ExportFormat
from ..planning.plan import Note, Plan
from ..prepared import Check, Prepared
from ..recipe import Recipe
from ..store.tables import Dataset, Export, JobState, Measurements, Preview, RunSummary
from .runs import RunHistory


class DatasetView(JobState):
    name: str
    table: Table | None

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        return cls.model_validate(dataset)


class PreparedView(BaseModel):
    """Empty until the prepare job has finished."""

    model_commit: str | None = None
    audit: Audit | None = None
    plan: Plan | None = None
    exports: list[ExportFormat] = []


def _flatten(prepared: Prepared | None) -> dict[str, Any]:
    if prepared is None:
        return {}
    commit = prepared.model.commit
    return {
        "model_commit": commit,
        "audit": prepared.audit,
        "plan": prepared.plan,
        "exports": prepared.exports,
    }


class PreviewView(JobState, PreparedView):
    recipe: Recipe
    card: str | None

    @classmethod
    def of(cls, preview: Preview) -> Self:
        return cls.model_validate(preview, update=_flatten(preview.prepared))


class Evaluation(BaseModel):
    step: int
    loss: float | None


class MetricView(Measurements):
    held_out_loss: float | None = None


class RunView(RunSummary, PreparedView):
    recipe: Recipe
    dataset_id: str
    engine: dict[str, Any] | None
    result: dict[str, Any] | None
    evaluations: list[Evaluation]
    notes: list[Note]
    last_event_id: int

    @classmethod
    def of(cls, history: RunHistory) -> Self:
        known = {**_flatten(history.run.prepared), "evaluations": history.evaluations, "notes": history.notes}
        return cls.model_validate(history.run, update=known)


class ExportView(JobState):
    run_id: str
    format: str
    verified: bool
    checks: list[Check]
    size_bytes: int | None

    @classmethod
    def of(cls, export: Export) -> Self:
        return cls.model_validate(export, update=dict(export.report or {"checks": [], "size_bytes": None}))
