"""A recipe's `cluster`: where a run trains, if not on this machine."""

import re
from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Target = Literal["slurm", "kubernetes"]


# These go into scripts, manifests and command lines, so none may hold a space, a quote or a leading dash.
_WORD = r"\w[\w.+-]{0,99}"
_OBJECT = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_SHAPES = {
    "card": (_WORD, "h100"),
    "partition": (rf"{_WORD}(,{_WORD}){{0,15}}", "gpu or gpu,spare"),
    "account": (_WORD, "language-lab"),
    "qos": (_WORD, "normal"),
    "gpu_type": (_WORD, "a100"),
    "image": (r"\w[\w.:/@-]{0,499}", "registry.example.com/tuneloft:cuda"),
    "volume_claim": (_OBJECT, "shared-data"),
    "mount_path": (r"(/\w[\w.+@-]{0,254}){1,16}/?", "/mnt/shared"),
    "namespace": (r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "language-lab"),
    "context": (r"\w[\w.:/@-]{0,252}", "admin@training"),
    "gpu_resource": (rf"{_OBJECT}/{_WORD}", "amd.com/gpu"),
    "runtime": (_OBJECT, "torch-distributed"),
    "secret": (_OBJECT, "wandb"),
}


class Cluster(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    target: Target = Field(title="Target", description="What schedules the job.")
    nodes: int = Field(1, ge=1, le=64, title="Nodes", description="Machines, each with `processes` GPUs.")
    card: str | None = Field(
        None,
        title="Card",
        description="The GPU to plan for, such as h100 or mi300x, or cpu. Like this machine's by default.",
    )
    time_limit_minutes: int | None = Field(
        None,
        ge=1,
        le=525_600,
        title="Time limit",
        description="Minutes of each turn on the cluster. A longer run saves a checkpoint and queues again. "
        "The cluster's own limit by default.",
    )
    cpus: int | None = Field(
        None, ge=1, le=4096, title="CPU cores", description="On each node. Four for each GPU by default."
    )
    memory_gb: int | None = Field(
        None, ge=1, le=65_536, title="RAM", description="GiB on each node. The cluster chooses by default."
    )
    by_hand: bool = Field(
        False,
        title="Submit it myself",
        description="Only write the script or manifest. The studio follows the run once it is submitted.",
    )

    partition: str | None = Field(
        None, title="Partition", description="Slurm: the group of nodes to queue for, or several with commas."
    )
    account: str | None = Field(None, title="Account", description="Slurm: who is charged for the time.")
    qos: str | None = Field(None, title="Quality of service", description="Slurm: the job's QOS.")
    gpu_type: str | None = Field(
        None, title="GPU type", description="Slurm: the cluster's name for the cards, such as `a100`."
    )

    image: str | None = Field(
        None, title="Image", description="Kubernetes: an image with this version of Tuneloft. Required."
    )
    volume_claim: str | None = Field(
        None,
        title="Volume claim",
        description="Kubernetes: the shared volume that holds the job folders and the models. Required.",
    )
    mount_path: str | None = Field(
        None,
        title="Mount path",
        description="Kubernetes: where this machine has that volume. Pods get it at the same path. Required.",
    )
    namespace: str | None = Field(
        None, title="Namespace", description="Kubernetes: where the job is made. kubectl's by default."
    )
    context: str | None = Field(
        None, title="Context", description="Kubernetes: which of kubectl's clusters. Its current by default."
    )
    gpu_resource: str | None = Field(
        None,
        title="GPU resource",
        description="Kubernetes: `nvidia.com/gpu`, `amd.com/gpu` or another. From the card by default.",
    )
    runtime: str | None = Field(
        None,
        title="Runtime",
        description="Kubernetes: the ClusterTrainingRuntime. `torch-distributed` by default.",
    )
    secret: str | None = Field(
        None,
        title="Secret",
        description="Kubernetes: a Secret with the key WANDB_API_KEY, for a run that reports there.",
    )

    @field_validator(*_SHAPES)
    @classmethod
    def _is_one_plain_word(cls, value: str | None, about: ValidationInfo) -> str | None:
        pattern, example = _SHAPES[about.field_name or ""]
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"Write {about.field_name} like {example}, without spaces or quotes")
        return value

    @model_validator(mode="after")
    def _suits_its_target(self) -> Self:
        for target, names in ONLY_FOR.items():
            if target != self.target and (stray := [name for name in names if getattr(self, name)]):
                raise ValueError(f"Only {target} takes {', '.join(stray)}. Remove that, or change the target")
        needed = ("image", "volume_claim", "mount_path") if self.target == "kubernetes" else ()
        if missing := [name for name in needed if not getattr(self, name)]:
            raise ValueError(f"Kubernetes needs these too: {', '.join(missing)}")
        return self


# A setting's help starts with the target that alone takes it. The others are for both.
_HELP = {name: str(field.description).lower() for name, field in Cluster.model_fields.items()}
ONLY_FOR = {one: tuple(name for name in _HELP if _HELP[name].startswith(one)) for one in get_args(Target)}


class ClusterJob(BaseModel):
    """A run's present turn on the cluster, as last seen."""

    name: str
    # The scheduler's own id, once it has taken the job.
    id: str | None = None
    state: Literal["waiting", "running", "ended"] = "waiting"
    # In the scheduler's words, such as "PENDING (Resources)".
    detail: str = ""
    # By somebody on the cluster, or for a reason that it has forgotten.
    cancelled: bool = False
