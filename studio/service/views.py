"""Jobs as the JSON API and `--json` show them."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel

from ..data.audit.report import Audit
from ..data.table import Edit, Table
from ..planning.plan import Note, Plan
from ..protocol.events import StepMetrics
from ..protocol.outside import OutsideModel
from ..protocol.results import Check, Prepared
from ..protocol.rewards import TrialReport
from ..protocol.specs import ExportFormat
from ..protocol.verdict import Verdict
from ..recipe import Recipe
from ..store.tables import Export, Job, JobState, PlanJob, RunSummary
from .comparing import RunComparison
from .exports import AdapterEntry
from .runs import RunHistory
from .scores import ScoreGroup
from .sweeps import Ranking


class JobView(JobState):
    """Shows those of a job's columns that it has fields for."""

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls.model_validate(job)


class DatasetView(JobView):
    name: str
    table: Table | None
    hub_config: str | None = None
    hub_split: str | None = None
    hub_revision: str | None = None
    caveat: str | None = None
    # It failed because of the data, and not of the machine.
    bad_input: bool = False
    # The same in all the versions of a dataset.
    family: str | None = None
    version: int = 1
    parent_id: str | None = None
    edit: Edit | None = None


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
    shared = {name: value for name, value in prepared if name in PreparedView.model_fields}
    return {"model_commit": prepared.model.commit, **shared}


class PlanView(JobState, PreparedView):
    recipe: Recipe
    card: str | None

    @classmethod
    def of(cls, plan: PlanJob) -> Self:
        return cls.model_validate(plan, update=_flatten(plan.prepared))


class HeldOutView(BaseModel):
    step: int
    loss: float | None


class MetricView(StepMetrics, extra="allow"):
    """A task adds metrics of its own, and several processes add `ranks`."""

    held_out_loss: float | None = None


class RunView(RunSummary, PreparedView):
    recipe: Recipe
    dataset_id: str
    dataset_version: int = 1
    # It failed because of its recipe or data.
    bad_input: bool = False
    user_notes: str | None = None
    engine: dict[str, Any] | None
    result: dict[str, Any] | None
    verdict: Verdict | None
    evaluations: list[HeldOutView]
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
    # Verified, or else it failed no check and `unchecked` says why the rest could not be made here.
    downloadable: bool = False
    unchecked: str | None = None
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


class PushView(JobView):
    export_id: str
    run_id: str
    repo: str
    private: bool
    url: str | None


class EvaluationView(JobView):
    run_id: str
    dataset_id: str
    dataset_name: str
    checkpoint: int | None
    verdict: Verdict | None
    outside: OutsideModel | None = None


class TrialView(JobView):
    report: TrialReport | None


class RunWithVerdict(RunSummary):
    verdict: Verdict | None


class ComparisonView(BaseModel):
    runs: list[RunWithVerdict]
    differences: dict[str, list[Any]]
    caveat: str | None
    scores: list[ScoreGroup] = []
    # Of two finished runs: the later against the earlier on the same rows, or else why not.
    paired: Verdict | None = None
    not_paired: str | None = None

    @classmethod
    def of(
        cls, comparison: RunComparison, paired: Verdict | None = None, not_paired: str | None = None
    ) -> Self:
        runs = [RunWithVerdict.model_validate(run) for run in comparison.runs]
        return cls(
            runs=runs,
            differences=comparison.differences,
            caveat=comparison.caveat,
            scores=comparison.scores,
            paired=paired,
            not_paired=not_paired,
        )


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
    scores: list[ScoreGroup] = []
    # The key of the score that ranks. None for the held-out loss or reward.
    by: str | None = None

    @classmethod
    def of(cls, ranking: Ranking) -> Self:
        runs = [
            PlaceView.model_validate(place.run, update={"rank": place.rank, "settings": place.settings})
            for place in ranking.places
        ]
        return cls(
            **ranking.sweep.model_dump(),
            active=ranking.active,
            runs=runs,
            caveat=ranking.caveat,
            scores=ranking.scores,
            by=ranking.by.key if ranking.by else None,
        )
