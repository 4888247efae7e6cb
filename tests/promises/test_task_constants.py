"""Released constants that a task now holds have the values that they had."""

from importlib import import_module


def test_the_charts_and_defaults_of_each_task_are_where_they_were():
    curves, learning = map(import_module, ("tuneloft.server.pages.curves", "tuneloft.planning.learning"))

    assert [chart.key for chart in curves.DPO] == ["reward_margin", "reward_accuracy"]
    assert [chart.key for chart in curves.GRPO] == [
        "completion_length",
        "cut_off_share",
        "no_spread_share",
        "kl",
    ]
    assert curves.Chart("loss", "Loss").smoothed
    assert (learning.GRPO_PROMPTS, learning.GRPO_STEPS) == (4, 200)
    assert learning.GENTLE_FULL_RATES == (1e-5, 2e-6, 1e-6)
