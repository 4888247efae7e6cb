"""What the queue and a waiting worker share: orders on its standard input, and a folder for its state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ..planning.plan import Plan
from ..recipe import Method, Precision, Recipe
from .results import Prepared


class Order(BaseModel):
    """`load` the base of the run that is planned in a folder, or do that folder's `job`."""

    kind: Literal["load", "job"]
    folder: Path
    # For the job. None unsets a variable.
    environment: dict[str, str | None] = {}


class Readiness(BaseModel):
    """What the worker says of itself."""

    doing: Literal["importing", "loading", "waiting"] = "importing"
    # On its GPU, or else in RAM.
    held_bytes: int = 0


@dataclass(frozen=True)
class WaitingFolder:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "worker.log"

    def readiness(self) -> Readiness:
        text = self.read("readiness")
        return Readiness.model_validate_json(text) if text else Readiness()

    def read(self, name: str) -> str | None:
        try:
            return (self.path / f"{name}.json").read_text(encoding="utf-8")
        except OSError:
            return None

    def write(self, name: str, record: BaseModel) -> None:
        """Whole, but not flushed: it means nothing after a power cut."""
        (partial := self.path / f"{name}.partial").write_text(record.model_dump_json(), encoding="utf-8")
        partial.replace(self.path / f"{name}.json")


@dataclass(frozen=True)
class BaseLoading:
    """All that decides how a base is loaded. Runs for which it is equal can train on the same copy."""

    path: Path
    method: Method
    precision: Precision
    max_length: int
    trust_remote_code: bool
    memory_limit_gb: float | None
    has_images: bool

    @classmethod
    def of(cls, recipe: Recipe, prepared: Prepared) -> "BaseLoading":
        execution = prepared.plan.execution
        return cls(
            prepared.model.path,
            execution.method,
            execution.precision,
            recipe.max_length,
            recipe.trust_remote_code,
            recipe.memory_limit_gb,
            bool(prepared.audit.images),
        )


def leaves_base_as_loaded(recipe: Recipe, prepared: Prepared) -> bool:
    """Whether another run can follow in the same process. Weights & Biases leaves a service behind."""
    return not (prepared.plan.execution.method == "full" or prepared.audit.new_token_ids or recipe.wandb)


def unsloth_settings(plan: Plan) -> dict[str, str]:
    """It decides on its patches when it is imported, from the environment."""
    execution, settings = plan.execution, {}
    if execution.parallelism == "fsdp":
        settings["UNSLOTH_FSDP2"] = "1"
    if plan.device.kind != "cpu" and execution.engine == "stock" and not execution.compile:
        settings["UNSLOTH_COMPILE_DISABLE"] = "1"
    if execution.engine == "stock":
        settings["UNSLOTH_DISABLE_VENDORED_FLA"] = "0"
    return settings
