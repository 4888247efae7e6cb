"""Released names for what is now asked of a task."""

from ..recipe import parse_recipe
from ..tasks import TASKS

GRPO_STEPS = TASKS["grpo"].default_steps
DPO_CHARTS = TASKS["dpo"].metrics
GRPO_CHARTS = tuple(
    chart
    for chart in TASKS["grpo"].charts(parse_recipe({"model": "any", "dataset": "any"}))[-1]
    if chart.key != "sampler_gap"
)
