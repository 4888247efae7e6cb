"""Several processes train one run as a single process would."""

import pytest
import worker_jobs
from worker_jobs import CLOSE, ON_GPU, PAIRS, Job

pytestmark = pytest.mark.slow
# On a GPU, one rank: that still goes through NCCL and FSDP.
RANKS = 1 if ON_GPU else 2
two_ranks = pytest.mark.skipif(ON_GPU, reason="needs two ranks")
FULL = {"method": "full", "learning_rate": 0.001}


def assert_same_training(job, alone):
    assert job.curve() == pytest.approx(alone.curve(), rel=CLOSE)
    assert job.curve("grad_norm") == pytest.approx(alone.curve("grad_norm"), rel=10 * CLOSE)
    last = [each.events("evaluation")[-1]["loss"] for each in (job, alone)]
    assert last[0] == pytest.approx(last[1], rel=CLOSE)


@pytest.mark.parametrize(
    ("parallelism", "settings"),
    [
        ("ddp", {}),
        # Three rows in batches of one: the ranks have unequal work.
        ("ddp", {**FULL, "engine": "stock", "batch_size": 3, "token_budget": 8}),
        ("fsdp", {"batch_size": 3, "token_budget": 8, "keep_best": True, "eval_steps": 1}),
        ("fsdp", {**FULL, "checkpointed_layers": 2, "verdict_answers": 2}),
    ],
    ids=str,
)
def test_ranks_give_one_process_s_losses_and_resume_and_export(tmp_path, tiny_model, parallelism, settings):
    alone = Job(tmp_path / "alone", tiny_model, **settings).train()
    job = Job(tmp_path / "shared", tiny_model, processes=RANKS, parallelism=parallelism, **settings)

    job.train(worker_jobs.stop_at_step_2 if ON_GPU else worker_jobs.stop_rank_1_at_step_2)
    assert (job.ending, job.folder.kept_steps()) == ("stopped", [2])
    job.train()

    assert_same_training(job, alone)
    assert job.engine["name"] == ("stock" if parallelism == "fsdp" else alone.engine["name"])
    last = job.events("metric")[-1]
    assert len(last["ranks"]) == RANKS
    assert sum(rank["tokens"] for rank in last["ranks"]) == last["tokens"]
    for side in ("base", "tuned"):
        assert job.verdict[side]["loss"] == pytest.approx(alone.verdict[side]["loss"], rel=CLOSE)
    assert job.verdict["answered"] == alone.verdict["answered"]
    assert job.export("merged", tmp_path / "merged") == []


def test_a_four_bit_model_is_sharded_under_torchrun(tmp_path, tiny_model):
    alone = Job(tmp_path / "alone", tiny_model, method="qlora").train()
    job = Job(tmp_path / "sharded", tiny_model, method="qlora", processes=RANKS, parallelism="fsdp")

    assert_same_training(job.train_under_torchrun(), alone)
    assert job.export("adapter", tmp_path / "adapter") == []


@two_ranks
def test_a_rank_without_rows_and_one_out_of_memory_change_nothing(tmp_path, tiny_model):
    alone = Job(tmp_path / "alone", tiny_model, batch_size=1, token_budget=512).train()
    job = Job(tmp_path / "shared", tiny_model, batch_size=1, token_budget=512, processes=2)

    assert_same_training(job.train(worker_jobs.exhaust_rank_1_at_step_2), alone)
    assert "Rank 1 goes on differently: tuned path, 341 tokens" in job.notes
    assert "idle" in job.prepared.plan.notes[-2].text


@two_ranks
def test_a_dead_rank_ends_the_others_without_failing_the_run(tmp_path, tiny_model):
    alone = Job(tmp_path / "alone", tiny_model, rows=PAIRS).train()
    job = Job(tmp_path / "shared", tiny_model, rows=PAIRS, processes=2, checkpoint_steps=2)

    job.train(worker_jobs.kill_rank_1_at_step_3)
    assert job.ending == "checkpoint"
    job.train()

    assert job.curve() == pytest.approx(alone.curve(), rel=10 * CLOSE)
    assert job.curve("reward_margin") == pytest.approx(alone.curve("reward_margin"), abs=1e-3)
