"""Defaults for the settings that change the result, adapted to the data and the model."""

from math import ceil

from ..recipe import Method, Recipe
from .plan import Choice, Learning
from .shape import ModelShape

# Fewer updates than this rarely finish learning even a simple task.
ENOUGH_STEPS = 120
MOST_EPOCHS = 5
# Evaluation may cost about this share of the training time.
EVALUATION_SHARE = 0.05


def batch_size_for(recipe: Recipe, rows: int) -> int:
    return min(rows, recipe.batch_size or (4 if rows < 1000 else 8 if rows < 4000 else 16))


def total_steps_for(recipe: Recipe, rows: int) -> int:
    per_epoch = ceil(rows / batch_size_for(recipe, rows))
    epochs = recipe.epochs or min(MOST_EPOCHS, ceil(ENOUGH_STEPS / per_epoch))
    return recipe.max_steps or ceil(epochs * per_epoch)


def usual_learning_rate(shape: ModelShape, method: Method) -> float:
    size = 0 if shape.text_weights < 4e8 else 1 if shape.text_weights < 2e9 else 2
    return ((1e-4, 3e-5, 1e-5) if method == "full" else (1e-3, 4e-4, 2e-4))[size]


def choose_learning(
    recipe: Recipe, shape: ModelShape, method: Method, rows: int, held_out_rows: int
) -> tuple[Learning, list[Choice]]:
    batch_size, total_steps = batch_size_for(recipe, rows), total_steps_for(recipe, rows)
    per_epoch = ceil(rows / batch_size)
    rate = usual_learning_rate(shape, method) if recipe.learning_rate is None else recipe.learning_rate
    # A held-out row needs no backward pass, so it costs about half a training row.
    affordable = ceil(held_out_rows / 2 / batch_size / EVALUATION_SHARE)
    learning = Learning(
        batch_size=batch_size,
        total_steps=total_steps,
        epochs=total_steps / per_epoch,
        learning_rate=rate,
        usual_learning_rate=usual_learning_rate(shape, method),
        eval_steps=recipe.eval_steps or max(ceil(total_steps / 20), min(affordable, ceil(total_steps / 4))),
    )

    choices = []
    if recipe.batch_size != batch_size:
        reason = (
            "A step cannot hold more rows than there are."
            if recipe.batch_size
            else "Small steps give a small dataset more updates to learn from."
            if batch_size < 16
            else "Enough rows in a step for a steady gradient."
        )
        choices.append(Choice(setting="batch_size", value=str(batch_size), reason=reason))
    if recipe.epochs is None and recipe.max_steps is None:
        reason = (
            f"One pass makes {per_epoch:,} steps, which is enough."
            if total_steps == per_epoch
            else f"One pass makes too few updates; these make {total_steps:,}."
        )
        choices.append(Choice(setting="epochs", value=f"{learning.epochs:g}", reason=reason))
    if recipe.learning_rate is None:
        kind = "full tuning" if method == "full" else "LoRA"
        reason = f"Usual for {kind} of a model of this size. Smaller models take larger steps."
        choices.append(Choice(setting="learning_rate", value=f"{rate:g}", reason=reason))
    return learning, choices
