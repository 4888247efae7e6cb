"""Jobs as the JSON API and `--json` show them."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel

from ..data.audit import Audit
from ..data.table import Table
from ..job_folder import ExportFormat
from ..planning.plan import Note, Plan
from ..prepared import Check, Prepared
from ..recipe import Recipe
from ..store.tables import Dataset, Export, JobState, Measurements, Preview, Push, RunSummary, Scoring
from ..verdict import Verdict
from .comparing import Comparison
from .exports import AdapterEntry
from .runs import RunHistory
from .sweeps import Ranking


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
    export_limits: dict[ExportFormat, str] = {}


def _flatten(prepared: Prepared | None) -> dict[str, Any]:
    if prepared is None:
        return {}
    commit = prepared.model.commit
    return {
        "model_commit": commit,
        "audit": prepared.audit,
        "plan": prepared.plan,
        "exports": prepared.exports,
        "export_limits": prepared.export_limits,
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
    verdict: Verdict | None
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
    quantisation: str | None
    checkpoint: int | None
    verified: bool
    checks: list[Check]
    notes: list[str]
    step: int | None = None
    size_bytes: int | None = None

    @classmethod
    def of(cls, export: Export) -> Self:
        report = {name: value for name, value in export.report or () if value is not None}
        return cls.model_validate(export, update={"checks": [], "notes": [], **report})


class AdapterView(BaseModel):
    run: RunSummary
    size_bytes: int
    exports: list[ExportView]

    @classmethod
    def of(cls, entry: AdapterEntry) -> Self:
        exports = [ExportView.of(export) for export in entry.exports]
        return cls(run=RunSummary.model_validate(entry.run), size_bytes=entry.size_bytes, exports=exports)


class PushView(JobState):
    export_id: str
    run_id: str
    repo: str
    private: bool
    url: str | None

    @classmethod
    def of(cls, push: Push) -> Self:
        return cls.model_validate(push)


class ScoringView(JobState):
    run_id: str
    dataset_id: str
    dataset_name: str
    checkpoint: int | None
    verdict: Verdict | None

    @classmethod
    def of(cls, scoring: Scoring) -> Self:
        return cls.model_validate(scoring)


class JudgedRun(RunSummary):
    verdict: Verdict | None


class ComparisonView(BaseModel):
    runs: list[JudgedRun]
    differences: dict[str, list[Any]]
    caveat: str | None

    @classmethod
    def of(cls, comparison: Comparison) -> Self:
        runs = [JudgedRun.model_validate(run) for run in comparison.runs]
        return cls(runs=runs, differences=comparison.differences, caveat=comparison.caveat)


class PlaceView(RunSummary):
    rank: int | None
    settings: dict[str, Any]


class SweepSummary(BaseModel):
    id: str
    name: str
    grid: dict[str, list[Any]]
    created_at: datetime


class SweepView(SweepSummary):
    active: bool
    runs: list[PlaceView]
    caveat: str | None

    @classmethod
    def of(cls, ranking: Ranking) -> Self:
        runs = [
            PlaceView.model_validate(place.run, update={"rank": place.rank, "settings": place.settings})
            for place in ranking.places
        ]
        return cls(**ranking.sweep.model_dump(), active=ranking.active, runs=runs, caveat=ranking.caveat)
