import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import stand_ins
from studio_process import is_gone, wait_until

from tuneloft.errors import ConflictError, InputError, NotFoundError
from tuneloft.hardware.detect import training_device
from tuneloft.queue import devices, dispatcher
from tuneloft.queue.dispatcher import Dispatcher
from tuneloft.recipe import parse_recipe
from tuneloft.service import credentials, datasets, exports, records, runs
from tuneloft.store.tables import Export, Run


def change(queue, run, **columns):
    with queue.store.write() as session:
        session.get_one(Run, run.id).sqlmodel_update(columns)


def test_a_run_is_prepared_trained_and_recorded(queue):
    history = queue.history(queue.finished())

    assert [row["loss"] for row in history.metrics] == [1 / step for step in range(1, 7)]
    assert {row["step"]: row["held_out_loss"] for row in history.metrics if "held_out_loss" in row} == {
        3: 2 / 3,
        6: 2 / 6,
    }
    run = history.run
    assert (run.step, run.total_steps, run.method, run.pid) == (6, 6, "lora", None)
    assert (run.name, run.prepared.model.commit, run.engine["name"]) == ("model-doubles", "abc123", "stock")
    assert history.log == "Training from step 0\n"


def test_workers_get_the_hub_token_and_not_the_access_token(queue, monkeypatch):
    monkeypatch.setenv("TUNELOFT_TOKEN", "for-the-server")
    credentials.save_hub_token(queue.store, " hf_secret\n")

    folder = queue.store.folder(queue.finished()).path

    environment = json.loads((folder / "environment.json").read_text())
    assert environment["HF_TOKEN"] == "hf_secret"
    assert "TUNELOFT_TOKEN" not in environment
    assert "hf_secret" not in (folder / "job.json").read_text()


def test_jobs_take_turns_on_the_device_while_light_ones_go_on(queue):
    export = exports.start_export(queue.store, queue.finished({"hold_at": "export"}).id, "adapter")
    first, second = queue.start({"hold_at": 2}), queue.start()
    for run in (first, second):
        assert queue.until(run, lambda run: run.stage == "train").status == "queued"
    queue.release(export)
    queue.until_step(first, 2)

    preview = queue.until(runs.start_plan(queue.store, first.recipe))
    assert preview.prepared.audit.train_rows == 38
    assert queue.store.folder(preview).read_spec().device_busy
    assert queue.now(second).status == "queued"

    queue.release(first)
    assert queue.until(second).started_at >= queue.now(first).ended_at


def test_a_run_keeps_its_place_while_it_is_prepared_but_not_for_ever(queue, monkeypatch):
    slow, quick = queue.start({"hold_at": "prepare"}), queue.start()
    queue.until(quick, lambda run: run.stage == "train")
    queue.until(runs.start_plan(queue.store, quick.recipe))
    assert queue.now(quick).status == "queued"

    monkeypatch.setattr(devices, "TIME_TO_PREPARE", timedelta(0))
    assert queue.until(quick).status == "finished"
    assert queue.now(slow).progress == {"stage": "Tokenising", "done": 1, "total": 2}


def test_stop_and_resume_give_one_curve(queue):
    run = queue.until_step(queue.start({"hold_at": 4}), 4)
    assert runs.stop_run(queue.store, run.name).stopping
    with pytest.raises(ConflictError, match="still stopping"):
        runs.resume_run(queue.store, run.id)
    assert queue.until(run).status == "stopped"
    assert is_gone(run.pid)

    runs.resume_run(queue.store, run.id)
    assert queue.until(run).status == "finished"
    assert queue.steps(run) == [1, 2, 3, 4, 5, 6]
    assert len(queue.history(run).notes) == 1


@pytest.mark.parametrize("launched", [False, True])
def test_a_run_stopped_before_it_trains_can_be_resumed(queue, launched):
    run = queue.start({"hold_at": "prepare"})
    if launched:
        queue.until(run, lambda run: run.progress)
    runs.stop_run(queue.store, run.id)
    assert queue.until(run).status == "stopped"

    queue.release(run)
    runs.resume_run(queue.store, run.id)
    assert queue.until(run).status == "finished"


