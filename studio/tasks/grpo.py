"""Group relative policy optimisation: the model writes answers, and the best rewarded are made likelier."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING

from .base import GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES, Task, TaskMetric

if TYPE_CHECKING:
    from ..recipe import Method, Recipe

USUAL_PROMPTS = 4
# Before a reward's name, in the key of its chart.
ONE_REWARD = "rewards."


class Grpo(Task):
    name, title = "grpo", "Learn from rewards"
    encoder = "tuneloft.data.tokens.encoders:PromptEncoder"
    trainer = "tuneloft.worker.train.grpo:GrpoTrainer"

    example_kind = "prompt"
    writes_answers = True
    weighs_tokens = True
    example_unit, batch_unit = "prompt", "answer"

    settings = (
        *("num_generations", "max_completion_length", "temperature"),
        *("beta", "num_iterations", "clip_range", "sampler"),
    )
    settings_title = "Learning from rewards"
    adapter_rates, full_rates = GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES
    default_beta, beta_reason = 0.0, "Without it, steps are faster and learn as well."
    default_steps = 200
    steps_reason = "Enough to see whether the reward rises. Train further if it still does."

    # The loss stays near 0 however well it learns.
    main_metric = "reward"
    metrics = (
        TaskMetric("reward", "Reward", "Higher is better", terminal="reward {:.3f}"),
        TaskMetric(
            "kl", "KL divergence", "From the starting model", when_empty="Needs a KL coefficient above 0"
        ),
        TaskMetric("completion_length", "Answer length", "In tokens", terminal="length {:,.0f}"),
        TaskMetric("cut_off_share", "Answers cut off", "At the length limit", "share"),
        TaskMetric("no_spread_share", "No spread", "Prompts that taught nothing", "share"),
        TaskMetric("sampler_gap", "Sampler gap", "In a token's log-probability, from the trainer's"),
    )

    def batch_size(self, recipe: Recipe, examples: int) -> tuple[int, str]:
        # Each rank answers whole prompts.
        answers, ranks = recipe.num_generations, recipe.world_size
        prompts = ranks * ceil((recipe.batch_size or USUAL_PROMPTS * answers) / (answers * ranks))
        even = ", as many for every GPU" * recipe.is_distributed
        reason = f"{prompts} whole prompt{'s' * (prompts > 1)} with {answers} answers each{even}."
        return prompts * answers, reason

    def steps_per_epoch(self, recipe: Recipe, examples: int, batch_size: int) -> float:
        return examples * recipe.num_generations * recipe.num_iterations / batch_size

    def keeps_reference(self, recipe: Recipe, method: Method) -> bool:
        """For the KL term. An adapter's also serves the verdict."""
        return method != "full" or recipe.beta_for(self.name) > 0

    def charts(self, recipe: Recipe) -> list[Sequence[TaskMetric]]:
        total, kl, *of_answers = self.metrics
        each = [
            TaskMetric(ONE_REWARD + reward.name, reward.name, f"Before its weight of {reward.weight:g}")
            for reward in recipe.rewards
        ]
        return [[total], each, [*of_answers, kl]]
