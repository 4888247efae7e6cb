"""What a task has to say of itself. The defaults are those of supervised learning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from ..recipe import Method, Recipe
    from . import TaskName

# For models under 0.4 billion weights, under 2 billion, and above.
ADAPTER_RATES, FULL_RATES = (1e-3, 4e-4, 2e-4), (1e-4, 3e-5, 1e-5)
# For adjusting a model that can already answer, which the rates above would wreck.
GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES = (2e-4, 4e-5, 1e-5), (1e-5, 2e-6, 1e-6)


@dataclass(frozen=True)
class TaskMetric:
    """A figure of each step, and how it is shown."""

    key: str
    title: str
    about: str = ""
    # As web/static/curves.js names them.
    unit: Literal["number", "share", "count", "scientific", "bytes"] = "number"
    smoothed: bool = True
    # The figure of an `evaluation` event to mark on its chart.
    held_out: str = ""
    when_empty: str = "Drawn from the first step on"
    # Its format in a terminal's line of progress, if it has a place there.
    terminal: str = ""


LOSS = TaskMetric("loss", "Loss", "Lower is better", held_out="loss", terminal="loss {:.4f}")


class Task:
    name: TaskName
    title: str
    # Classes, as `pkgutil.resolve_name` takes them.
    encoder = "tuneloft.data.tokens.encoders:ChatEncoder"
    trainer = "tuneloft.worker.train.sft:SftTrainer"

    # What the mapper makes of a row of the table.
    example_kind: Literal["conversation", "text", "preference", "prompt", "feedback"] = "conversation"
    # Rows of the token file that belong together, and are never parted.
    rows_per_example = 1
    has_prompts = True
    # The model writes the rows that it trains on, and rewards grade them. There is no held-out loss.
    writes_answers = False
    # The loss is made from log-probabilities, so it needs whole logits, no dropout and no FSDP.
    weighs_tokens = False
    # Then, with a beta, each row is first scored under the model and under its reference.
    scoring_passes = 2
    # What the audit counts, and what `batch_size` does, in the singular.
    example_unit, batch_unit = "row", "row"

    # The Recipe's fields that mean nothing to supervised learning, and something here.
    settings: tuple[str, ...] = ()
    settings_title = ""
    adapter_rates, full_rates = ADAPTER_RATES, FULL_RATES
    default_beta, beta_reason = 0.0, ""
    # With no number of its own, a run makes enough passes over the data.
    default_steps, steps_reason = 0, ""

    # The key of the figure that says how well a run is learning.
    main_metric = "loss"
    # What its trainer reports for each step, beyond what all do.
    metrics: tuple[TaskMetric, ...] = ()

    def check(self, recipe: Recipe) -> None:
        """Raises InputError for settings with which it would learn nothing."""

    def batch_size(self, recipe: Recipe, examples: int) -> tuple[int, str]:
        """With the reason, for when it is not what the recipe says."""
        usual = 4 if examples < 1000 else 8 if examples < 4000 else 16
        size = min(examples, recipe.batch_size or max(usual, 2 * recipe.world_size))
        if recipe.batch_size:
            return size, "A step cannot hold more rows than there are."
        if size == 2 * recipe.world_size:
            return size, "Two rows for each GPU, so that none stands idle."
        if size < 16:
            return size, "Small steps give a small dataset more updates to learn from."
        return size, "Enough rows in a step for a steady gradient."

    def steps_per_epoch(self, recipe: Recipe, examples: int, batch_size: int) -> float:
        return ceil(examples / batch_size)

    def keeps_reference(self, recipe: Recipe, method: Method) -> bool:
        """Whether a copy of the first trainable weights is held."""
        return self.weighs_tokens

    def charts(self, recipe: Recipe) -> list[Sequence[TaskMetric]]:
        """In rows, the first of which is the main chart alone."""
        return [[LOSS], self.metrics] if self.metrics else [[LOSS]]
