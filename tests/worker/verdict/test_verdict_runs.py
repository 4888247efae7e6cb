"""Real train and evaluate jobs on a tiny model."""

import json
import struct
from concurrent.futures.process import BrokenProcessPool

import pytest
import verdict_jobs
import worker_jobs
from worker_jobs import CLOSE, COUNTING, ON_GPU, Job, in_process

from tuneloft.data.importing import import_file
from tuneloft.protocol.manifest import Manifest
from tuneloft.protocol.specs import TrainedRows
from tuneloft.protocol.verdict import Verdict, answered_rows
from tuneloft.worker.verdict.seen_rows import doubts_about

pytestmark = pytest.mark.slow
JUDGED = {"holdout": 0.25, "verdict_answers": None}
WATCHED = {**JUDGED, "lora_dropout": 0.1, "eval_steps": 1, "sample_answers": 2}


def outcome_of(job):
    assert job.ending == "finished"
    return job.events("finished")[-1]["result"]


def verdict_of(job):
    return Verdict(**outcome_of(job)["verdict"])


def held_out_losses(job):
    return {event["step"]: event["loss"] for event in job.events("evaluation")}


def held_out_file(job, folder):
    rows = map(json.loads, (job.folder.data / "held_out.jsonl").read_text().splitlines())
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"messages": row["messages"]}) for row in rows))
    return folder / "rows.jsonl"


@pytest.fixture(scope="module")
def judged(tmp_path_factory, tiny_model):
    job = Job(tmp_path_factory.mktemp("judged"), tiny_model, **WATCHED)
    return job.train(verdict_jobs.lack_memory_for_large_batches)


def test_the_verdict_has_the_losses_that_training_measured(judged):
    verdict, losses = verdict_of(judged), held_out_losses(judged)

    assert (verdict.base.loss, verdict.tuned.loss) == pytest.approx((losses[0], losses[4]), rel=CLOSE)
    assert verdict.comparisons[0].change == "better"
    assert Manifest.load(judged.folder.result).verdict == verdict


def test_every_row_is_answered_in_smaller_batches_when_memory_is_short(judged):
    rows = answered_rows(judged.folder.path, limit=100)

    assert len({row.row for row in rows}) == verdict_of(judged).answered == 12
    for row in rows:
        assert row.reference.startswith(f"<n> [{row.messages[-1]['content'].split()[2]}")
    gains = [row.tuned.score - row.base.score for row in rows]
    assert gains == sorted(gains)


def test_samples_leave_the_curve_alone_and_failed_generation_leaves_the_loss(tmp_path, tiny_model, judged):
    job = Job(tmp_path, tiny_model, **WATCHED).train(verdict_jobs.fail_in_generation)

    first = judged.events("samples")[0]
    assert (first["step"], len(first["samples"])) == (1, 2)
    assert first["samples"][0]["prompt"].startswith("Count from")
    assert job.events("samples") == []
    assert job.curve() == pytest.approx(judged.curve(), rel=CLOSE / 100)
    assert "no kernel for this card" in job.notes
    assert (verdict_of(job).answered, verdict_of(job).conclusion) == (0, "better")


def test_a_learning_rate_near_zero_is_not_better_and_answers_are_bounded(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, learning_rate=1e-6, train_on="everything", **JUDGED)
    verdict = verdict_of(job.train(verdict_jobs.leave_no_time_for_answers))

    # 16 bits round so small a change away.
    assert ON_GPU or verdict.comparisons[0].interval[1] < 0, "the loss fell on every row"
    assert verdict.conclusion == "no_clear_difference"
    assert "4 of the 12 rows" in verdict.coverage
    assert "Set verdict_answers" in verdict.coverage
    assert answered_rows(job.folder.path)[0].reference.startswith("<n> [")


def test_a_stop_skips_the_answers_and_the_run_finishes(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, **JUDGED).train(verdict_jobs.stop_in_generation)

    assert "skipped on request" in verdict_of(job).coverage
    assert Manifest.load(job.folder.result).step == 4


