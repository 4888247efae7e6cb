"""The command line, with stand-in workers. `test_end_to_end.py` uses real ones."""

import json
import re
import signal
import socket
import subprocess

import pytest
import stand_ins
from studio_process import environment_for, wait_until

from tuneloft.cli.progress import describe_step
from tuneloft.queue.dispatcher import Dispatcher
from tuneloft.service import runs


def test_train_prints_the_run_as_one_document(tuneloft, recipe, rows_file):
    status, out, err = tuneloft("train", recipe(dataset=rows_file.name), "--json")

    run = json.loads(out)
    assert (status, run["status"], run["engine"]["name"]) == (0, "finished", "stock")
    assert [row["step"] for row in run["metrics"]] == [1, 2, 3, 4, 5, 6]
    assert run["metrics"][2]["held_out_loss"] == run["evaluations"][0]["loss"]
    assert run["plan"]["execution"]["method"] == "lora"
    assert "A note from the worker." in err
    assert "Engine: stock. A stand-in." in err


def test_runs_are_listed_shown_cloned_and_deleted(tuneloft, recipe):
    name = "[bold]red\x1b[31m"
    tuneloft("train", recipe(name=name))

    assert r"[bold]red\x1b[31m" in tuneloft("runs")[1]
    assert "model: some/model" in tuneloft("show", name)[1]
    assert json.loads(tuneloft("clone", name, "--set", "max_steps=2", "--json")[1])["step"] == 2
    further = json.loads(tuneloft("further", name, "--set", "prompt={question}", "--json")[1])
    assert further["recipe"]["prompt"] == "{question}"
    assert tuneloft("delete", name)[0] == 0
    assert len(json.loads(tuneloft("runs", "--json")[1])) == 2


def test_plan_shows_the_cost_and_starts_nothing(tuneloft, recipe):
    status, out, _ = tuneloft("plan", recipe())

    assert status == 0
    for expected in (
        "38 to train on",
        r"Weights +512 MiB +####",
        r"lora \(chosen\) +768 MiB +yes",
        "is small",
    ):
        assert re.search(expected, out)
    assert json.loads(tuneloft("plan", recipe(), "--json")[1])["audit"]["train_rows"] == 38
    assert json.loads(tuneloft("runs", "--json")[1]) == []


def test_export_writes_only_what_passed_and_overwrites_nothing(tuneloft, recipe, tmp_path):
    tuneloft("train", recipe())
    tuneloft("train", recipe({"broken": True}, name="broken"))

    status, out, _ = tuneloft("export", "first", "--format", "merged", "--out", tmp_path / "good", "--json")
    assert (status, json.loads(out)["verified"]) == (0, True)
    assert (tmp_path / "good" / "tokenizer" / "empty").is_file()

    status, out, err = tuneloft("export", "broken", "--format", "merged", "--out", tmp_path / "bad", "--json")
    assert (status, json.loads(out)["verified"]) == (1, False)
    assert "They differ" in err
    assert not (tmp_path / "bad").exists()

    status, _, err = tuneloft("export", "first", "--format", "adapter", "--out", tmp_path / "good")
    assert (status, "already holds files" in err) == (2, True)


def test_data_show_gives_every_row(tuneloft, rows_file):
    document = json.loads(tuneloft("data", "show", rows_file, "--json")[1])
    _, out, _ = tuneloft("data", "show", rows_file, "--prompt", "Q: {question}", "--answer", "{answer}")

    assert (len(document["examples"]), document["skipped"]) == (40, [])
    assert "user: Q: What is 0 doubled?" in out