def test_a_worker_that_will_not_stop_is_killed_with_what_it_started(queue, monkeypatch):
    monkeypatch.setattr(dispatcher, "TIME_TO_CHECKPOINT", timedelta(0))
    run = queue.until_step(queue.start({"hold_at": 2, "deaf": True, "helper": True}), 2)
    helper = int((queue.store.folder(run).path / "helper").read_text())

    runs.stop_run(queue.store, run.id)

    assert queue.until(run).status == "stopped"
    wait_until(lambda: is_gone(run.pid) and is_gone(helper), 20)


def test_a_killed_worker_goes_on_from_its_checkpoint(queue):
    run = queue.until_step(queue.start({"hold_at": 4, "helper": True}, checkpoint_steps=3), 4)
    helper = int((queue.store.folder(run).path / "helper").read_text())
    os.kill(run.pid, signal.SIGKILL)
    wait_until(lambda: is_gone(run.pid), 20)
    with queue.store.folder(run).events.open("a") as events:
        events.write('{"kind": "metric", "st')
    queue.release(run)

    assert queue.until(run).status == "finished"
    history = queue.history(run)
    assert queue.steps(run) == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in history.evaluations] == [3, 6]
    assert "Training from step 3" in history.log
    assert "attempt 1 of 3" in history.notes[-1]["text"]
    assert is_gone(helper)


def test_a_worker_that_always_vanishes_fails_the_run(queue):
    run = queue.until(queue.start({"vanish_at": 2}))

    assert run.status == "failed"
    assert "4 times in a row" in run.error
    assert queue.steps(run) == [1, 2]


def test_a_reused_process_id_is_not_taken_for_the_worker(queue):
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    os.kill(run.pid, signal.SIGKILL)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        change(queue, run, pid=stranger.pid)
        runs.stop_run(queue.store, run.id)

        assert queue.until(run).status == "stopped"
        stranger.communicate(b"\n")
        assert stranger.returncode == 0


def test_a_worker_whose_pid_was_never_written_down_is_found_and_not_doubled(queue):
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    change(queue, run, pid=None, process_started=None)

    assert queue.until(run, lambda run: run.pid).pid == run.pid


def test_a_run_that_a_shutdown_stopped_goes_on_after_the_boot(queue):
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    change(queue, run, launched_at=run.launched_at - timedelta(days=3650))
    os.kill(run.pid, signal.SIGTERM)

    assert queue.until(run).status == "finished"


def test_only_one_dispatcher_launches(queue):
    queue.dispatcher.tick()
    run = queue.start()
    Dispatcher(queue.store).tick()

    assert queue.now(run).stage == "import"


def test_a_command_leaves_other_jobs_and_the_lock_alone(queue):
    other, ours = queue.start(), queue.start()
    server, queue.dispatcher = queue.dispatcher, Dispatcher(queue.store, only=[ours.id])

    assert queue.until(ours).status == "finished"
    assert (queue.now(other).status, queue.now(other).prepared) == ("queued", None)
    queue.dispatcher = server
    assert queue.until(other).status == "finished"


def test_a_double_start_makes_one_run(queue):
    with ThreadPoolExecutor(4) as pool:
        ids = {run.id for run in pool.map(lambda _: queue.start(key="form-1"), range(4))}

    assert [run.id for run in runs.list_runs(queue.store)] == list(ids)
    assert [folder.name for folder in queue.store.home.jobs.iterdir()] == list(ids)


def test_what_a_job_uses_cannot_be_deleted(queue):
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    with pytest.raises(ConflictError, match="Stop it"):
        runs.delete_run(queue.store, run.id)
    with pytest.raises(ConflictError, match=r"using doubles\.csv"):
        datasets.delete_dataset(queue.store, queue.dataset.id)
    queue.release(run)
    export = exports.start_export(queue.store, queue.until(run).id, "merged")
    with pytest.raises(ConflictError, match="being exported"):
        runs.delete_run(queue.store, run.id)

    queue.until(export)
    runs.delete_run(queue.store, run.id)
    datasets.delete_dataset(queue.store, queue.dataset.id)

    assert not list(queue.store.home.jobs.iterdir())
    with pytest.raises(NotFoundError):
        records.get(queue.store, Export, export.id)


