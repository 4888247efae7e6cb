"""A recipe's `cluster`: where a run trains, if not on this machine."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Cluster(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    target: Literal["slurm", "kubernetes"] = Field(title="Target", description="What schedules the job.")
    nodes: int = Field(1, ge=1, le=64, title="Nodes", description="Machines, each with `processes` GPUs.")
    card: str | None = Field(
        None,
        max_length=80,
        title="Card",
        description="The GPU to plan for, such as h100 or mi300x, or cpu. Like this machine's by default.",
    )
