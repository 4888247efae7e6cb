"""Defaults for the settings that change the result, adapted to the data and the model."""

from math import ceil

from ..models.shape import ModelShape
from ..recipe import Method, Recipe
from ..tasks import TASKS, TaskName
from .plan import Choice, Learning

# Fewer updates than this rarely finish learning even a simple task.
ENOUGH_STEPS = 120
MOST_EPOCHS = 5
# Evaluation may cost about this share of the training time.
EVALUATION_SHARE = 0.05


def batch_size_for(recipe: Recipe, rows: int, task: TaskName = "sft") -> int:
    return TASKS[task].batch_size(recipe, rows)[0]


def steps_per_epoch(recipe: Recipe, rows: int, task: TaskName) -> float:
    return TASKS[task].steps_per_epoch(recipe, rows, batch_size_for(recipe, rows, task))


def total_steps_for(recipe: Recipe, rows: int, task: TaskName = "sft") -> int:
    if TASKS[task].default_steps and not recipe.epochs:
        return recipe.max_steps or TASKS[task].default_steps
    per_epoch = steps_per_epoch(recipe, rows, task)
    epochs = recipe.epochs or min(MOST_EPOCHS, ceil(ENOUGH_STEPS / per_epoch))
    return recipe.max_steps or ceil(epochs * per_epoch)


def usual_learning_rate(shape: ModelShape, method: Method, task: TaskName = "sft") -> float:
    size = 0 if shape.text_weights < 4e8 else 1 if shape.text_weights < 2e9 else 2
    return (TASKS[task].full_rates if method == "full" else TASKS[task].adapter_rates)[size]


def choose_learning(
    recipe: Recipe, shape: ModelShape, method: Method, rows: int, held_out_rows: int, task: TaskName = "sft"
) -> tuple[Learning, list[Choice]]:
    defaults, total_steps = TASKS[task], total_steps_for(recipe, rows, task)
    batch_size, batch_reason = defaults.batch_size(recipe, rows)
    per_epoch, usual_rate = steps_per_epoch(recipe, rows, task), usual_learning_rate(shape, method, task)
    rate = usual_rate if recipe.learning_rate is None else recipe.learning_rate
    # A held-out row needs no backward pass, so it costs about half a training row.
    affordable = ceil(held_out_rows / 2 / batch_size / EVALUATION_SHARE)
    learning = Learning(
        batch_size=batch_size,
        total_steps=total_steps,
        epochs=total_steps / per_epoch,
        learning_rate=rate,
        usual_learning_rate=usual_rate,
        eval_steps=recipe.eval_steps or max(ceil(total_steps / 20), min(affordable, ceil(total_steps / 4))),
    )

    chosen = {}
    if recipe.batch_size != batch_size:
        chosen["batch_size"] = str(batch_size), batch_reason
    if recipe.epochs is None and recipe.max_steps is None:
        if defaults.default_steps:
            chosen["max_steps"] = str(total_steps), defaults.steps_reason
        elif total_steps == per_epoch:
            chosen["epochs"] = "1", f"One pass makes {per_epoch:,} steps, which is enough."
        else:
            reason = f"One pass makes too few updates; these make {total_steps:,}."
            chosen["epochs"] = f"{learning.epochs:g}", reason
    if recipe.learning_rate is None:
        kind = "full tuning" if method == "full" else "LoRA"
        kind = f"{task.upper()} with {kind}" if defaults.weighs_tokens else kind
        reason = f"Usual for {kind} of a model of this size. Smaller models take larger steps."
        chosen["learning_rate"] = f"{rate:g}", reason
    if recipe.beta is None and "beta" in defaults.settings:
        chosen["beta"] = f"{defaults.default_beta:g}", defaults.beta_reason
    return learning, [Choice(setting=name, value=value, reason=why) for name, (value, why) in chosen.items()]