def test_a_worker_killed_in_the_verdict_resumes_with_its_result(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, **JUDGED)
    with pytest.raises(BrokenProcessPool):
        job.train(verdict_jobs.die_in_generation)

    assert outcome_of(job.train())["verdict"] is None
    assert [metric["step"] for metric in job.events("metric")] == [1, 2, 3, 4]
    assert "tuneloft eval" in job.notes
    assert Manifest.load(job.folder.result).step == 4


@pytest.fixture(scope="module")
def full(tmp_path_factory, tiny_model):
    """Stopped and resumed, with its checkpoints kept and both trackers on."""
    settings = {"method": "full", "learning_rate": 0.003, "checkpoint_steps": 1, "keep_checkpoints": 3}
    settings |= {"tensorboard": True, "wandb": True, "eval_steps": 1, **JUDGED}
    job = Job(tmp_path_factory.mktemp("full"), tiny_model, **settings)
    return job.train(verdict_jobs.track_offline_and_stop_at_step_2).train(verdict_jobs.track_offline)


def test_a_full_runs_base_survives_a_resume(full):
    verdict, losses = verdict_of(full), held_out_losses(full)

    assert (verdict.base.loss, verdict.tuned.loss) == pytest.approx((losses[0], losses[4]), rel=CLOSE)
    assert verdict.answered == 12


def test_a_kept_checkpoint_can_be_exported_and_evaluated(tmp_path, full):
    checkpoint = full.folder.checkpoint(1)
    assert full.folder.kept_steps() == [1, 2, 3]
    assert not (checkpoint / "optimizer.pt").exists()

    (tmp_path / "out").mkdir()
    checks = in_process(worker_jobs._export, checkpoint, None, "merged", tmp_path / "out", None)
    events = worker_jobs.evaluate(checkpoint, held_out_file(full, tmp_path), tmp_path, answers=0)

    assert {check.passed for check in checks} == {True}
    loss = events["finished"][0]["result"]["tuned"]["loss"]
    assert loss == pytest.approx(held_out_losses(full)[1], rel=max(CLOSE, 1e-3))


def test_tensorboard_gets_the_whole_curve(full):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    written = EventAccumulator(str(full.folder.path / "tensorboard")).Reload()

    assert [point.value for point in written.Scalars("train/loss")] == pytest.approx(full.curve())
    assert written.Scalars("tuned/loss")[0].value == pytest.approx(verdict_of(full).tuned.loss)


