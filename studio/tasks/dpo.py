"""Direct preference optimisation: a chosen answer is made likelier than a rejected one."""

from typing import TYPE_CHECKING

from ..errors import InputError
from .base import GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES, Task, TaskMetric

if TYPE_CHECKING:
    from ..recipe import Recipe


class Dpo(Task):
    name, title = "dpo", "Prefer one answer to another"
    encoder = "tuneloft.data.tokens.encoders:PairEncoder"
    trainer = "tuneloft.worker.train.dpo:DpoTrainer"

    example_kind = "preference"
    rows_per_example = 2
    weighs_tokens = True
    example_unit, batch_unit = "pair", "pair"

    settings, settings_title = ("beta",), "Preferences"
    adapter_rates, full_rates = GENTLE_ADAPTER_RATES, GENTLE_FULL_RATES
    default_beta, beta_reason = 0.1, "The usual value."

    metrics = (
        TaskMetric(
            "reward_margin",
            "Reward margin",
            "How far the chosen answers have gained",
            terminal="margin {:.3f}",
        ),
        TaskMetric(
            "reward_accuracy",
            "Preference accuracy",
            "How often the chosen answer has gained more",
            "share",
            held_out="reward_accuracy",
            terminal="accuracy {:.0%}",
        ),
    )

    def check(self, recipe: "Recipe") -> None:
        if recipe.beta == 0:
            raise InputError(f"DPO learns nothing with beta at 0. Leave it empty for {self.default_beta}.")
