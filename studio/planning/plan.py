"""What the planner decides, in the form that pages, the command line and the worker read."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from ..hardware.device import Device
from ..recipe import Method, Parallelism, Precision, Sampler


class Learning(BaseModel):
    """The settings that change the result, with nothing left empty."""

    batch_size: int
    total_steps: int
    epochs: float
    learning_rate: float
    usual_learning_rate: float
    eval_steps: int


class Execution(BaseModel):
    """How one method would run on the device, and what that would cost."""

    method: Method
    engine: Literal["tuned", "stock"]
    precision: Precision
    token_budget: int
    checkpointed_layers: int
    compile: bool
    # Bytes at the peak, by what holds them, in the order of a stacked bar.
    memory: dict[str, int]
    peak_bytes: int
    fits: bool
    disk_bytes: int
    seconds: float
    # The part of `seconds` spent in training steps, before any correction from past runs.
    step_seconds: float
    # None for a single process. With several, the memory above is each one's.
    parallelism: Parallelism | None = None
    # GRPO: what writes the answers.
    sampler: Sampler | None = None
    # Rows of a step that start alike compute that start once, which is expected to save this share of tokens.
    shares_prefixes: bool = False
    saved_share: float = 0.0
    # A batch holds at most so many shared tokens for each of its budget.
    repeats_per_token: int = 0
    fp8: bool = False
    # For long rows: the MLP works in tiles, and this many layers' inputs wait in RAM.
    tiled: bool = False
    offloaded_layers: int = 0


class Choice(BaseModel):
    """A value that the studio chose, or an override's cost. `setting` is a Recipe field."""

    setting: str
    value: str
    reason: str


class Note(BaseModel):
    text: str
    level: Literal["info", "warning"] = "info"
    # Recipe changes that would put it right.
    fix: dict[str, Any] | None = None
    # It no longer matters once the run has finished, and is then folded away.
    passing: bool = Field(default=False, exclude_if=lambda passing: not passing)


class Plan(BaseModel):
    device: Device
    # True for a card that this machine does not have.
    hypothetical: bool
    available_bytes: int
    learning: Learning
    execution: Execution
    # Full, LoRA and QLoRA side by side, the chosen one among them.
    methods: list[Execution]
    choices: list[Choice]
    notes: list[Note]
    # Why the run cannot start, with the nearest thing that could.
    refusal: Note | None
