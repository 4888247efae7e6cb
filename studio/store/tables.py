"""The record: datasets, runs, their metrics and adapters, and the other jobs.

A change here needs a migration (see `migrations/__init__.py`). So does a new required field in a model
that a column holds as JSON. A new kind of job also needs its entry in `queue/kinds.py`.
"""

import re
import secrets
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, TypeVar

from pydantic import BaseModel
from sqlalchemy import JSON, Enum, Select
from sqlmodel import Field, SQLModel

from ..data.table import Edit, Table
from ..protocol.events import StepMetrics
from ..protocol.generation import GenerationReport
from ..protocol.outside import OutsideModel
from ..protocol.results import ExportReport, Prepared
from ..protocol.rewards import TrialReport
from ..protocol.verdict import Verdict
from ..recipe import Recipe
from ..recipe.cluster import ClusterJob
from ..recipe.generation import GenerationSettings
from .json_columns import ModelJson, ReportJson


class Status(StrEnum):
    queued = "queued"
    running = "running"
    finished = "finished"
    stopped = "stopped"
    failed = "failed"


ACTIVE = (Status.queued, Status.running)


def _holding(model: type[BaseModel]) -> Any:
    return ModelJson(model)


_STATUS: Any = Enum(Status, native_enum=False)
_OPTIONAL_JSON: Any = JSON(none_as_null=True)


# A dataset's is the longer.
JOB_ID = re.compile(r"[0-9a-f]{10,12}")


def new_id() -> str:
    return secrets.token_hex(5)


def now() -> datetime:
    return datetime.now(UTC)


class JobState(SQLModel):
    """What users see of any job."""

    id: str = Field(default_factory=new_id, primary_key=True)
    status: Status = Field(default=Status.queued, sa_type=_STATUS, index=True)
    # The kind of worker that is at work or comes next, as `protocol.specs.STAGES` names them.
    stage: str
    stopping: bool = False
    pid: int | None = None
    # The GPUs that it holds, as the visibility variables name them, or "cpu".
    cards: list[str] | None = Field(default=None, sa_type=_OPTIONAL_JSON)
    # The worker's latest `progress` event: stage, done, total.
    progress: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    error: str | None = None
    created_at: datetime = Field(default_factory=now)
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def active(self) -> bool:
        return self.status in ACTIVE


class Job(JobState):
    """The columns that the dispatcher needs, in each table whose rows own a job folder."""

    bad_input: bool = False
    queued_at: datetime = Field(default_factory=now)
    # Set from just before a worker is launched until it is known to be gone.
    launched_at: datetime | None = None
    # With `pid`, tells the worker from a later process that has the same id.
    process_started: float | None = None
    # The worker's last event, kept until its process has ended.
    ending: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    kill_at: datetime | None = None
    # Launches since the last checkpoint whose worker vanished.
    restarts: int = 0
    events_offset: int = 0
    log_offset: int = 0
    # Counts rows of `StoredEvent` and `StoredMetric` together.
    last_event_id: int = 0

    @property
    def dataset_ids(self) -> list[str]:
        """Those that it reads."""
        return []

    @property
    def waits_for_data(self) -> bool:
        return self.stage == "import" and bool(self.dataset_ids)


AnyJob = TypeVar("AnyJob", bound=Job)


class Dataset(Job, table=True):
    """Its id comes from the bytes that were read, or from a Hub commit, so the same rows are stored once."""

    stage: str = "import"
    name: str
    # The file's path or the Hub id.
    source: str
    from_hub: bool = False
    hub_config: str | None = None
    hub_split: str | None = None
    # The commit. None if 0.1.0 read it, or the Hub did not say.
    hub_revision: str | None = None
    # Why its rows may not be those of its source.
    caveat: str | None = None
    table: Table | None = Field(default=None, sa_type=_holding(Table))
    # The id of version 1, which may have been deleted since. None in version 1 itself.
    first_id: str | None = Field(default=None, index=True)
    version: int = 1
    # The version that it was edited from, or that was the newest when it was added.
    parent_id: str | None = None
    # The highest number that a deleted version had, so that no number is given twice.
    retired_version: int = 0
    # Set if it was made by editing rows in the studio.
    edit: Edit | None = Field(default=None, sa_type=_holding(Edit))

    @property
    def family(self) -> str:
        """The same for all the versions of a dataset."""
        return self.first_id or self.id


class UnsavedRow(SQLModel, table=True):
    """A change that waits, with any others, to be saved as the dataset's next version."""

    dataset_id: str = Field(foreign_key="dataset.id", ondelete="CASCADE", primary_key=True)
    row: int = Field(primary_key=True)
    # None excludes the row.
    cells: dict[str, Any] | None = Field(default=None, sa_type=_OPTIONAL_JSON)


class DataUser(Job):
    """A job that waits for its datasets to be imported."""

    stage: str = "import"
    dataset_id: str

    @property
    def dataset_ids(self) -> list[str]:
        return [self.dataset_id]


class Preparation(DataUser):
    """A recipe on its way to an audit and a plan."""

    recipe: Recipe = Field(sa_type=_holding(Recipe))
    eval_dataset_id: str | None = None
    prepared: Prepared | None = Field(default=None, sa_type=_holding(Prepared))

    @property
    def dataset_ids(self) -> list[str]:
        mixed = (entry.dataset for entry in self.recipe.mix)
        return [id for id in (self.dataset_id, self.eval_dataset_id, *mixed) if id]


class PlanJob(Preparation, table=True):
    """A look before Start: the audit and the plan."""

    __tablename__ = "preview"

    card: str | None = None


