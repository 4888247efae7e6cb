"""What can go wrong around a real server. `test_real_faults.py` has the same with real workers."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_ins
import yaml
from small_disk import SmallDiskStudio
from studio_process import StudioProcess, end_workers, environment_for, wait_until, workers_of


def upload(studio, rows=stand_ins.ROWS):
    return studio.client.post("/api/datasets", files={"file": ("doubles.csv", rows)})


def start(studio, script=None, **settings):
    recipe = stand_ins.scripted(upload(studio).json()["id"], script, **settings)
    return studio.client.post("/api/runs", json=recipe).raise_for_status().json()["id"]


def at_step(studio, id, step):
    return studio.wait_for_run(id, lambda run: run["step"] == step)


def finished_steps(studio, id):
    assert studio.wait_for_run(id)["status"] == "finished"
    return [row["step"] for row in studio.client.get(f"/api/runs/{id}/metrics").json()]


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    with StudioProcess(tmp_path_factory.mktemp("home"), command=stand_ins.COMMAND) as studio:
        yield studio
        assert workers_of(studio.home) == []


def test_a_power_cut_that_takes_the_end_off_files_loses_no_step(studio):
    id = start(studio, {"hold_at": 5, "helper": True}, checkpoint_steps=3)
    at_step(studio, id, 5)
    folder = studio.home / "jobs" / id

    studio.kill()
    end_workers(studio.home)
    os.truncate(folder / "events.jsonl", 30)
    os.truncate(folder / "worker.log", 0)
    (folder / "go").touch()
    studio.start()

    assert finished_steps(studio, id) == [1, 2, 3, 4, 5, 6]
    assert len(studio.run(id)["notes"]) == 2


@pytest.mark.slow
def test_two_servers_and_a_command_share_a_home(studio, tmp_path):
    id = start(studio, {"hold_at": 2})
    with StudioProcess(studio.home, command=stand_ins.COMMAND) as second:
        worker = at_step(second, id, 2)["pid"]
        recipe = stand_ins.scripted(studio.run(id)["dataset_id"])
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        train = [*stand_ins.COMMAND, "train", tmp_path / "recipe.yaml"]
        command = subprocess.Popen(train, env=environment_for(studio.home))

        def click_start(server):
            headers = {"Idempotency-Key": "one-click"}
            return server.client.post("/api/runs", json=recipe, headers=headers).json()["id"]

        with ThreadPoolExecutor(4) as clicks:
            (clicked,) = set(clicks.map(click_start, [studio, second] * 2))
        studio.kill()
        assert second.run(id)["pid"] == worker
        (studio.home / "jobs" / id / "go").touch()

        assert finished_steps(second, id) == finished_steps(second, clicked) == [1, 2, 3, 4, 5, 6]
        assert command.wait(120) == 0
        assert (studio.home / "jobs" / id / "worker.log").read_text().count("Training from") == 1
    studio.start()


def test_what_a_job_uses_is_not_deleted(studio):
    id = start(studio, {"hold_at": 2})
    dataset = at_step(studio, id, 2)["dataset_id"]

    refused = [studio.client.delete(f"/api/{what}") for what in (f"runs/{id}", f"datasets/{dataset}")]
    (studio.home / "jobs" / id / "go").touch()

    assert [response.status_code for response in refused] == [409, 409]
    assert finished_steps(studio, id) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    with SmallDiskStudio(tmp_path, 64, stand_ins.COMMAND) as studio:
        studio.leave_free(6)
        refused = upload(studio, stand_ins.ROWS * 10_000)
        assert refused.status_code == 507 and "is full" in refused.text
        assert not list(studio.disk.glob("jobs/upload-*"))

        id = start(studio, {"save_at": 4, "bytes": 8 * 2**20}, checkpoint_steps=3)
        assert "is full. Free some space and resume" in studio.wait_for_run(id)["error"]
        studio.make_room()
        studio.client.post(f"/api/runs/{id}/resume").raise_for_status()
        assert finished_steps(studio, id) == [1, 2, 3, 4, 5, 6]

        # Not even the database can be written.
        id = start(studio, {"hold_at": 2}, max_steps=3000)
        at_step(studio, id, 2)
        studio.leave_free(0)
        (studio.disk / "jobs" / id / "go").touch()
        wait_until(lambda: not workers_of(tmp_path))
        assert studio.client.get("/").status_code == 200
        studio.make_room()
        if studio.wait_for_run(id)["status"] == "failed":
            assert "is full" in studio.run(id)["error"]
            studio.client.post(f"/api/runs/{id}/resume").raise_for_status()
        assert finished_steps(studio, id) == list(range(1, 3001))
