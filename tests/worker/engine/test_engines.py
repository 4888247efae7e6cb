"""The tuned path computes what the stock one does, on every family, however the work is split."""

import pytest
import worker_jobs
from tiny_models import make_loud_gemma
from worker_jobs import CLOSE, Job, evaluate, gpu_only, in_process

TUNED = ["llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3_text", "gemma3"]
# Through transformers' own layers. `test_families.py` has the rest, without the cost of a run.
TUNED += ["qwen3_5", "gemma4", "gpt_oss", "qwen3_moe", "granitemoehybrid"]


def assert_same_training(job, other):
    assert job.curve() == pytest.approx(other.curve(), rel=CLOSE)
    assert job.curve("grad_norm") == pytest.approx(other.curve("grad_norm"), rel=10 * CLOSE)
    held_out = [[event["loss"] for event in each.events("evaluation")] for each in (job, other)]
    assert held_out[0] == pytest.approx(held_out[1], rel=CLOSE)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(pytest.param(family, {}, marks=() if family == "llama" else pytest.mark.slow) for family in TUNED),
        ("llama", {"method": "qlora", "lora_alpha": 40, "target_modules": ["k_proj", "down_proj"]}),
        pytest.param("qwen2", {"method": "full", "learning_rate": 0.001}, marks=pytest.mark.slow),
        pytest.param(
            "gemma3",
            {"method": "full", "learning_rate": 0.001, "checkpointed_layers": 1},
            marks=pytest.mark.slow,
        ),
        pytest.param("llama", {"special_tokens": ["<n>"]}, marks=pytest.mark.slow),
        pytest.param("granite", {"special_tokens": ["<n>"]}, marks=pytest.mark.slow),
        pytest.param("gemma4_text", {"method": "qlora"}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", {"method": "qlora", "checkpointed_layers": 2}, marks=pytest.mark.slow),
        pytest.param("mistral3", {"method": "full", "learning_rate": 0.001}, marks=pytest.mark.slow),
        pytest.param("mistral", {"precision": "fp16", "compile": True}, marks=gpu_only),
        pytest.param("gemma3", {"compile": True, "checkpointed_layers": 2}, marks=gpu_only),
    ],
    ids=str,
)
def test_the_tuned_path_trains_as_the_stock_path_does(tmp_path, small_tokenizer, family, settings):
    tuned = Job(tmp_path / "tuned", small_tokenizer, family, **settings).train()
    stock = Job(tmp_path / "stock", tuned.model, engine="stock", token_budget=200, **settings).train()

    assert (tuned.ending, stock.ending) == ("finished", "finished")
    assert (tuned.engine["name"], stock.engine["name"]) == ("tuned", "stock"), tuned.engine
    assert_same_training(tuned, stock)
    assert tuned.curve()[-1] < tuned.curve()[0]


@gpu_only
@pytest.mark.parametrize("settings", [{"method": "qlora", "compile": True}, {"method": "full"}], ids=str)
def test_gemma_trains_and_is_used_in_fp16_although_it_overflows(tmp_path, small_tokenizer, settings):
    model = in_process(make_loud_gemma, tmp_path / "model", small_tokenizer, shared="plain")
    settings = {**settings, "learning_rate": 2e-4, "max_steps": 10}
    wide = Job(tmp_path / "bf16", model, **settings).train()
    job = Job(tmp_path / "fp16", model, precision="fp16", verdict_answers=2, **settings)
    job.train(worker_jobs.in_a_process_of_its_own)

    assert job.engine["name"] == "tuned", job.engine
    assert job.curve() == pytest.approx(wide.curve(), rel=CLOSE)
    # The first steps may be skipped, while the loss scale comes down.
    assert job.curve("grad_norm")[5:] == pytest.approx(wide.curve("grad_norm")[5:], rel=10 * CLOSE)
    assert "overflows fp16" in job.notes
    assert "Tuned decoding is not used" not in job.notes
    assert job.export("merged", tmp_path / "merged") == []
    assert "finished" in evaluate(job.folder.result, tmp_path / "fp16/rows.jsonl", tmp_path, answers=2)


@pytest.mark.slow
def test_splitting_and_recomputing_leave_a_run_with_dropout_unchanged(tmp_path, tiny_model):
    whole = Job(tmp_path / "whole", tiny_model, lora_dropout=0.5).train()
    split = Job(
        tmp_path / "split", tiny_model, lora_dropout=0.5, token_budget=8, checkpointed_layers=2
    ).train()
    without = Job(tmp_path / "without", tiny_model).train()

    assert split.engine["name"] == "tuned"
    assert split.engine["token_budget"] < min(split.curve("tokens"))
    assert_same_training(whole, split)
    assert whole.curve("grad_norm")[0] > 1.03 * without.curve("grad_norm")[0]


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [(worker_jobs.let_rows_leak, "could see each other"), (worker_jobs.spoil_a_gradient, "gradients are")],
)
def test_a_wrong_tuned_path_is_caught_and_the_run_says_why_it_is_stock(
    tmp_path, tiny_model, sabotage, reason
):
    job = Job(tmp_path, tiny_model).train(sabotage)

    assert job.ending == "finished"
    assert job.engine["name"] == "stock"
    assert reason in job.engine["reason"]
    assert reason in job.notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "engine"), [(None, "tuned"), pytest.param("fp16", "stock", marks=gpu_only)]
)
def test_a_mixture_of_experts_trains_in_four_bits(tmp_path, small_tokenizer, precision, engine):
    job = Job(tmp_path, small_tokenizer, "gemma4_text", method="qlora", precision=precision)
    job.train(worker_jobs.in_a_process_of_its_own if precision else None)

    assert job.curve()[-1] < job.curve()[0]
    assert job.engine["name"] == engine
    assert ("need bf16" in job.engine["reason"]) == (engine == "stock")
    assert job.export("merged", tmp_path / "merged") == []


@pytest.mark.slow
def test_a_model_stored_in_mxfp4_trains_and_exports_its_adapter(tmp_path, small_tokenizer):
    job = Job(tmp_path, small_tokenizer, "gpt_oss").train()

    assert job.curve()[-1] < job.curve()[0]
    assert job.prepared.exports == ["adapter", "merged", "gguf"]
    assert job.export("adapter", tmp_path / "adapter") == []
