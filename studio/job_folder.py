"""The job folder: all that a worker and the studio share. A spec goes in; events and results come out."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from .recipe import Recipe

# Called with what is happening, how much is done, and how much there is (0 when unknown).
Progress = Callable[[str, int, int], None]
ExportFormat = Literal["adapter", "merged", "gguf"]
Quantisation = Literal["f16", "Q8_0", "Q4_K_M"]
DEFAULT_QUANTISATION: Quantisation = "Q8_0"


class ImportSpec(BaseModel):
    """Read a file, or a Hub dataset, into a table folder. The result is a `data.table.Table`."""

    kind: Literal["import"] = "import"
    table: Path
    file: Path | None = None
    hub_id: str | None = None
    hub_config: str | None = None
    hub_split: str | None = None


class PrepareSpec(BaseModel):
    """Resolve the model, tokenise, audit and plan, without torch. The result is a `prepared.Prepared`."""

    kind: Literal["prepare"] = "prepare"
    recipe: Recipe
    table: Path
    eval_table: Path | None = None
    # False for a look before Start: nothing large is downloaded, and a plan that cannot fit is still shown.
    for_training: bool
    # A card from `planning.cards` to plan for, in place of this machine's device.
    card: str | None = None
    # For this device's finished runs, measured over predicted seconds.
    past_slowdowns: list[float] = []
    # Another job of the studio holds the device now, and will have left it by the time this one trains.
    device_busy: bool = False


class TrainSpec(BaseModel):
    """Train in a folder that a prepare job has filled, from its newest checkpoint if it has one."""

    kind: Literal["train"] = "train"
    recipe: Recipe


class EvaluateSpec(BaseModel):
    """Score a result or a checkpoint, and its base, on a table. The result is a `verdict.Verdict`."""

    kind: Literal["evaluate"] = "evaluate"
    source: Path
    table: Path
    # Rows that both models answer: all by default, 0 to judge by loss alone.
    answers: int | None = None


class ExportSpec(BaseModel):
    """Write a run's result to `JobFolder.result` and check it. The result is a `prepared.ExportReport`."""

    kind: Literal["export"] = "export"
    # A run's result, or a checkpoint that it kept.
    source: Path
    format: ExportFormat
    # Read for GGUF alone.
    quantisation: Quantisation = DEFAULT_QUANTISATION


class PushSpec(BaseModel):
    """Upload a verified export to the Hub. The result is a `prepared.PushReport`."""

    kind: Literal["push"] = "push"
    # The export job's folder.
    export: Path
    repo: str
    private: bool = True


class TrySpec(BaseModel):
    """Score texts as answers to one row. The result is a `trial.TrialReport`.

    `try` takes typed texts and loads no torch. `sample` has the model write them.
    """

    kind: Literal["try", "sample"]
    recipe: Recipe
    table: Path
    # Among the table's usable rows.
    position: int = 0
    texts: list[str] = []


class FetchSpec(BaseModel):
    """Download the pinned llama.cpp into the home folder. The result is a `llama_cpp.LlamaCpp`."""

    kind: Literal["fetch"] = "fetch"


class ChatSpec(BaseModel):
    """Answer each `chat_protocol.Question` that comes to a Unix socket, until none has come for a while."""

    kind: Literal["chat"] = "chat"
    idle_seconds: float


Spec = Annotated[
    ImportSpec
    | PrepareSpec
    | TrainSpec
    | EvaluateSpec
    | ExportSpec
    | PushSpec
    | TrySpec
    | FetchSpec
    | ChatSpec,
    Field(discriminator="kind"),
]

# progress    stage, done, total
# note        text, level (info or warning), and perhaps fix: recipe changes for a clone
# engine      name (tuned or stock), reason, token_budget, checkpointed_layers
# metric      step, total_steps, loss, learning_rate, grad_norm, tokens, tokens_per_second, memory_bytes,
#             seconds (this step), seconds_left, and the rest of `store.tables.Measurements` where it applies
# evaluation  step, loss: on held-out rows; step 0 is the model before training. DPO adds reward_accuracy
# samples     step, samples: row, prompt, reference and answer for a few rows
# checkpoint  step
# rewind      step: metrics and evaluations after it no longer count
# listening   socket: the path at which an interactive worker takes questions
# finished    result;  stopped;  failed: message, bad_input. One of these three ends each launch.
EventKind = Literal[
    "progress",
    "note",
    "engine",
    "metric",
    "evaluation",
    "samples",
    "checkpoint",
    "rewind",
    "listening",
    "finished",
    "stopped",
    "failed",
]


@dataclass(frozen=True)
class Event:
    kind: EventKind
    data: dict[str, Any]
    # Where the next event starts in the file.
    end: int


@dataclass(frozen=True)
class JobFolder:
    """A run keeps one folder: its prepare job, its train job and each resume use it in turn."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "worker.log"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def stop_request(self) -> Path:
        """Asks a train job to stop, wherever its ranks are. Whoever launches the job removes it first."""
        return self.path / "stop"

    @property
    def start(self) -> Path:
        """For `start_from`, the earlier run's result, put here before the prepare job."""
        return self.path / "start"

    @property
    def prepared(self) -> Path:
        return self.path / "prepared.json"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def kept_steps(self) -> list[int]:
        """A checkpoint gets its name only when it is whole."""
        return sorted(int(path.name.removeprefix("step-")) for path in self.checkpoints.glob("step-*"))

    @property
    def result(self) -> Path:
        return self.path / "result"

    def write_spec(self, spec: Spec) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "job.json").write_text(spec.model_dump_json(indent=2), encoding="utf-8")

    def read_spec(self) -> Spec:
        return TypeAdapter(Spec).validate_json((self.path / "job.json").read_bytes())

    def emit(self, kind: EventKind, **data: Any) -> None:
        # The leading newline ends any half line that a killed worker left.
        with self.events.open("a") as file:
            file.write("\n" + json.dumps({"kind": kind, **data}, allow_nan=False) + "\n")

    def read_events(self, offset: int = 0) -> Iterator[Event]:
        """Whole events from a byte offset on. A line still being written is left for the next call."""
        if not self.events.exists():
            return
        with self.events.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                try:
                    data = json.loads(line)
                except ValueError:
                    continue
                yield Event(data.pop("kind"), data, offset)
