"""Kahneman-Tversky optimisation: answers with a thumbs-up are made likelier, and the others less likely."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import InputError
from .base import GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES, LOSS, Task, TaskMetric

if TYPE_CHECKING:
    from ..recipe import Recipe

# The paper wants one side to weigh at most this many times the other.
BALANCED = 4 / 3
# Beyond this, a few rows would decide every step that they are in.
MOST_WEIGHT = 10.0


class Kto(Task):
    name, title = "kto", "Learn from thumbs up and down"
    encoder = "tuneloft.data.tokens.encoders:FeedbackEncoder"
    trainer = "tuneloft.worker.train.kto:KtoTrainer"

    example_kind = "feedback"
    weighs_tokens = True
    # Each answer also after another row's prompt, for the KL estimate.
    scoring_passes = 4

    settings, settings_title = ("beta", "desirable_weight", "undesirable_weight"), "Thumbs up and down"
    adapter_rates, full_rates = GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES
    default_beta, beta_reason = 0.1, "The usual value."

    metrics = (
        TaskMetric(
            "reward_margin",
            "Reward margin",
            "How far the good answers have gained on the bad",
            held_out="reward_margin",
            terminal="margin {:.3f}",
            when_empty="Needs both thumbs in a step",
        ),
        TaskMetric(
            "reward_accuracy",
            "Preference accuracy",
            "How often a good answer has gained more than a bad one",
            "share",
            held_out="reward_accuracy",
            terminal="accuracy {:.0%}",
            when_empty="Needs both thumbs in a step",
        ),
        TaskMetric(
            "desirable_reward",
            "Thumbs-up reward",
            "Should rise",
            held_out="desirable_reward",
            when_empty="Needs a thumbs-up",
        ),
        TaskMetric(
            "undesirable_reward",
            "Thumbs-down reward",
            "Should stay lower",
            held_out="undesirable_reward",
            when_empty="Needs a thumbs-down",
        ),
        TaskMetric("kl", "KL estimate", "The gain of answers to other prompts"),
    )

    def check(self, recipe: "Recipe") -> None:
        if recipe.beta == 0:
            raise InputError(f"KTO learns nothing with beta at 0. Leave it empty for {self.default_beta}.")
        if recipe.batch_size == 1:
            raise InputError(
                "KTO measures each answer against the others in its step. Set batch_size to 4 or more, or "
                "leave it empty."
            )

    def charts(self, recipe: "Recipe") -> list[Sequence[TaskMetric]]:
        """In twos: a reading with its held-out figure needs the width."""
        return [[LOSS], self.metrics[:2], self.metrics[2:4], self.metrics[4:]]

    def batch_size(self, recipe: "Recipe", examples: int) -> tuple[int, str]:
        size, reason = super().batch_size(recipe, examples)
        if recipe.batch_size or size >= min(8, examples):
            return size, reason
        return min(8, examples), "Enough rows for most steps to hold both thumbs, and to estimate the KL."


def side_weights(recipe: "Recipe", good: int, bad: int) -> tuple[float, float]:
    """Of a thumbs-up and of a thumbs-down. Unless the recipe sets one, the rarer is weighed up."""
    if recipe.desirable_weight or recipe.undesirable_weight or not is_unbalanced(good, bad):
        return recipe.desirable_weight or 1.0, recipe.undesirable_weight or 1.0
    up, down = (min(MOST_WEIGHT, max(good, bad) / count) for count in (good, bad))
    return up, down


def is_unbalanced(good: float, bad: float) -> bool:
    return 0 < BALANCED * min(good, bad) < max(good, bad)


def describe_balance(good: int, bad: int) -> str:
    counts = f"{good:,} thumbs up and {bad:,} thumbs down"
    if not bad:
        return (
            f"The data is one-sided, with {counts}, so KTO has nothing to steer away from. Add rows "
            "that are marked as bad, or set `task: sft`, which learns good answers directly."
        )
    if not good:
        return (
            f"The data is one-sided, with {counts}, so the model learns only what not to say, and may get "
            "worse at everything. Add rows that are marked as good."
        )
    if not is_unbalanced(good, bad):
        return f"The data has {counts}."
    return (
        f"The data is unbalanced, with {counts}. The rarer rows count more, up to {MOST_WEIGHT:g} times, "
        "unless you set `desirable_weight` or `undesirable_weight`."
    )
