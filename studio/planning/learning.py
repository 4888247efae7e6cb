"""Defaults for the settings that change the result, adapted to the data and the model."""

from math import ceil

from ..recipe import Method, Recipe, Task
from .plan import Choice, Learning
from .shape import ModelShape

# Fewer updates than this rarely finish learning even a simple task.
ENOUGH_STEPS = 120
MOST_EPOCHS = 5
# Evaluation may cost about this share of the training time.
EVALUATION_SHARE = 0.05
GRPO_PROMPTS, GRPO_STEPS = 4, 200
# For models under 0.4 billion weights, under 2 billion, and above.
ADAPTER_RATES, FULL_RATES = (1e-3, 4e-4, 2e-4), (1e-4, 3e-5, 1e-5)
# DPO and GRPO adjust a model that can already answer, and wreck it at the rates above.
GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES = (2e-4, 4e-5, 1e-5), (1e-5, 2e-6, 1e-6)


def batch_size_for(recipe: Recipe, rows: int, task: Task = "sft") -> int:
    if task == "grpo":
        # Each rank answers whole prompts.
        grain = recipe.num_generations * recipe.world_size
        return grain * ceil((recipe.batch_size or GRPO_PROMPTS * recipe.num_generations) / grain)
    usual = 4 if rows < 1000 else 8 if rows < 4000 else 16
    return min(rows, recipe.batch_size or max(usual, 2 * recipe.world_size))


def steps_per_epoch(recipe: Recipe, rows: int, task: Task) -> float:
    size = batch_size_for(recipe, rows, task)
    return (
        rows * recipe.num_generations * recipe.num_iterations / size if task == "grpo" else ceil(rows / size)
    )


def total_steps_for(recipe: Recipe, rows: int, task: Task = "sft") -> int:
    per_epoch = steps_per_epoch(recipe, rows, task)
    if task == "grpo" and not recipe.epochs:
        return recipe.max_steps or GRPO_STEPS
    epochs = recipe.epochs or min(MOST_EPOCHS, ceil(ENOUGH_STEPS / per_epoch))
    return recipe.max_steps or ceil(epochs * per_epoch)


def usual_learning_rate(shape: ModelShape, method: Method, task: Task = "sft") -> float:
    size = 0 if shape.text_weights < 4e8 else 1 if shape.text_weights < 2e9 else 2
    if task in ("dpo", "grpo"):
        return (GENTLE_FULL_RATES if method == "full" else GENTLE_ADAPTER_RATES)[size]
    return (FULL_RATES if method == "full" else ADAPTER_RATES)[size]


def choose_learning(
    recipe: Recipe, shape: ModelShape, method: Method, rows: int, held_out_rows: int, task: Task = "sft"
) -> tuple[Learning, list[Choice]]:
    batch_size, total_steps = batch_size_for(recipe, rows, task), total_steps_for(recipe, rows, task)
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

    choices = []
    if recipe.batch_size != batch_size and task == "grpo":
        prompts, even = (
            batch_size // recipe.num_generations,
            ", as many for every GPU" * recipe.is_distributed,
        )
        reason = (
            f"{prompts} whole prompt{'s' * (prompts > 1)} with {recipe.num_generations} answers each{even}."
        )
        choices.append(Choice(setting="batch_size", value=str(batch_size), reason=reason))
    elif recipe.batch_size != batch_size:
        reason = (
            "A step cannot hold more rows than there are."
            if recipe.batch_size
            else "Two rows for each GPU, so that none stands idle."
            if batch_size == 2 * recipe.world_size
            else "Small steps give a small dataset more updates to learn from."
            if batch_size < 16
            else "Enough rows in a step for a steady gradient."
        )
        choices.append(Choice(setting="batch_size", value=str(batch_size), reason=reason))
    if recipe.epochs is None and recipe.max_steps is None and task == "grpo":
        reason = "Enough to see whether the reward rises. Train further if it still does."
        choices.append(Choice(setting="max_steps", value=str(total_steps), reason=reason))
    elif recipe.epochs is None and recipe.max_steps is None:
        reason = (
            f"One pass makes {per_epoch:,} steps, which is enough."
            if total_steps == per_epoch
            else f"One pass makes too few updates; these make {total_steps:,}."
        )
        choices.append(Choice(setting="epochs", value=f"{learning.epochs:g}", reason=reason))
    if recipe.learning_rate is None:
        kind = "full tuning" if method == "full" else "LoRA"
        kind = f"{task.upper()} with {kind}" if task in ("dpo", "grpo") else kind
        reason = f"Usual for {kind} of a model of this size. Smaller models take larger steps."
        choices.append(Choice(setting="learning_rate", value=f"{rate:g}", reason=reason))
    if recipe.beta is None and task in ("dpo", "grpo"):
        reason = "The usual value." if task == "dpo" else "Without it, steps are faster and learn as well."
        choices.append(Choice(setting="beta", value=f"{recipe.beta_for(task):g}", reason=reason))
    return learning, choices