def test_bad_input_exits_with_2_and_one_message(tuneloft, recipe, rows_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        results = {
            "Cannot read the recipe": tuneloft("train", "missing.yaml", "--json"),
            "Did you mean epochs?": tuneloft("train", recipe(epoch=1), "--json"),
            "There is no file": tuneloft("plan", recipe(dataset="missing.csv"), "--json"),
            "It cannot fit.": tuneloft("train", recipe({"refuse": "It cannot fit."}), "--json"),
            "No run has": tuneloft("resume", "nothing"),
            "has no value": tuneloft("clone", "first", "--set", "epochs"),
            "Only a finished run": tuneloft("export", "first", "--format", "merged", "--out", "unused"),
            "question": tuneloft("data", "show", rows_file, "--prompt", "{qestion}", "--answer", "{answer}"),
            "is taken": tuneloft("serve", "--no-browser", "--port", taken.getsockname()[1]),
        }

    for message, (status, out, err) in results.items():
        assert (status, out) == (2, ""), message
        assert message in err
        assert len(err.splitlines()) == 1


def test_a_failure_that_is_not_the_inputs_exits_with_1(tuneloft, recipe):
    status, out, err = tuneloft("train", recipe({"vanish_at": 1}), "--json")

    assert (status, json.loads(out)["status"]) == (1, "failed")
    assert "worker.log" in err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_run_outlasts_its_terminal(tuneloft, recipe, queue, ending):
    command = [*stand_ins.COMMAND, "train", recipe({"hold_at": 3})]
    with subprocess.Popen(
        command, env=environment_for(queue.store.home.root), stderr=subprocess.PIPE
    ) as train:
        wait_until(lambda: [run for run in runs.list_runs(queue.store) if run.step == 3])
        # Another command is not held up meanwhile.
        assert tuneloft("plan", recipe())[0] == 0
        train.send_signal(ending)
        err = train.communicate()[1]
    if ending == signal.SIGINT:
        assert (train.returncode, b"Stopped at step 3" in err) == (1, True)
    else:
        assert "stopped, step 3 of 6" in tuneloft("stop", "first")[1]

    assert [row["step"] for row in json.loads(tuneloft("resume", "first", "--json")[1])["metrics"]] == [
        *range(1, 7)
    ]


def test_train_works_beside_a_server(tuneloft, recipe, stand_in_studio, monkeypatch):
    monkeypatch.setenv("TUNELOFT_HOME", str(stand_in_studio.home))

    run = json.loads(tuneloft("train", recipe(dataset=stand_in_studio.dataset), "--json")[1])

    assert stand_in_studio.run(run["id"])["status"] == "finished"


def test_data_show_says_how_it_read_the_file_and_takes_a_task(tuneloft, tmp_path):
    (tmp_path / "old.csv").write_text(
        "question\nWhere is the café?\nWhat does crème brûlée cost?\n", "cp1252"
    )

    status, out, err = tuneloft("data", "show", tmp_path / "old.csv", "--task", "grpo", "--json")

    assert (status, json.loads(out)["examples"][0]["messages"][0]["content"]) == (0, "Where is the café?")
    assert "1252" in err


def test_a_backup_brings_back_what_storage_freed(tuneloft, recipe, rows_file, tmp_path):
    run = json.loads(tuneloft("train", recipe(dataset=rows_file.name), "--json")[1])["id"]
    assert "Runs: 1." in tuneloft("backup", tmp_path / "all.zip")[1]
    assert f"run:{run}" in tuneloft("storage")[1]

    left = json.loads(tuneloft("storage", "--free", f"run:{run}", "--json")[1])["items"]

    assert [item for item in left if item["run_id"]] == []
    assert json.loads(tuneloft("restore", tmp_path / "all.zip", "--json")[1])["runs"] == 1
    assert "finished, step 6 of 6" in tuneloft("show", "first")[1]
    for arguments in (("restore", rows_file), ("storage", "--free", "nothing"), ("submission", "first")):
        assert tuneloft(*arguments)[:2] == (2, "")


def test_hardware_names_the_job_on_each_device(tuneloft, queue):
    assert re.search(r"cpu .* of .* Idle", tuneloft("hardware")[1])
    queue.dispatcher = Dispatcher(queue.store)
    queue.until_step(queue.start({"hold_at": 1}, name="busy"), 1)

    assert "busy (train)" in tuneloft("hardware")[1]


def test_a_cluster_runs_script_is_printed(tuneloft, queue):
    queue.dispatcher = Dispatcher(queue.store)
    run = queue.start(cluster={"target": "slurm", "by_hand": True, "card": "cpu"})
    queue.until(run, lambda run: run.cluster_job)

    status, out, err = tuneloft("submission", run.id)

    assert (status, out[:2], "#SBATCH" in out, "sbatch " in err) == (0, "#!", True, True)


def test_progress_shows_the_figures_that_suit_the_task():
    assert describe_step({"loss": 2, "tokens_per_second": 1500}) == "loss 2.0000, 1,500 tokens/s"
    assert describe_step({"loss": 0, "reward": 1.5, "completion_length": 80}) == "reward 1.500, length 80"
    dpo = {"loss": 0.5, "reward_margin": 0.25, "reward_accuracy": 0.75}
    assert describe_step(dpo) == "loss 0.5000, margin 0.250, accuracy 75%"
