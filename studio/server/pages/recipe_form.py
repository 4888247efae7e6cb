"""The Recipe as a form. Values stay the text that was typed until a recipe is needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from ...recipe import Recipe, RecipeError, parse_recipe

TEMPLATES = ("system", "prompt", "answer")
MAPPING = (*TEMPLATES, "task")
DATA_STEP = ("dataset", "dataset_config", "dataset_split", *MAPPING)
MODEL_STEP = ("model", "revision", "trust_remote_code", "start_from")
SETTINGS_STEP = tuple(
    name for name in Recipe.model_fields if name not in (*DATA_STEP, *MODEL_STEP, "rewards", "cluster")
)

UP_FRONT = ("name", "method", "epochs", "learning_rate", "batch_size", "max_length")
ADVANCED = {
    "Learning": ("max_steps", "schedule", "warmup", "max_grad_norm", "weight_decay", "optimizer", "seed"),
    "LoRA": ("lora_rank", "lora_alpha", "lora_dropout", "target_modules"),
    "Tokens": ("train_on", "thinking", "special_tokens"),
    "Verdict": ("holdout", "eval_dataset", "verdict_answers", "sample_answers"),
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
        "memory_limit_gb",
        "processes",
    ),
}

AUTOMATIC = "Chosen by the studio"
# Where an empty field is not left to the studio.
WHEN_EMPTY = {"early_stopping": "Never"}
LABELS = {
    "auto": AUTOMATIC,
    "lora": "LoRA",
    "qlora": "QLoRA",
    "full": "Full",
    "adapter": "Adapter",
    "merged": "Merged model",
    "gguf": "GGUF",
    "true": "Yes",
    "false": "No",
    "sft": "Answers to prompts (sft)",
    "text": "Plain text (text)",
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
    properties = Recipe.model_json_schema()["properties"]
    return {
        name: _describe(name, schema)
        for name, schema in properties.items()
        if name in SETTINGS_STEP + DATA_STEP + MODEL_STEP
    }


def _describe(name: str, schema: dict[str, Any]) -> FormField:
    # An optional field's schema lists its own type first, then null.
    shape = schema.get("anyOf", [schema])[0]
    default = as_text(schema.get("default"))
    choices = ["true", "false"] if shape["type"] == "boolean" else shape.get("enum", [])
    kinds: dict[str, Literal["number", "list"]] = {"integer": "number", "number": "number", "array": "list"}
    return FormField(
        name=name,
        title=schema["title"],
        help=schema["description"],
        kind="choice" if choices else kinds.get(shape["type"], "text"),
        default=label(default) or ("" if shape["type"] == "array" else WHEN_EMPTY.get(name, AUTOMATIC)),
        options={choice: label(choice) for choice in choices if choice != default},
    )


def advanced_groups() -> dict[str, tuple[str, ...]]:
    """A field added to Recipe appears under "More" until it is given a place."""
    placed = set(UP_FRONT).union(*ADVANCED.values())
    unplaced = tuple(name for name in SETTINGS_STEP if name not in placed)
    return ADVANCED | ({"More": unplaced} if unplaced else {})


def label(value: str) -> str:
    return LABELS.get(value, value)


def as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "\n".join(map(str, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def to_form(settings: Mapping[str, Any]) -> dict[str, str]:
    """Recipe values as form text. A default becomes an empty field, which means the same."""
    defaults = {name: field.default for name, field in Recipe.model_fields.items()}
    return {name: "" if value == defaults.get(name) else as_text(value) for name, value in settings.items()}


def to_recipe(values: Mapping[str, str]) -> Recipe:
    """Raises RecipeError with every mistake by field."""
    return parse_recipe({name: _parse(name, text) for name, text in values.items() if text.strip()})


def problems_in(values: Mapping[str, str]) -> dict[str, str]:
    try:
        to_recipe(values)
    except RecipeError as error:
        problems = dict(error.problems)
        if both := problems.pop("recipe", None):
            problems["epochs"] = problems["max_steps"] = both
        return problems
    return {}


def _parse(name: str, text: str) -> str | list[str]:
    if form_fields()[name].kind == "list":
        # A special token may hold a comma; a module's name never does.
        lines = text if name == "special_tokens" else text.replace(",", "\n")
        return [line.strip() for line in lines.split("\n") if line.strip()]
    return text if name in TEMPLATES else text.strip()
