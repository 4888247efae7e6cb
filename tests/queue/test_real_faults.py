"""Faults under a real server and real workers, with the Hub out of reach."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import stand_ins
from small_disk import SmallDiskStudio
from stand_in_weights import TEARS
from studio_process import TUNELOFT, StudioProcess, end_workers, environment_for, wait_until, workers_of

from tuneloft.home import Home
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.service import runs
from tuneloft.store.backup import restore_backup, write_backup
from tuneloft.store.database import Store

STEPS, SECONDS = 80, 900
RECIPE = {"model": "someone/tiny", "max_steps": STEPS, "batch_size": 4, "holdout": 0, "checkpoint_steps": 10}


@pytest.fixture(scope="module")
def no_hub(tiny_model, tmp_path_factory):
    """The model is in the download cache, and the Hub's address refuses connections."""
    cache, commit = tmp_path_factory.mktemp("hub"), "a" * 40
    shutil.copytree(tiny_model, cache / "models--someone--tiny" / "snapshots" / commit)
    (cache / "models--someone--tiny" / "refs").mkdir()
    (cache / "models--someone--tiny" / "refs" / "main").write_text(commit)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {"HF_HUB_CACHE": str(cache), "HF_ENDPOINT": address, "NO_PROXY": "127.0.0.1"}


def start(studio, **changes):
    dataset = studio.client.post("/api/datasets", files={"file": ("doubles.csv", stand_ins.ROWS)}).json()[
        "id"
    ]
    return studio.client.post("/api/runs", json={**RECIPE, "dataset": dataset, **changes}).json()["id"]


def losses(studio, id):
    run = studio.wait_for_run(id, seconds=SECONDS)
    assert run["status"] == "finished", run["error"]
    metrics = studio.client.get(f"/api/runs/{id}/metrics").json()
    assert [row["step"] for row in metrics] == list(range(1, run["total_steps"] + 1))
    return [row["loss"] for row in metrics]


def export(studio, id):
    made = studio.client.post(f"/api/runs/{id}/exports", json={"format": "merged"}).raise_for_status().json()

    def ended():
        now = studio.client.get(f"/api/exports/{made['id']}").json()
        return now["ended_at"] and now["status"] in ("finished", "failed") and now

    return wait_until(ended, SECONDS)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_kills_change_no_loss_and_a_restored_run_repeats_them(tmp_path, no_hub):
    with StudioProcess(tmp_path / "home", environment=no_hub) as studio:
        id = start(studio)
        worker = studio.wait_for_run(id, lambda run: run["step"] > 0, SECONDS)["pid"]
        studio.kill()
        wait_until(lambda: (studio.home / "jobs" / id / "checkpoints" / "step-10").exists())
        os.kill(worker, signal.SIGSTOP)
        studio.start()
        assert studio.wait_for_run(id, lambda run: run["step"] >= 10)["pid"] == worker
        os.kill(worker, signal.SIGKILL)

        disturbed, run = losses(studio, id), studio.run(id)
        assert any("attempt 1 of 3" in note["text"] for note in run["notes"])
        assert any("Hub was not reached" in note["text"] for note in run["plan"]["notes"])
        assert workers_of(studio.home) == []
        write_backup(Store(Home(studio.home, studio.home / "jobs")), tmp_path / "backup.zip")
    shutil.rmtree(tmp_path / "home")

    with StudioProcess(tmp_path / "new", environment=no_hub) as studio:
        store = Store(Home(studio.home, studio.home / "jobs"))
        restore_backup(store, tmp_path / "backup.zip")
        again = runs.start_run(store, runs.clone_recipe(store, id))

        assert losses(studio, again.id) == pytest.approx(disturbed, rel=1e-5)
        assert export(studio, id)["verified"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_shared_home_and_a_power_cut_change_no_loss(tmp_path, no_hub):
    home = tmp_path / "home"
    with StudioProcess(home, environment=no_hub) as first, StudioProcess(home, environment=no_hub) as second:
        (tmp_path / "doubles.csv").write_text(stand_ins.ROWS)
        recipe = {**RECIPE, "dataset": str(tmp_path / "doubles.csv")}

        def click_start(server):
            return server.client.post("/api/runs", json=recipe, headers={"Idempotency-Key": "k"}).json()["id"]

        with ThreadPoolExecutor(4) as clicks:
            (id,) = set(clicks.map(click_start, [first, second] * 2))
        run = second.wait_for_run(id, lambda run: run["step"] > 20, SECONDS)
        os.kill(run["pid"], signal.SIGSTOP)
        for in_use in (f"runs/{id}", f"datasets/{run['dataset_id']}"):
            assert second.client.delete(f"/api/{in_use}").status_code == 409

        first.kill()
        second.kill()
        end_workers(home)
        folder = JobFolder(home / "jobs" / id)
        *_, whole, torn = folder.kept_steps()
        TEARS["cut short"](folder.checkpoint(torn) / "optimizer.pt")
        (folder.checkpoints / "step-10.bad").mkdir()
        half = folder.checkpoints / "unfinished" / f"checkpoint-{torn + 10}"
        half.mkdir(parents=True, exist_ok=True)
        (half / "adapter_model.safetensors").write_bytes(b"half")
        with (home / "jobs" / id / "events.jsonl").open("a") as events:
            events.write('{"kind": "metric", "st')
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
            with closing(sqlite3.connect(home / "tuneloft.db")) as database, database:
                database.execute("UPDATE run SET pid = ?", [stranger.pid])
            first.start()
            second.start()
            clone = [*TUNELOFT, "clone", id]
            subprocess.run(clone, env=environment_for(home, **no_hub), check=True, timeout=SECONDS)
            stranger.communicate(b"\n")

        (undisturbed,) = {run["id"] for run in first.client.get("/api/runs").json()} - {id}
        assert losses(second, id) == pytest.approx(losses(first, undisturbed), rel=1e-5)
        notes = " ".join(note["text"] for note in second.run(id)["notes"])
        assert f"goes back to the checkpoint of step {whole}." in notes
        assert stranger.returncode == 0
        assert workers_of(home) == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_full_disk_in_a_checkpoint_or_an_export_loses_nothing(tmp_path, no_hub):
    with SmallDiskStudio(tmp_path, 600, TUNELOFT, no_hub) as studio:
        id = start(studio, method="full", max_steps=40)
        worker = studio.wait_for_run(id, lambda run: run["step"] > 10, SECONDS)["pid"]
        os.kill(worker, signal.SIGSTOP)
        studio.leave_free(20)
        os.kill(worker, signal.SIGCONT)
        assert "is full. Free some space" in studio.wait_for_run(id, seconds=SECONDS)["error"]

        studio.make_room()
        studio.client.post(f"/api/runs/{id}/resume").raise_for_status()
        assert len(losses(studio, id)) == 40

        studio.leave_free(4)
        assert "Free some space" in export(studio, id)["error"]
        studio.make_room()
        assert export(studio, id)["verified"]
