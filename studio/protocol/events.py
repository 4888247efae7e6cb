"""What a worker reports while it works. Each event is one line of JSON in its folder's `events.jsonl`."""

import json
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from ..planning.plan import Note
from .verdict import Verdict


class JobEvent(BaseModel, extra="forbid"):
    kind: str

    @property
    def data(self) -> dict[str, Any]:
        return self.model_dump(exclude={"kind"})

    def as_line(self) -> str:
        # Slurm scripts, stored ones too, search the file: the kind stays first, and the spacing as it is.
        return json.dumps({"kind": self.kind, **self.data}, allow_nan=False)


class ProgressEvent(JobEvent):
    kind: Literal["progress"] = "progress"
    stage: str
    done: int
    # 0 when unknown.
    total: int


class NoteEvent(JobEvent, Note):
    kind: Literal["note"] = "note"


class EngineEvent(JobEvent):
    kind: Literal["engine"] = "engine"
    name: Literal["tuned", "stock"]
    reason: str
    token_budget: int
    checkpointed_layers: int


class StepMetrics(BaseModel):
    """What every run knows of a training step."""

    step: int
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    tokens: int | None = None
    tokens_per_second: float | None = None
    memory_bytes: int | None = None
    seconds: float | None = None
    seconds_left: float | None = None
    total_steps: int | None = None


class MetricEvent(JobEvent, StepMetrics, extra="allow"):
    """Further fields are the task's own metrics and, with several processes, the `ranks`' own figures."""

    kind: Literal["metric"] = "metric"


class HeldOutEvent(JobEvent, extra="allow"):
    """The loss on held-out rows, and any figures of the task's own. Step 0 is the model before training."""

    kind: Literal["evaluation"] = "evaluation"
    step: int
    loss: float


class SampleAnswer(BaseModel):
    row: int
    prompt: str
    reference: str
    answer: str


class SamplesEvent(JobEvent):
    kind: Literal["samples"] = "samples"
    step: int
    samples: list[SampleAnswer]


class VerdictEvent(JobEvent):
    """Ahead of a run's ending, which has it too: the search for suspect rows comes in between."""

    kind: Literal["verdict"] = "verdict"
    verdict: Verdict


class CheckpointEvent(JobEvent):
    kind: Literal["checkpoint"] = "checkpoint"
    step: int


class RewindEvent(JobEvent):
    """What was measured after this step no longer counts."""

    kind: Literal["rewind"] = "rewind"
    step: int


class ListeningEvent(JobEvent):
    kind: Literal["listening"] = "listening"
    # The path at which an interactive worker takes questions.
    socket: str


class FinishedEvent(JobEvent):
    """This, `StoppedEvent` or `FailedEvent` ends each launch."""

    kind: Literal["finished"] = "finished"
    result: dict[str, Any]


class StoppedEvent(JobEvent):
    kind: Literal["stopped"] = "stopped"


class FailedEvent(JobEvent):
    kind: Literal["failed"] = "failed"
    message: str
    bad_input: bool = False


_ANY_EVENT: Any = reduce(or_, JobEvent.__subclasses__())
EVENTS: TypeAdapter[JobEvent] = TypeAdapter(Annotated[_ANY_EVENT, Field(discriminator="kind")])