def test_a_refused_recipe_fails_as_bad_input(queue):
    run = queue.until(queue.start({"refuse": "It cannot fit."}))

    assert (run.status, run.error, run.bad_input) == ("failed", "It cannot fit.", True)


def test_a_file_is_imported_once_and_a_clone_outlives_it(queue, rows_file, monkeypatch):
    monkeypatch.chdir(rows_file.parent)
    run = queue.until(runs.start_run(queue.store, parse_recipe(stand_ins.scripted("doubles.csv", epochs=2))))
    copy = rows_file.rename(rows_file.with_name("copy.csv"))

    assert run.recipe.dataset == str(rows_file)
    dataset = datasets.add_dataset(queue.store, str(copy))
    assert (dataset.id, dataset.table.rows) == (run.dataset_id, 40)
    clone = queue.until(runs.start_run(queue.store, runs.clone_recipe(queue.store, run.id, {"max_steps": 2})))
    assert (clone.name, clone.step, clone.recipe.epochs) == ("model-doubles-2", 2, None)


def test_a_bad_file_fails_its_run_until_it_is_put_right(queue, rows_file):
    rows_file.write_text("")
    run = queue.until(runs.start_run(queue.store, parse_recipe(stand_ins.scripted(rows_file))))
    assert run.bad_input
    assert "doubles.csv is empty" in run.error
    assert [dataset.id for dataset in datasets.list_datasets(queue.store)] == [queue.dataset.id]

    rows_file.write_text(stand_ins.ROWS)
    runs.resume_run(queue.store, run.id)
    assert queue.until(run).status == "finished"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.csv", "There is no file"),
        ("data/missing.jsonl", "There is no file"),
        ("~nobody-here/x", "There is no file"),
        ("a\0b", "There is no file"),
        ("x" * 4000, "There is no file"),
        ("sample:nothing", "Choose from"),
        ("ffffffffffff", "not in this studio"),
        ("/dev/null", "not a file"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_dataset_that_is_not_there_is_refused_at_once(store, source, message):
    with pytest.raises(InputError, match=message):
        datasets.add_dataset(store, source)


def test_training_further_starts_from_a_copy_of_the_result(queue):
    earlier = queue.finished()
    run = runs.start_run(queue.store, runs.further_recipe(queue.store, earlier.name))
    runs.delete_run(queue.store, earlier.id)

    assert (run.recipe.start_from, run.recipe.revision) == (earlier.id, "abc123")
    assert (queue.store.folder(run).start / "weights").stat().st_size == 100
    with pytest.raises(ConflictError, match="Only a finished run"):
        runs.further_recipe(queue.store, run.id)
    runs.stop_run(queue.store, run.id)
    runs.resume_run(queue.store, run.id)
    assert queue.until(run).status == "finished"


def test_estimates_learn_from_runs_on_the_same_device(queue):
    elsewhere, here = queue.finished(), queue.finished()
    here.prepared.plan.device.name = training_device().name
    change(queue, here, prepared=here.prepared)

    preview = queue.until(runs.start_plan(queue.store, elsewhere.recipe))

    assert queue.store.folder(preview).read_spec().past_slowdowns == [1.5]


def test_previews_are_reused_and_old_ones_tidied_away(queue, monkeypatch):
    monkeypatch.setattr(records, "KEPT", 2)
    recipes = [parse_recipe(stand_ins.scripted(queue.dataset.id, seed=seed)) for seed in range(3)]
    made = [queue.until(runs.start_plan(queue.store, recipe)) for recipe in recipes]

    assert runs.start_plan(queue.store, recipes[2]).id == made[2].id
    assert {folder.name for folder in queue.store.home.jobs.iterdir()} == {made[1].id, made[2].id}


def test_a_name_that_two_runs_have_is_not_guessed_at(queue):
    twins = [queue.start(name="twin"), queue.start(name="twin")]

    with pytest.raises(ConflictError, match=f"{twins[0].id}, {twins[1].id}"):
        runs.delete_run(queue.store, "twin")
