"""The Recipe: everything a user says about a run. The form, YAML, the API and the worker all use it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    computed_field,
    field_validator,
    model_validator,
)

from ..errors import InputError
from ..tasks import REWARDED_TASK, TASKS, TaskName
from .cluster import Cluster
from .mix import MOST_MIXED, MixedDataset
from .reward import Reward

# Raise it when a stored setting changes its name or its meaning, and convert older recipes in `_upgrade`.
VERSION = 1

Method = Literal["lora", "qlora", "full"]
Precision = Literal["bf16", "fp16", "fp32"]
Parallelism = Literal["ddp", "fsdp"]
Sampler = Literal["builtin", "vllm", "vllm_server"]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
# A constraint also makes pydantic refuse text that is not valid Unicode, which JSON can carry.
Template = Annotated[str, StringConstraints(max_length=1_000_000)]


class Recipe(BaseModel):
    """A setting left empty is chosen by the studio, which says why."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    name: str | None = Field(None, max_length=120, title="Name", description="What to call this run.")

    model: Name = Field(title="Model", description="A Hugging Face Hub id, or a folder on this machine.")
    revision: Name | None = Field(
        None, title="Revision", description="A branch, tag or commit on the Hub. The latest by default."
    )
    trust_remote_code: bool = Field(
        False,
        title="Run the model's own code",
        description="Some models ship Python code. Allow it only if you trust the publisher.",
    )
    start_from: Name | None = Field(
        None, title="Start from", description="The id of a finished run whose result this run trains further."
    )
    cloned_from: Name | None = Field(
        None,
        title="Cloned from",
        description="The id of the run that this one repeats. Both hold out the same prompts.",
    )

    dataset: Name = Field(
        title="Dataset", description="A file, a folder, a Hub id, `sample:NAME`, or a dataset in the studio."
    )
    dataset_config: Name | None = Field(
        None, title="Hub config", description="Which subset of a Hub dataset to read, if it has several."
    )
    dataset_split: Name | None = Field(
        None, title="Hub split", description="Which split of a Hub dataset to read. `train` by default."
    )
    max_rows: int | None = Field(
        None,
        ge=1,
        le=1_000_000_000,
        title="Most rows",
        description="Use only this many of the dataset's rows, drawn at random. The held-out rows are among "
        "them.",
    )
    mix: list[MixedDataset] = Field(
        [],
        max_length=MOST_MIXED,
        title="Mix in",
        description="Other data to train on, each as in `{dataset: general.jsonl, share: 0.2}`.",
    )
    eval_dataset: Name | None = Field(
        None, title="Evaluation dataset", description="Rows to judge the run on, instead of a held-out share."
    )
    eval_dataset_config: Name | None = Field(
        None, title="Evaluation Hub config", description="Which subset of a Hub evaluation dataset to read."
    )
    eval_dataset_split: Name | None = Field(
        None,
        title="Evaluation Hub split",
        description="Which split of a Hub evaluation dataset to read. `train` by default.",
    )
    system: Template | None = Field(
        None, title="System template", description="Standing instructions. May name columns, as in `{topic}`."
    )
    prompt: Template | None = Field(
        None, title="Prompt template", description="What the user says, as in `Quote about: {tags}`."
    )
    answer: Template | None = Field(
        None, title="Answer template", description="What the model should reply, as in `{quote} - {author}`."
    )
    image: Template | None = Field(
        None,
        title="Image template",
        description="Each row's image, as in `{file}` or `{id}.jpg`, where its column is not recognised. "
        "`none` leaves images out.",
    )
    task: TaskName | None = Field(
        None,
        title="Task",
        description="What the model learns: answers (`sft`), plain text (`text`), preferred answers "
        "(`dpo`), thumbs up and down (`kto`) or rewards (`grpo`). From the data by default.",
    )
    train_on: Literal["answers", "last_answer", "everything"] = Field(
        "answers",
        title="Train on",
        description="Learn the replies, only the last reply of each conversation, or the prompts as well.",
    )
    chat_template: Template | None = Field(
        None,
        title="Chat template",
        description="Replaces the model's own: a known name such as `qwen2.5`, a `.jinja` file, or its text.",
    )
    thinking: bool | None = Field(
        None, title="Thinking", description="Whether the model reasons before it answers, where it can."
    )
    special_tokens: list[Name] = Field(
        [],
        max_length=1000,
        title="New special tokens",
        description="Markers to add and train, as in `<sql>`.",
    )
    max_length: int = Field(
        2048, ge=8, le=1_048_576, title="Maximum length", description="Rows are cut after this many tokens."
    )
    max_image_size: int = Field(
        512,
        ge=64,
        le=4096,
        title="Largest image size",
        description="The size that images are scaled to, in pixels a side. Larger shows finer detail, and "
        "takes more time and memory.",
    )
    holdout: float = Field(
        0.05,
        ge=0,
        le=0.5,
        title="Held-out share",
        description="The share of rows that is kept out of training, to judge the run. 0 for none.",
    )

    method: Literal["auto", "lora", "qlora", "full"] = Field(
        "auto",
        title="Method",
        description="LoRA trains a small adapter. QLoRA does so on a 4-bit model, in less memory. "
        "Full changes every weight.",
    )
    lora_rank: int = Field(
        16, ge=1, le=1024, title="LoRA rank", description="The adapter's size. Higher can learn more."
    )
    lora_alpha: float | None = Field(
        None, gt=0, title="LoRA alpha", description="The adapter's strength. Equal to the rank by default."
    )
    lora_dropout: float = Field(
        0.0,
        ge=0,
        lt=1,
        title="LoRA dropout",
        description="The share of the adapter's inputs that is hidden at random, so that it memorises less.",
    )
    target_modules: list[Name] = Field(
        [],
        title="Target modules",
        description="The parts of each layer that LoRA adapts, as in `q_proj`. All by default.",
    )
    train_experts: bool = Field(
        False,
        title="Train the experts",
        description="In a mixture of experts, each expert gets an adapter too. It can learn more, and takes "
        "more memory.",
    )
    train_vision: bool = Field(
        False,
        title="Train the vision tower",
        description="Also train the part of the model that reads images. It helps with unusual pictures, "
        "but is slower and takes more memory.",
    )
    image_cache_gb: float = Field(
        20,
        ge=0,
        le=100_000,
        title="Disk for image features",
        description="The most disk, in GB, for keeping what the vision tower makes of each image while the "
        "run lasts.",
    )

    rewards: list[Reward] = Field(
        [], max_length=32, title="Rewards", description="GRPO: what an answer is scored on, with weights."
    )
    num_generations: int = Field(
        8,
        ge=2,
        le=256,
        title="Answers for each prompt",
        description="GRPO: how many answers are written to each prompt, and ranked against each other.",
    )
    max_completion_length: int = Field(
        256,
        ge=1,
        le=131_072,
        title="Answer length",
        description="GRPO: answers are cut after this many tokens.",
    )
    temperature: float = Field(
        1.0,
        ge=0.05,
        le=2,
        title="Temperature",
        description="GRPO: how random the answers are. Higher makes them differ more.",
    )
    beta: float | None = Field(
        None,
        ge=0,
        le=10,
        title="KL coefficient",
        description="How firmly the model is held near its start. By default 0.1, or 0 for GRPO.",
    )
    desirable_weight: float | None = Field(
        None,
        gt=0,
        le=1000,
        title="Thumbs-up weight",
        description="KTO: how much a good answer counts. By default, the rarer thumb counts more.",
    )
    undesirable_weight: float | None = Field(
        None, gt=0, le=1000, title="Thumbs-down weight", description="KTO: how much a bad answer counts."
    )
    num_iterations: int = Field(
        1,
        ge=1,
        le=16,
        title="Steps for each sample",
        description="GRPO: how many steps train on each round of answers. More saves time on writing them.",
    )
    clip_range: float = Field(
        0.2,
        gt=0,
        lt=1,
        title="Policy clipping",
        description="GRPO: how far a token's probability may move while the same answers are trained on "
        "again.",
    )

    learning_rate: float | None = Field(
        None, ge=0, le=1, title="Learning rate", description="How far each step moves the weights."
    )
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", title="Schedule", description="How the learning rate falls over the run."
    )
    warmup: float = Field(
        0.05,
        ge=0,
        lt=1,
        title="Warm-up",
        description="Share of the steps over which the learning rate rises.",
    )
    max_grad_norm: float = Field(
        1.0,
        ge=0,
        title="Clipping",
        description="The largest gradient that a step may use. Larger ones are scaled down. 0 for no limit.",
    )
    weight_decay: float = Field(
        0.0, ge=0, le=1, title="Weight decay", description="Pulls trained weights towards zero."
    )
    optimizer: Literal["adamw", "adamw_8bit"] = Field(
        "adamw", title="Optimizer", description="8-bit AdamW saves memory in full tuning. It needs a GPU."
    )
    epochs: float | None = Field(
        None,
        gt=0,
        le=1000,
        title="Epochs",
        description="Passes over the data. Give this or a number of steps, not both.",
    )
    max_steps: int | None = Field(
        None,
        ge=1,
        le=10_000_000,
        title="Steps",
        description="How many steps to train for. Give this or epochs, not both.",
    )
    batch_size: int | None = Field(
        None,
        ge=1,
        le=8192,
        title="Batch size",
        description="Examples (GRPO: answers) in each step, over all devices.",
    )
    seed: int = Field(
        42,
        ge=0,
        lt=2**32,
        title="Seed",
        description="Fixes the held-out rows, the order and the first weights.",
    )
    checkpoint_steps: int | None = Field(
        None,
        ge=1,
        title="Checkpoint every",
        description="Steps between checkpoints. By default, one is saved about every five minutes.",
    )
    eval_steps: int | None = Field(
        None, ge=1, title="Evaluate every", description="Steps between measurements of the held-out loss."
    )
    keep_best: bool = Field(
        False,
        title="Keep the best step",
        description="The result is the step with the lowest held-out loss, instead of the last.",
    )
    early_stopping: int | None = Field(
        None,
        ge=1,
        le=10_000,
        title="Stop early after",
        description="End the run after this many evaluations in a row without a lower held-out loss, and "
        "keep the best step. Never by default.",
    )
    keep_checkpoints: int = Field(
        0,
        ge=0,
        le=1000,
        title="Checkpoints to keep",
        description="How many of the newest checkpoints stay after the run, to be exported.",
    )
    graders: list[Reward] = Field(
        [],
        max_length=32,
        title="Graders",
        description="Further scores for the verdict's answers, in any task. They are written as rewards are.",
    )
    verdict_answers: int | None = Field(
        None,
        ge=0,
        le=1_000_000,
        title="Answers for the verdict",
        description="Held-out rows that both models answer. 0 judges by loss alone. By default, as many "
        "as fit in a tenth of the training time.",
    )
    suspect_rows: int | None = Field(
        None,
        ge=0,
        le=100_000_000,
        title="Rows to check afterwards",
        description="How many training rows are searched for mistakes afterwards. 0 for none. By default, "
        "as many as fit in a tenth of the training time.",
    )
    sample_answers: int = Field(
        3,
        ge=0,
        le=8,
        title="Sample answers",
        description="How many held-out rows the model answers now and then during training.",
    )
    tensorboard: bool = Field(
        False, title="TensorBoard", description="Also write the metrics as TensorBoard event files."
    )
    wandb: bool = Field(
        False,
        title="Weights & Biases",
        description="Also send the recipe and the metrics to your Weights & Biases account.",
    )

    engine: Literal["auto", "stock"] = Field(
        "auto", title="Engine", description="`stock` trains with Unsloth's own forward pass, which is slower."
    )
    precision: Precision | None = Field(
        None, title="Precision", description="The number format for arithmetic. From the hardware by default."
    )
    token_budget: int | None = Field(
        None,
        ge=8,
        title="Token budget",
        description="The most tokens that are computed at once. It changes only speed, memory and rounding.",
    )
    checkpointed_layers: int | None = Field(
        None,
        ge=0,
        title="Recomputed layers",
        description="How many layers are computed twice to save memory (gradient checkpointing).",
    )
    compile: bool | None = Field(
        None, title="Compile", description="Spend some seconds at the start on faster GPU kernels."
    )
    fp8: bool = Field(
        False,
        title="FP8",
        description="Multiply by the frozen weights in 8 bits, on NVIDIA cards since Ada. LoRA is faster and "
        "takes more memory, and its results change slightly.",
    )
    memory_limit_gb: float | None = Field(
        None,
        gt=0,
        le=100_000,
        title="Memory limit",
        description="Most GPU memory to train in, in GiB. The playground and later scoring use what is free.",
    )
    processes: int = Field(
        1,
        ge=1,
        le=64,
        title="GPUs",
        description="Processes that share the work on each machine, one to a GPU.",
    )
    parallelism: Literal["auto", Parallelism] = Field(
        "auto",
        title="Parallelism",
        description="`ddp` gives each GPU the whole model. `fsdp` splits a model that is too large for one.",
    )
    sampler: Literal["auto", Sampler] = Field(
        "auto",
        title="Sampler",
        description="GRPO: what writes the answers. `vllm` shares the GPU; `vllm_server` takes one more.",
    )
    cluster: Cluster | None = Field(
        None, title="Cluster", description="Train through Slurm or Kubernetes, instead of on this machine."
    )

    @property
    def world_size(self) -> int:
        return self.processes * (self.cluster.nodes if self.cluster else 1)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def version(self) -> int:
        """Of the format. It is no setting, but goes wherever a recipe is stored."""
        return VERSION

    def beta_for(self, task: TaskName) -> float:
        return TASKS[task].default_beta if self.beta is None else self.beta

    @property
    def is_distributed(self) -> bool:
        """Under torchrun. Naming a parallelism asks for that even on one GPU."""
        return self.world_size > 1 or self.parallelism != "auto"

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.epochs is not None and self.max_steps is not None:
            raise ValueError("Give epochs or max_steps, not both")
        return self

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        settings = dict(values)
        if (version := str(settings.pop("version", 1))) not in map(str, range(1, VERSION + 1)):
            problem = f"This Tuneloft reads recipes up to version {VERSION}, and this one is {version[:20]}."
            raise RecipeError({"version": f"{problem} Update Tuneloft to the release that wrote it."})
        if settings.get("rewards") and not settings.get("task"):
            settings["task"] = REWARDED_TASK
        return settings

    @field_validator(
        *("task", "train_on", "method", "schedule", "optimizer"),
        *("engine", "precision", "parallelism", "sampler"),
        mode="before",
    )
    @classmethod
    def _in_any_case(cls, choice: object) -> object:
        return choice.lower() if isinstance(choice, str) else choice

    @field_validator("mix")
    @classmethod
    def _leaves_room(cls, mix: list[MixedDataset]) -> list[MixedDataset]:
        if sum(entry.share for entry in mix) >= 1:
            raise ValueError("The shares leave nothing for the main dataset. Keep their sum under 1")
        return mix

    @field_validator("train_experts")
    @classmethod
    def _goes_without_dropout(cls, wanted: bool, others: ValidationInfo) -> bool:
        if wanted and others.data.get("lora_dropout"):
            raise ValueError("PEFT has no dropout for adapters on experts. Set lora_dropout to 0")
        return wanted

    @field_validator("keep_best", "early_stopping")
    @classmethod
    def _has_rows_to_go_by(cls, wanted: object, others: ValidationInfo) -> object:
        if wanted and others.data.get("holdout") == 0 and not others.data.get("eval_dataset"):
            raise ValueError("This goes by the held-out loss. Set holdout above 0, or give eval_dataset")
        if wanted and (task := others.data.get("task")) and TASKS[task].writes_answers:
            raise ValueError(f"This goes by the held-out loss, which {task.upper()} does not have. Remove it")
        return wanted

    def to_yaml(self) -> str:
        settings = self.model_dump(exclude_defaults=True, exclude={"version"})
        return yaml.dump(settings, None, _Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Code and long prompts keep their lines."""
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


class RecipeError(InputError):
    """Every mistake in a recipe at once, by field, so that a form can show each in its place."""

    def __init__(self, problems: dict[str, str]) -> None:
        self.problems = problems
        super().__init__("\n".join(f"{field}: {problem}" for field, problem in problems.items()))
