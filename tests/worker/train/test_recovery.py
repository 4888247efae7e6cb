"""Stopping, resuming, running out of memory and diverging."""

from functools import partial

import pytest
import worker_jobs
from tiny_models import make_model
from worker_jobs import CLOSE, Job, gpu_only, in_process


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "qlora", "lora_dropout": 0.1, "special_tokens": ["<n>"]},
        pytest.param({"method": "full", "learning_rate": 0.001}, marks=pytest.mark.slow),
        pytest.param({"engine": "stock", "lora_dropout": 0.1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_stopped_run_resumes_on_the_same_curve(tmp_path, tiny_model, settings):
    straight = Job(tmp_path / "straight", tiny_model, max_steps=5, **settings).train()
    job = Job(tmp_path / "stopped", tiny_model, max_steps=5, **settings).train(worker_jobs.stop_at_step_2)
    assert job.ending == "stopped"
    assert job.events("checkpoint") == [{"step": 2}]

    # What a worker killed while saving leaves behind.
    half_written = job.folder.checkpoints / "unfinished" / "checkpoint-3"
    half_written.mkdir(parents=True)
    (half_written / "optimizer.pt").write_bytes(b"PK")
    job.train()

    assert job.events("rewind") == [{"step": 0}, {"step": 2}]
    assert [metric["step"] for metric in job.events("metric")] == [1, 2, 3, 4, 5]
    assert job.curve() == pytest.approx(straight.curve(), rel=CLOSE / 10)
    assert job.curve("learning_rate") == straight.curve("learning_rate")
    assert not job.folder.checkpoints.exists()


@pytest.mark.slow
def test_adapters_on_experts_resume_on_the_same_curve(tmp_path, small_tokenizer):
    straight = Job(tmp_path / "straight", small_tokenizer, "qwen3_moe", train_experts=True).train()
    job = Job(tmp_path / "stopped", straight.model, train_experts=True).train(worker_jobs.stop_at_step_2)
    assert job.ending == "stopped"

    assert job.train().curve() == pytest.approx(straight.curve(), rel=CLOSE / 10)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, tiny_model):
    return Job(tmp_path_factory.mktemp("undisturbed"), tiny_model).train()


@pytest.mark.parametrize(
    ("sabotage", "settings", "change"),
    [
        (worker_jobs.run_out_of_memory_at_step_2, {"token_budget": 256}, "170 tokens at a time"),
        (worker_jobs.run_out_of_memory_at_step_2, {"token_budget": 8, "engine": "stock"}, "2 of 2 layers"),
        (worker_jobs.run_out_of_memory_in_evaluation, {"token_budget": 8}, "1 of 2 layers"),
    ],
)
def test_running_out_of_memory_changes_no_loss(tmp_path, tiny_model, undisturbed, sabotage, settings, change):
    job = Job(tmp_path, tiny_model, **settings).train(sabotage)

    assert job.curve() == pytest.approx(undisturbed.curve(), rel=CLOSE)
    assert change in job.notes


@gpu_only
def test_a_card_with_less_memory_than_was_planned_for_changes_no_loss(tmp_path, small_tokenizer):
    wide = partial(make_model, intermediate_size=2**15, initializer_range=0.02)
    model = in_process(wide, tmp_path / "model", small_tokenizer, shared="plain")
    rows = [{"prompt": f"Count to {n}.", "completion": str(list(range(n)))} for n in range(40, 88)]
    settings = {"rows": rows, "batch_size": 16, "token_budget": 4096, "learning_rate": 0.001}
    roomy = Job(tmp_path / "roomy", model, **settings).train()
    job = Job(tmp_path / "tight", model, **settings).train(worker_jobs.leave_one_gib)

    assert job.curve() == pytest.approx(roomy.curve(), rel=CLOSE)
    assert job.engine["name"] == "tuned"
    assert job.engine["token_budget"] < roomy.engine["token_budget"]


def test_running_out_of_memory_with_nothing_left_to_give_names_the_fix(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, token_budget=8, checkpointed_layers=2)

    job.train(worker_jobs.always_run_out_of_memory_at_step_2)

    assert "QLoRA or a lower max_length" in job.ending


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_good_checkpoints(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, checkpoint_steps=1).train(worker_jobs.diverge_at_step_3)

    assert "not a finite number at step 3" in job.ending
    assert sorted(path.name for path in job.folder.checkpoints.glob("step-*")) == ["step-1", "step-2"]
    assert job.events("note")[-1]["fix"] == {"learning_rate": 0.002}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_training_further_starts_where_the_earlier_run_ended(tmp_path, tiny_model, method):
    first = Job(tmp_path / "first", tiny_model, method=method).train()
    second = Job(tmp_path / "second", tiny_model, start=first).train()

    before, after = (event["loss"] for event in first.events("evaluation"))
    assert second.events("evaluation")[0]["loss"] == pytest.approx(after, abs=(before - after) / 20)
    assert second.export("merged", tmp_path / "merged") == []


def test_an_adapter_cannot_be_continued_at_another_rank(tmp_path, tiny_model, undisturbed):
    assert "lora_rank: 16" in Job(tmp_path, tiny_model, start=undisturbed, lora_rank=8).train().ending
