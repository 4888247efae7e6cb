"""Each task trains to the numbers that 0.1.0 gave. Run as a script, this prints them anew.

`model/` is a random Llama of 13,000 weights, with a token for each byte. Never change it, or `curves.json`.
"""

import json
import tempfile
from pathlib import Path

import pytest
from worker_jobs import COUNTING, ON_GPU, PAIRS, Job

MODEL = Path(__file__).with_name("model")
PINNED = Path(__file__).with_name("curves.json")
# bf16 is the default on some processors, and rounds differently on each.
COMMON = {"precision": "fp32", "max_steps": 6, "eval_steps": 3, "holdout": 0.25, "lora_rank": 4}
BYTES = "def byte_sum(completion_ids, **columns):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
SETTINGS = {
    "sft": {},
    "text": {"rows": [{"text": f"{row['prompt']} {row['completion']}"} for row in COUNTING]},
    "dpo": {"rows": PAIRS, "learning_rate": 0.002},
    # Few tokens are drawn, since a near tie could fall the other way on another processor.
    "grpo": {
        "rewards": [{"name": "byte_sum", "code": BYTES, "weight": 2}, "length"],
        "num_generations": 4,
        "batch_size": 8,
        "max_completion_length": 4,
        "max_steps": 4,
        "num_iterations": 2,
        "beta": 0.1,
        "verdict_answers": 4,
    },
}
OWN_METRICS = {"dpo": ["reward_margin"], "grpo": ["reward", "kl", "completion_length"]}


def draw_as_0_1_0_did():
    """From one stream for the whole batch. With the same answers, GRPO's arithmetic can be compared."""
    import torch

    from tuneloft.worker.generate import drawing, sampler

    requests_for, draw, chance = sampler.requests_for, drawing.Drawing.__call__, torch.Generator()

    def seeded(prompts, max_tokens, sampling):
        chance.manual_seed(sampling.seed)
        return requests_for(prompts, max_tokens, sampling)

    def from_the_stream(self, logits):
        drawn, factors = draw(self, logits), self._settings[:, :1]
        if factors[0] != drawing.GREEDY_FACTOR:
            drawn[:, :1] = torch.multinomial((logits * factors).softmax(1), 1, generator=chance)
        return drawn

    sampler.requests_for, drawing.Drawing.__call__ = seeded, from_the_stream


def figures_of(task, folder):
    job = Job(folder, MODEL, task=task, **COMMON | SETTINGS[task])
    job = job.train(draw_as_0_1_0_did) if task == "grpo" else job.train()
    names = ["loss", "grad_norm", "learning_rate", "tokens", *OWN_METRICS.get(task, [])]
    measure = "reward" if task == "grpo" else "loss"
    return {
        **{name: job.curve(name) for name in names},
        "held_out_loss": [point["loss"] for point in job.events("evaluation")],
        f"base_and_tuned_{measure}": [job.verdict[model][measure] for model in ("base", "tuned")],
    }


@pytest.mark.skipif(ON_GPU, reason="a GPU draws other random numbers")
@pytest.mark.parametrize("task", SETTINGS)
def test_a_seeded_run_gives_the_released_numbers(tmp_path, task):
    pinned = json.loads(PINNED.read_text())[task]

    assert figures_of(task, tmp_path) == {
        name: pytest.approx(values, rel=1e-3, abs=1e-6) for name, values in pinned.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({task: figures_of(task, Path(scratch, task)) for task in SETTINGS}))
