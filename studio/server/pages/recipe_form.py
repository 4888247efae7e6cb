"""The Recipe as a form. Values stay the text that was typed until a recipe is needed."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from yaml import YAMLError

from ...protocol.results import Prepared
from ...recipe import Recipe, RecipeError, parse_recipe
from ...recipe.chat_templates import is_template_text
from ...recipe.cluster import ONLY_FOR, Cluster
from ...recipe.parsing import explain
from ...recipe.reward import Reward
from ...recipe.yaml_files import read_yaml
from ...tasks import TASKS, task_named
from . import reward_form

TEMPLATES = ("system", "prompt", "answer", "image")
MAPPING = (*TEMPLATES, "task")
DATA_STEP = ("dataset", "dataset_config", "dataset_split", *MAPPING)
MODEL_STEP = ("model", "revision", "trust_remote_code", "start_from", "cloned_from")
# Before each of `Cluster`'s fields, which the form has side by side with the rest.
CLUSTER = "cluster_"
CLUSTER_FIELDS = tuple(CLUSTER + name for name in Cluster.model_fields)
# Each has a workbench of its own.
SCORING = ("rewards", "graders")
SETTINGS_STEP = (
    *(name for name in Recipe.model_fields if name not in (*DATA_STEP, *MODEL_STEP, *SCORING, "cluster")),
    *CLUSTER_FIELDS,
)

UP_FRONT = ("name", "method", "epochs", "learning_rate", "batch_size", "max_length")
FOR_TASK = {name: task.settings for name, task in TASKS.items() if task.settings}
TASK_FIELDS = tuple(name for name in SETTINGS_STEP if any(name in own for own in FOR_TASK.values()))
WHERE = ("processes", "parallelism", CLUSTER + "target")
ADVANCED = {
    "Learning": ("max_steps", "schedule", "warmup", "max_grad_norm", "weight_decay", "optimizer", "seed"),
    "LoRA": ("lora_rank", "lora_alpha", "lora_dropout", "target_modules", "train_experts"),
    "Images": ("max_image_size", "train_vision", "image_cache_gb"),
    "Rows": ("max_rows", "mix"),
    "Tokens": ("train_on", "chat_template", "thinking", "special_tokens"),
    "Verdict": (
        "holdout",
        "eval_dataset",
        "eval_dataset_config",
        "eval_dataset_split",
        "verdict_answers",
        "sample_answers",
        "suspect_rows",
    ),
    "Checks along the way": (
        "eval_steps",
        "keep_best",
        "early_stopping",
        "checkpoint_steps",
        "keep_checkpoints",
    ),
    "Tracking": ("tensorboard", "wandb"),
    "Speed and memory": (
        "engine",
        "precision",
        "token_budget",
        "checkpointed_layers",
        "compile",
        "fp8",
        "memory_limit_gb",
    ),
}

AUTOMATIC = "Automatic"
# Where an empty field is not left to the studio.
WHEN_EMPTY = {
    **dict.fromkeys(CLUSTER_FIELDS, ""),
    "name": "Model and data",
    "cluster_target": "None: this machine",
    "early_stopping": "Never",
    "max_rows": "All",
    "chat_template": "The model's own",
    "eval_dataset_config": "",
    "eval_dataset_split": "",
    "task": "From the data",
    "checkpoint_steps": "By time",
    "verdict_answers": "As time allows",
    "suspect_rows": "As time allows",
    "memory_limit_gb": "What is free",
    "target_modules": "All",
    "special_tokens": "None",
    "mix": "None",
}
LABELS: dict[str, str] = {
    "auto": AUTOMATIC,
    "lora": "LoRA",
    "qlora": "QLoRA",
    "full": "Full",
    "adapter": "Adapter",
    "merged": "Merged model",
    "gguf": "GGUF",
    "answers": "The answers",
    "last_answer": "The last answer",
    "everything": "Everything",
    "true": "Yes",
    "false": "No",
    **{str(name): f"{task.title} ({name})" for name, task in TASKS.items()},
    "ddp": "A copy on each GPU (ddp)",
    "fsdp": "Split over the GPUs (fsdp)",
    "builtin": "Built in",
    "vllm": "vLLM",
    "vllm_server": "vLLM server",
    "slurm": "Slurm",
    "kubernetes": "Kubernetes",
    "adamw": "AdamW",
    "adamw_8bit": "8-bit AdamW",
}


@dataclass(frozen=True)
class FormField:
    name: str
    title: str
    help: str
    kind: Literal["text", "number", "list", "choice"]
    # What leaving the field empty means.
    default: str
    # The other choices, as value and label.
    options: dict[str, str]


@cache
def form_fields() -> dict[str, FormField]:
    of_cluster = Cluster.model_json_schema()["properties"]
    properties = Recipe.model_json_schema()["properties"] | {CLUSTER + n: s for n, s in of_cluster.items()}
    return {name: _describe(name, schema) for name, schema in properties.items()}


def _describe(name: str, schema: dict[str, Any]) -> FormField:
    # An optional field's schema lists its own type first, then null.
    shape = {"type": "object"} | schema.get("anyOf", [schema])[0]
    default = as_text(schema.get("default"))
    choices = ["true", "false"] if shape["type"] == "boolean" else shape.get("enum", [])
    kinds: dict[str, Literal["number", "list"]] = {"integer": "number", "number": "number", "array": "list"}
    return FormField(
        name=name,
        title=schema["title"],
        help=schema["description"],
        kind="choice" if choices else kinds.get(shape["type"], "text"),
        default=label(default) or WHEN_EMPTY.get(name, "" if shape["type"] == "array" else AUTOMATIC),
        options={choice: label(choice) for choice in choices if choice != default},
    )


def advanced_groups(values: Mapping[str, str] | None = None) -> dict[str, tuple[str, ...]]:
    """With a draft's values, without the empty fields that its task has no use for.

    A field added to Recipe appears under "More" until it is given a place.
    """
    placed = set(UP_FRONT).union(WHERE, CLUSTER_FIELDS, TASK_FIELDS, *ADVANCED.values())
    unplaced = tuple(name for name in SETTINGS_STEP if name not in placed)
    idle = {name for name in _of_no_use(values.get("task")) if not values.get(name)} if values else set()
    groups = ADVANCED | ({"More": unplaced} if unplaced else {})
    return {title: tuple(name for name in names if name not in idle) for title, names in groups.items()}


def _of_no_use(task_name: str | None) -> Iterator[str]:
    task = task_named(task_name)
    if task.writes_answers:
        yield from ("keep_best", "early_stopping", "eval_steps", "suspect_rows", "train_on")
    if not task.has_prompts:
        yield from ("train_on", "thinking")


def automatic_values(recipe: Recipe, prepared: Prepared | None) -> dict[str, str]:
    """What the studio will use for the settings that are left to it, as far as that is known yet."""
    used: dict[str, object] = {"lora_alpha": recipe.lora_rank}
    if prepared:
        learning = prepared.plan.learning
        used |= prepared.plan.execution.model_dump() | learning.model_dump()
        used |= {"epochs": float(f"{learning.epochs:.3g}"), "max_steps": learning.total_steps}
        used["task"] = TASKS[prepared.audit.task].title
        used["thinking"] = prepared.audit.thinking
        used["beta"] = recipe.beta_for(prepared.audit.task)
    return {
        name: f"{label(as_text(value))} (automatic)"
        for name, value in used.items()
        if value is not None and name in Recipe.model_fields and getattr(recipe, name) in (None, "auto")
    }


def task_fields(values: Mapping[str, str]) -> tuple[str, ...]:
    """Those of another task stay in view for as long as they hold something."""
    own = task_named(values.get("task")).settings
    return tuple(name for name in TASK_FIELDS if name in own or values.get(name))


def cluster_fields() -> dict[str, tuple[str, ...]]:
    """By the target that takes them, after those for `any`."""
    shared = [name for name in Cluster.model_fields if name not in sum(ONLY_FOR.values(), ("target",))]
    groups = {"any": shared, **{str(target): names for target, names in ONLY_FOR.items()}}
    return {target: tuple(CLUSTER + name for name in names) for target, names in groups.items()}


def label(value: str) -> str:
    return LABELS.get(value, value)


def as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    if isinstance(value, dict):
        given = {name: item for name, item in value.items() if item is not None}
        return json.dumps(given, ensure_ascii=False)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def to_form(settings: Mapping[str, Any]) -> dict[str, str]:
    """Recipe values as form text. A default becomes an empty field, which means the same."""
    plain = {name: value for name, value in settings.items() if name not in (*SCORING, "cluster", "version")}
    values = _as_typed(Recipe, plain)
    for kind in settings.keys() & SCORING:
        rewards = (Reward.model_validate(one).model_dump(exclude_none=True) for one in settings[kind])
        values[kind] = json.dumps([_as_typed(Reward, reward) for reward in rewards])
    if "cluster" in settings:
        cluster = _as_typed(Cluster, settings["cluster"] or {})
        values |= {name: cluster.get(name.removeprefix(CLUSTER), "") for name in CLUSTER_FIELDS}
    return values


def _as_typed(model: type[BaseModel], settings: Mapping[str, Any]) -> dict[str, str]:
    defaults = {name: field.default for name, field in model.model_fields.items()}
    return {name: "" if value == defaults.get(name) else as_text(value) for name, value in settings.items()}


def to_recipe(values: Mapping[str, str]) -> Recipe:
    """Raises RecipeError with every mistake by field."""
    plain = values.keys() - {*SCORING, *CLUSTER_FIELDS}
    settings: dict[str, Any] = {name: _parse(name, values[name]) for name in plain if values[name].strip()}
    if task_named(values.get("task")).writes_answers:
        settings["rewards"] = [reward_form.settings_of(entry) for entry in reward_form.entries_in(values)]
    settings["graders"] = [
        reward_form.settings_of(entry) for entry in json.loads(values.get("graders") or "[]")
    ]
    return parse_recipe(settings | {"cluster": _cluster(values)})


def _cluster(values: Mapping[str, str]) -> dict[str, str] | None:
    """What was typed for another target is kept in the draft, and left out of the recipe."""
    if not (target := values.get(CLUSTER + "target")):
        return None
    names = (CLUSTER + "target", *cluster_fields()["any"], *cluster_fields().get(target, ()))
    return {name.removeprefix(CLUSTER): text for name in names if (text := values.get(name, "").strip())}


def problems_in(values: Mapping[str, str]) -> dict[str, str]:
    try:
        to_recipe(values)
    except RecipeError as error:
        problems = dict(error.problems)
        if both := problems.pop("recipe", None):
            problems["epochs"] = problems["max_steps"] = both
        if problems.pop("cluster", None):
            problems |= _cluster_problems(values)
        return problems
    return {}


def _cluster_problems(values: Mapping[str, str]) -> dict[str, str]:
    try:
        Cluster.model_validate(_cluster(values))
    except ValidationError as error:
        explained = (explain({**mistake, "loc": mistake["loc"] or ("target",)}) for mistake in error.errors())
        return {CLUSTER + name: problem for name, problem in explained}
    return {}


def _parse(name: str, text: str) -> str | list[Any]:
    if name == "mix":
        try:
            return [read_yaml(line) for line in text.split("\n") if line.strip()]
        except (YAMLError, RecursionError):
            example = "{dataset: general.jsonl, share: 0.2}"
            raise RecipeError({name: f"Write each on one line, as in {example}."}) from None
    if form_fields()[name].kind == "list":
        # A special token may hold a comma; a module's name never does.
        lines = text if name == "special_tokens" else text.replace(",", "\n")
        return [line.strip() for line in lines.split("\n") if line.strip()]
    if name == "chat_template" and is_template_text(text):
        return text
    return text if name in TEMPLATES else text.strip()