def wandb_records(path):
    """The file is a LevelDB log: after a header, pieces of records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        at += -at % 32768 if -at % 32768 < 7 else 0
        _, length, piece = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if piece in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(record)
            record = b""


def test_weights_and_biases_gets_the_whole_curve(full):
    files = sorted(full.folder.path.glob("wandb/offline-run-*/*.wandb"))
    items = [item for path in files for record in wandb_records(path) for item in record.history.item]
    losses = [float(item.value_json) for item in items if "train/loss" in (item.key, *item.nested_key)]

    assert losses == pytest.approx(full.curve())


def test_without_held_out_rows_nothing_is_judged_and_a_missing_tracker_is_named(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, wandb=True, **{**WATCHED, "holdout": 0}).train(
        verdict_jobs.uninstall_wandb
    )

    assert outcome_of(job)["verdict"] is None
    assert not any(event["stage"].startswith("Verdict") for event in job.events("progress"))
    assert "install.sh --with wandb" in job.notes


@pytest.mark.parametrize(
    ("settings", "last_step"),
    [({"keep_best": True, "method": "full"}, 6), ({"early_stopping": 2}, 4)],
    ids=str,
)
def test_the_best_step_is_the_result(tmp_path, tiny_model, settings, last_step):
    job = Job(tmp_path, tiny_model, max_steps=6, eval_steps=1, learning_rate=0.003, **settings)
    outcome = outcome_of(job.train(verdict_jobs.make_the_held_out_loss_rise_after_step_2))

    assert (outcome["step"], outcome["result_step"]) == (last_step, 2)
    assert verdict_of(job).tuned.loss == pytest.approx(held_out_losses(job)[2], rel=CLOSE)
    assert verdict_of(job).conclusion == "too_few_rows"
    assert Manifest.load(job.folder.result).step == 2
    assert not job.folder.checkpoints.exists()


def test_evaluating_the_held_out_rows_repeats_the_verdict(tmp_path, judged):
    events = worker_jobs.evaluate(judged.folder.result, held_out_file(judged, tmp_path), tmp_path)

    result, verdict = events["finished"][0]["result"], verdict_of(judged)
    for side in ("base", "tuned"):
        expected = getattr(verdict, side).model_dump(exclude_none=True)
        assert {name: result[side][name] for name in expected} == pytest.approx(expected, rel=10 * CLOSE)
    assert len(answered_rows(tmp_path / "job")) == 12


def test_a_run_trained_further_is_judged_against_the_run_it_started_from(tmp_path, tiny_model, judged):
    # The same prompts are held out, and those that are trained now teach something else.
    held_out = {row.messages[-1]["content"] for row in answered_rows(judged.folder.path, limit=100)}
    rows = [row if row["prompt"] in held_out else row | {"completion": "No."} for row in COUNTING]
    job = Job(tmp_path, tiny_model, start=judged, rows=rows, holdout=0.25, verdict_answers=2).train()
    verdict, losses = verdict_of(job), held_out_losses(job)

    assert verdict.sentence.startswith("Worse than the run it started from: the loss rose from ")
    loss = verdict.since_start[0]
    assert (loss.base, loss.tuned) == pytest.approx((verdict_of(judged).tuned.loss, losses[4]), rel=CLOSE)
    assert verdict.base.loss == pytest.approx(verdict_of(judged).base.loss, rel=CLOSE)
    assert list(verdict.tables) == ["Earlier run", "Base"]

    (tmp_path / "scored").mkdir()
    file, options = held_out_file(job, tmp_path), {"answers": 0, "start": job.folder.start}
    events = worker_jobs.evaluate(job.folder.result, file, tmp_path / "scored", **options)
    scored = Verdict(**events["finished"][0]["result"])
    assert scored.headline == verdict.headline
    assert scored.since_start[0].base == pytest.approx(loss.base, rel=10 * CLOSE)


def test_evaluating_copies_of_trained_rows_warns(tmp_path, judged):
    copied = [{"question": row["prompt"].upper(), "answer": row["completion"]} for row in COUNTING]
    (tmp_path / "copy.jsonl").write_text("\n".join(map(json.dumps, copied)))
    trained_on = [TrainedRows(recipe=judged.recipe, table=judged.folder.path.parent / "table")]

    events = worker_jobs.evaluate(
        judged.folder.result, tmp_path / "copy.jsonl", tmp_path, answers=0, trained_on=trained_on
    )

    assert "the prompts of 36 of these 48 rows" in events["finished"][0]["result"]["warnings"][0]


def test_held_out_rows_do_not_count_as_trained_and_a_deleted_dataset_is_named(tmp_path, judged):
    import_file(held_out_file(judged, tmp_path), tmp_path / "table")

    def doubts(table, **changes):
        trained_on = [TrainedRows(recipe=judged.recipe.model_copy(update=changes), table=table)]
        return " ".join(doubts_about(tmp_path / "table", judged.recipe, trained_on))

    assert doubts(judged.folder.path.parent / "table") == ""
    assert "12 of these 12 rows" in doubts(judged.folder.path.parent / "table", holdout=0)
    assert "has been deleted" in doubts(None)


def test_evaluating_other_columns_names_them(tmp_path, judged):
    (tmp_path / "other.csv").write_text("colour,shape\nred,round\n")
    trained_on = [TrainedRows(recipe=judged.recipe, table=judged.folder.path.parent / "table")]

    events = worker_jobs.evaluate(
        judged.folder.result, tmp_path / "other.csv", tmp_path, trained_on=trained_on
    )

    (failure,) = events["failed"]
    assert failure["bad_input"]
    assert '"colour", "shape", and the run was trained on "prompt", "completion"' in failure["message"]
    assert "template" not in failure["message"]


def test_the_generator_writes_what_transformers_does(tiny_model):
    found = in_process(verdict_jobs.generate_three_ways, tiny_model, shared="plain")

    assert found["batched"] == found["alone"]
    assert found["stopping"] == [found["alone"][0][:3], *found["alone"][1:]]
    assert found["sampled"][0] == found["sampled"][1] != found["sampled"][2]
    assert found["untouched"]
