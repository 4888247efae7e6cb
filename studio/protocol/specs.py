"""What goes into a job: a spec for each kind of worker, and in `STAGES` what that worker needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ..recipe import Recipe
from ..recipe.generation import GenerationSettings
from .outside import OutsideModel

# Called with what is happening, how much is done, and how much there is (0 when unknown).
Progress = Callable[[str, int, int], None]
ExportFormat = Literal["adapter", "merged", "gguf"]
Quantisation = Literal["Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "bf16", "f16"]
DEFAULT_QUANTISATION: Quantisation = "Q8_0"
TrialStage = Literal["try", "sample"]
GenerateStage = Literal["generate", "generate_here"]
ExportStage = Literal["export", "export_now"]
# What a waiting worker has imported: readers and tokenizers; torch and transformers; or Unsloth too.
Libraries = Literal["data", "torch", "unsloth"]
ChatStage = Literal["chat", "chat_beside"]


class ImportSpec(BaseModel):
    """Read a file, or a Hub dataset, into a table folder. The result is a `data.table.Table`."""

    kind: Literal["import"] = "import"
    table: Path
    file: Path | None = None
    hub_id: str | None = None
    hub_config: str | None = None
    hub_split: str | None = None
    hub_revision: str | None = None
    # For a file that others can write: the id that its content must still have.
    file_id: str | None = None
    # Or a table folder, whose rows are kept and whose images are fetched from their web addresses.
    fetch_for: Path | None = None
    allow_private: bool = False


class TrainedRows(BaseModel):
    """What a run's training and held-out rows follow from."""

    recipe: Recipe
    # None once the dataset or its run has been deleted.
    table: Path | None
    # The prompts that it took over as held out from the run that it was cloned from.
    inherited: list[int] = []


class PrepareSpec(BaseModel):
    """Resolve the model, tokenise, audit and plan, without torch. The result is a `results.Prepared`."""

    kind: Literal["prepare"] = "prepare"
    recipe: Recipe
    table: Path
    eval_table: Path | None = None
    mix_tables: list[Path] = []
    # The run of `recipe.cloned_from`. None if it has been deleted.
    parent: TrainedRows | None = None
    # False for a look before Start: nothing large is downloaded, and a plan that cannot fit is still shown.
    for_training: bool
    # A card from `planning.cards` to plan for, in place of this machine's device.
    card: str | None = None
    # For this device's finished runs, measured over predicted seconds.
    past_slowdowns: list[float] = []
    # Another job of the studio holds the device now, and will have left it by the time this one trains.
    device_busy: bool = False
    # What is free on the device once the workers that wait there have made way. None if there are none.
    free_bytes: int | None = None


class TrainSpec(BaseModel):
    """Train in a folder that a prepare job has filled, from its newest checkpoint if it has one."""

    kind: Literal["train"] = "train"
    recipe: Recipe


class EvaluateSpec(BaseModel):
    """Evaluate a result or a checkpoint, and its base, on a table. The result is a `verdict.Verdict`."""

    kind: Literal["evaluate"] = "evaluate"
    source: Path
    table: Path
    # Rows that both models answer: all by default, 0 to go by loss alone.
    answers: int | None = None
    # The result of the run that this one was trained further from.
    start: Path | None = None
    # Of the run, and of those before it.
    trained_on: list[TrainedRows] = []


class AskSpec(BaseModel):
    """Put a run's answered rows to an outside model, and compare. The result is a `verdict.Verdict`."""

    kind: Literal["ask"] = "ask"
    outside: OutsideModel
    # The run's, for its graders.
    recipe: Recipe
    # Rows to ask: all by default.
    answers: int | None = None


class ExportSpec(BaseModel):
    """Write a run's result to `JobFolder.result` and check it. The result is a `results.ExportReport`.

    `export_now` is for an adapter while other jobs have the devices. It takes none, and checks on the CPU.
    """

    kind: ExportStage = "export"
    # A run's result, or a checkpoint that it kept.
    source: Path
    format: ExportFormat
    # Read for GGUF alone.
    quantisation: Quantisation = DEFAULT_QUANTISATION


class PushSpec(BaseModel):
    """Upload an export to the Hub. The result is a `results.PushReport`."""

    kind: Literal["push"] = "push"
    # The export job's folder.
    export: Path
    repo: str
    private: bool = True


class TrialSpec(BaseModel):
    """Grade texts as answers to one row. The result is a `rewards.TrialReport`.

    `try` takes typed texts and loads no torch. `sample` has the model write them.
    """

    kind: TrialStage
    recipe: Recipe
    table: Path
    # Among the table's usable rows.
    position: int = 0
    texts: list[str] = []


class GenerateSpec(BaseModel):
    """Have a teacher write rows from a table. The result is a `generation.GenerationReport`.

    `generate` asks an address, and loads no torch. `generate_here` loads the teacher.
    """

    kind: GenerateStage
    settings: GenerationSettings
    table: Path
    source_name: str
    # As the rows name it.
    teacher: str
    # The result of a run that is the teacher.
    weights: Path | None = None
    # Ask about a few prompts or passages, and estimate the whole.
    trial: bool = False


class FetchSpec(BaseModel):
    """Download the pinned llama.cpp into the home folder. The result is a `models.llama_cpp.LlamaCpp`."""

    kind: Literal["fetch"] = "fetch"


class ChatSpec(BaseModel):
    """Answer each `chat.Question` that comes to a Unix socket, until none has come for a while.

    `chat_beside` is for a small model while other jobs have the devices. It answers on the CPU.
    """

    kind: ChatStage = "chat"
    idle_seconds: float


Spec = Annotated[
    ImportSpec
    | PrepareSpec
    | TrainSpec
    | EvaluateSpec
    | AskSpec
    | ExportSpec
    | PushSpec
    | TrialSpec
    | GenerateSpec
    | FetchSpec
    | ChatSpec,
    Field(discriminator="kind"),
]


@dataclass(frozen=True)
class Stage:
    # In `worker.jobs`. It has `run(spec, folder)`, which returns a pydantic model.
    module: str
    # For whoever waits, until the worker reports its own progress.
    doing: str
    needs_torch: bool = False
    needs_device: bool = False
    # Of the waiting worker that can take it.
    libraries: Libraries | None = None


# By a spec's `kind`, which is also the `stage` of the job that it is written for.
STAGES = {
    "import": Stage("import_dataset", "Reading the data", libraries="data"),
    "prepare": Stage("prepare", "Preparing", libraries="data"),
    "train": Stage("train", "Starting", needs_torch=True, needs_device=True, libraries="unsloth"),
    "evaluate": Stage("evaluate", "Scoring", needs_torch=True, needs_device=True, libraries="torch"),
    "ask": Stage("ask", "Asking the outside model"),
    "export": Stage("export", "Exporting", needs_torch=True, needs_device=True, libraries="torch"),
    "export_now": Stage("export", "Exporting", needs_torch=True, libraries="torch"),
    "push": Stage("push", "Pushing"),
    "try": Stage("trial", "Scoring"),
    "sample": Stage("trial", "Starting", needs_torch=True, needs_device=True, libraries="unsloth"),
    "generate": Stage("generate", "Starting"),
    "generate_here": Stage("generate", "Starting", needs_torch=True, needs_device=True, libraries="torch"),
    "fetch": Stage("fetch", "Fetching llama.cpp"),
    "chat": Stage("chat", "Starting", needs_torch=True, needs_device=True, libraries="torch"),
    "chat_beside": Stage("chat", "Starting", needs_torch=True, libraries="torch"),
}