class RunSummary(JobState):
    """A run as lists show it."""

    name: str = Field(index=True)
    model: str
    dataset_name: str
    method: str | None = None
    step: int = 0
    total_steps: int | None = None
    loss: float | None = None
    held_out_loss: float | None = None
    seconds_left: float | None = None
    sweep_id: str | None = Field(default=None, index=True)
    # The verdict's conclusion and sentence, so that a list need not read whole verdicts.
    verdict_outcome: str | None = None
    verdict_sentence: str | None = None
    cluster_job: ClusterJob | None = Field(default=None, sa_type=_holding(ClusterJob))


class Run(RunSummary, Preparation, table=True):
    """It stays queued while its data is read and prepared, and is running once it has the device."""

    stage: str = "import"
    # Sent with a request to start, so that the same request twice makes one run.
    start_key: str | None = Field(default=None, unique=True)
    engine: dict[str, Any] | None = Field(default=None, sa_type=ReportJson)
    # What the train job returned.
    result: dict[str, Any] | None = Field(default=None, sa_type=ReportJson)
    # Kept here so that it outlives the dataset.
    dataset_version: int = 1
    # What the user wrote about it.
    user_notes: str | None = None
    # Set last: until then the adapter's rows do not count.
    adapter_stored: bool = False
    verdict: Verdict | None = Field(default=None, sa_type=_holding(Verdict))


def run_summaries() -> Select[Any]:
    """The columns of `RunSummary` alone: a list of whole runs would parse every recipe and audit."""
    return Select(*(Run.metadata.tables["run"].c[name] for name in RunSummary.model_fields))


class Sweep(SQLModel, table=True):
    """Runs that were queued together, one for each combination in a grid."""

    id: str = Field(default_factory=new_id, primary_key=True)
    name: str
    # The values of each setting that varies.
    grid: dict[str, list[Any]] = Field(sa_type=JSON)
    start_key: str | None = Field(default=None, unique=True)
    created_at: datetime = Field(default_factory=now)


class Evaluation(DataUser, table=True):
    """A verdict on a run from another dataset than its own."""

    __tablename__ = "scoring"

    run_id: str = Field(foreign_key="run.id", ondelete="CASCADE", index=True)
    dataset_name: str
    # The step of a kept checkpoint, or None for the run's result.
    checkpoint: int | None = None
    # Rows that both models answer, or None for all.
    answers: int | None = None
    # It answers in the base model's place, on rows that the run has answered already.
    outside: OutsideModel | None = Field(default=None, sa_type=_holding(OutsideModel))
    verdict: Verdict | None = Field(default=None, sa_type=_holding(Verdict))


class Trial(DataUser, table=True):
    """A recipe's rewards tried on typed texts or, without any, on samples from its model."""

    recipe: Recipe = Field(sa_type=_holding(Recipe))
    position: int = 0
    texts: list[str] = Field(default_factory=list, sa_type=JSON)
    report: TrialReport | None = Field(default=None, sa_type=_holding(TrialReport))


class Generation(DataUser, table=True):
    """A teacher writes rows from a dataset of prompts or passages. A `trial` writes only a few."""

    settings: GenerationSettings = Field(sa_type=_holding(GenerationSettings))
    dataset_name: str
    # As the rows name it.
    teacher: str
    # No foreign key: the rows outlive their teacher.
    teacher_run_id: str | None = None
    trial: bool = False
    report: GenerationReport | None = Field(default=None, sa_type=_holding(GenerationReport))
    # The dataset that it made.
    result_id: str | None = None


class Export(Job, table=True):
    stage: str = "export"
    run_id: str = Field(foreign_key="run.id", ondelete="CASCADE", index=True)
    format: str
    # For GGUF alone.
    quantisation: str | None = None
    # The step of a kept checkpoint, or None for the run's result.
    checkpoint: int | None = None
    report: ExportReport | None = Field(default=None, sa_type=_holding(ExportReport))

    @property
    def verified(self) -> bool:
        return self.report is not None and self.report.verified

    @property
    def downloadable(self) -> bool:
        return self.report is not None and self.report.downloadable


class Push(Job, table=True):
    """An upload to the Hub. It stays on record after its export is deleted."""

    stage: str = "push"
    export_id: str
    run_id: str = Field(foreign_key="run.id", ondelete="CASCADE", index=True)
    repo: str
    private: bool
    url: str | None = None


class Fetch(Job, table=True):
    """The download of llama.cpp. There is one row."""

    stage: str = "fetch"


class Chat(Job, table=True):
    """The playground's worker. There is one row."""

    stage: str = "chat"
    # Set for as long as it takes questions.
    socket: str | None = None


JOB_TABLES: tuple[type[Job], ...] = (
    Dataset,
    PlanJob,
    Run,
    Evaluation,
    Trial,
    Generation,
    Export,
    Push,
    Fetch,
    Chat,
)


class StoredMetric(SQLModel, StepMetrics, table=True):
    __tablename__ = "metric"
    __table_args__ = ({"sqlite_with_rowid": False},)

    run_id: str = Field(foreign_key="run.id", ondelete="CASCADE", primary_key=True)
    event_id: int = Field(primary_key=True)
    # What only some runs report, by name: a task's own metrics, and `ranks`.
    extras: dict[str, Any] | None = Field(default=None, sa_type=_OPTIONAL_JSON)


class StoredEvent(SQLModel, table=True):
    """Anything but a metric that happened to a job, as its event stream sends it."""

    __tablename__ = "event"

    job_id: str = Field(primary_key=True)
    id: int = Field(primary_key=True)
    kind: str
    data: dict[str, Any] = Field(sa_type=JSON)


class AdapterChunk(SQLModel, table=True):
    """A piece of one file of a run's adapter."""

    run_id: str = Field(foreign_key="run.id", ondelete="CASCADE", primary_key=True)
    path: str = Field(primary_key=True)
    position: int = Field(primary_key=True)
    sha256: str
    content: bytes
