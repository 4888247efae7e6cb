"""Every example runs for a step, on a tiny model of its family and a few rows in its dataset's layout."""

import csv

import pytest
from worker_jobs import ON_GPU, Job

from tuneloft.data.samples import find_sample
from tuneloft.grading.sandbox import sandbox_problem
from tuneloft.recipe.presets import PRESETS

FAMILIES = {
    "HuggingFaceTB": "llama",
    "meta-llama": "llama",
    "google": "gemma3",
    "Qwen": "qwen2",
    "openai": "gpt_oss",
}
ROWS = {
    "databricks/databricks-dolly-15k": [
        {"instruction": f"Double {n}.", "context": "", "response": f"It is {2 * n}.", "category": "open_qa"}
        for n in range(16)
    ],
    "Abirate/english_quotes": [
        {"quote": f"Count to {n}.", "author": "Anonymous", "tags": ["patience", str(n)]} for n in range(16)
    ],
    "openai/gsm8k": [{"question": f"What is {n} + 2?", "answer": f"Add.\n#### {n + 2}"} for n in range(16)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_an_example_takes_a_step(tmp_path, small_tokenizer, tiny_model, name):
    recipe = PRESETS[name].recipe
    if sample := find_sample(recipe.dataset):
        if sample.rewards and (problem := sandbox_problem()):
            pytest.skip(problem)
        with sample.path.open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))[:16]
    else:
        rows = ROWS[recipe.dataset]
    settings = recipe.model_dump(
        exclude_unset=True, exclude={"model", "dataset", "dataset_config", "cluster"}
    )
    settings |= {"max_steps": 1, "epochs": None, "holdout": 0, "max_completion_length": 4, "processes": 1}
    if not ON_GPU:
        settings["precision"] = None
    family = FAMILIES[recipe.model.partition("/")[0]]
    model = (tiny_model, None) if family == "llama" else (small_tokenizer, family)

    job = Job(tmp_path, *model, rows=rows, **settings).train()

    assert len(job.curve()) == 1
    assert list(job.events("metric")[0].get("rewards", [])) == [reward.name for reward in recipe.rewards]
