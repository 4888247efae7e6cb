"""Runs on a real Slurm with two nodes on loopback, followed through a real server."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import stand_ins
from cluster_studio import ClusterStudio
from studio_process import StudioProcess, wait_until

from tuneloft.queue.clusters.attendant import cluster_obstacle
from tuneloft.recipe.cluster import Cluster

LOCAL_SLURM = Path(__file__).parents[3] / "scripts" / "local-slurm"
needs_slurm = pytest.mark.skipif(
    not shutil.which("sbatch") and "TEST_TOOLS" not in os.environ, reason="needs slurm-wlm and munge"
)
pytestmark = [pytest.mark.slow, needs_slurm]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a Slurm command, and gives its output."""
    folder = tmp_path_factory.mktemp("slurm")

    def run(*command):
        environment = {**os.environ, "SLURM_CONF": run.conf}
        return subprocess.check_output(command, env=environment, cwd=folder, text=True).strip()

    run.conf = str(folder / "slurm.conf")
    with subprocess.Popen([LOCAL_SLURM, folder], stdout=subprocess.PIPE, text=True) as daemons:
        try:
            assert "ready" in daemons.stdout.readline()
            yield run
        finally:
            daemons.terminate()


@pytest.fixture(scope="module")
def studio(slurm, tmp_path_factory):
    home = tmp_path_factory.mktemp("studio") / "Ann's $HOME #1"
    habits = {"SQUEUE_PARTITION": "urgent", "SBATCH_JOB_NAME": "mine"}
    with ClusterStudio(home, {"target": "slurm"}, SLURM_CONF=slurm.conf, **habits) as studio:
        yield studio


def take_the_cluster(slurm):
    return slurm("sbatch", "--parsable", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep 600")


def test_two_nodes_train_one_run_with_what_the_recipe_asks_for(studio):
    studio.client.put("/api/hub-token", json={"token": "hf_secret"}).raise_for_status()
    id = studio.start_run(nodes=2, card="h100", partition="main", time_limit_minutes=90, memory_gb=1)

    with studio.client.stream("GET", f"/api/runs/{id}/events") as stream:
        events = stream.read().decode()

    assert studio.has_one_whole_curve(id)
    assert events.count("event: metric") == 6
    first, second = studio.seen_by(id), studio.seen_by(id, "rank-1.json")
    assert (first["SLURMD_NODENAME"], second["SLURMD_NODENAME"]) == ("node1", "node2")
    assert (second["WORLD_SIZE"], second["LOCAL_RANK"], second["MASTER_ADDR"]) == ("2", "0", "127.0.0.1")
    assert (first["SLURM_GPUS_ON_NODE"], first["SLURM_CPUS_PER_TASK"]) == ("1", "4")
    assert (first["CUDA_VISIBLE_DEVICES"], first["HF_TOKEN"]) == ("0", "hf_secret")
    assert not {"UNSLOTH_FORCE_CPU", "TUNELOFT_TOKEN"} & set(first)
    assert "hf_secret" not in (studio.folder(id) / "node.sh").read_text()


def test_stop_cancels_a_waiting_job_and_checkpoints_a_running_one(studio, slurm):
    other = take_the_cluster(slurm)
    id = studio.start_run({"hold_at": 2})
    run = studio.cluster_says(id, "PENDING (")
    assert (run["status"], run["cards"]) == ("queued", None)
    studio.ask(id, "stop")
    assert studio.ended(id)["status"] == "stopped"
    assert slurm("squeue", "-h", "-t", "all", "-j", run["cluster_job"]["id"], "-o", "%T") == "CANCELLED"

    slurm("scancel", other)
    studio.ask(id, "resume")
    studio.at_step(id, 2)
    studio.ask(id, "stop")
    assert studio.ended(id)["status"] == "stopped"
    assert (studio.folder(id) / "checkpoint").read_text() == "2"
    assert slurm("squeue", "-h") == ""


def test_the_time_limit_checkpoints_and_requeues_with_no_server(studio, slurm):
    id = studio.start_run({"hold_at": 3}, time_limit_minutes=60)
    job = studio.at_step(id, 3)["cluster_job"]["id"]
    studio.kill()

    # What `--signal=B:USR1@300` sends five minutes before the limit.
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: "Training from step 3" in (studio.folder(id) / "worker.log").read_text(), 90)
    studio.start()

    assert studio.has_one_whole_curve(id)
    assert studio.run(id)["cluster_job"]["id"] == job


def test_a_pre_empted_run_waits_and_goes_on(studio, slurm):
    id = studio.start_run({"hold_at": 4})
    studio.at_step(id, 4)

    other = take_the_cluster(slurm)
    run = studio.cluster_says(id, "PENDING")
    slurm("scancel", other)

    assert run["status"] == "queued"
    assert "taken its nodes back" in run["notes"][-1]["text"]
    assert studio.has_one_whole_curve(id)
    assert "Training from step 4" in (studio.folder(id) / "worker.log").read_text()


def test_a_job_cancelled_on_the_cluster_is_not_submitted_again(studio, slurm):
    id = studio.start_run({"hold_at": 2})
    slurm("scancel", studio.at_step(id, 2)["cluster_job"]["id"])

    run = studio.ended(id)

    assert run["status"] == "stopped"
    assert "ended on the cluster (CANCELLED" in run["notes"][-1]["text"]


def test_a_refusal_is_shown_in_slurms_words(studio):
    run = studio.ended(studio.start_run(partition="nowhere"))

    assert "Slurm did not take the job" in run["error"]
    assert "invalid partition specified: nowhere" in run["error"]


def test_a_script_submitted_by_hand_is_followed_unless_it_was_withdrawn(studio, slurm):
    id = studio.start_run(by_hand=True)
    studio.cluster_says(id, "by hand")
    script = wait_until(lambda: next(studio.folder(id).glob("*.sbatch"), None))
    late = slurm("sbatch", "--parsable", "--hold", script)
    studio.ask(id, "stop")
    assert studio.ended(id)["status"] == "stopped"
    slurm("scontrol", "release", late)
    wait_until(lambda: "withdrawn" in (studio.folder(id) / "worker.log").read_text(), 60)
    assert not (studio.folder(id) / "environment.json").exists()

    studio.ask(id, "resume")
    slurm("sbatch", wait_until(lambda: next(studio.folder(id).glob("*.sbatch"), None)))
    assert studio.has_one_whole_curve(id)


@pytest.mark.timeout(1800)
def test_slurms_own_clock_requeues_a_run_turn_after_turn(studio):
    id = studio.start_run({"seconds": 25}, time_limit_minutes=2)

    run = studio.wait_for_run(id, seconds=600)

    assert studio.has_one_whole_curve(id)
    assert (studio.folder(id) / "worker.log").read_text().count("Training from step") > 1
    assert not any("attempt" in note["text"] for note in run["notes"])


@pytest.mark.timeout(1800)
def test_real_workers_on_two_nodes_are_requeued_and_match_one_process(slurm, tiny_model, tmp_path):
    (tmp_path / "doubles.csv").write_text(stand_ins.ROWS)
    recipe = {
        "model": str(tiny_model),
        "dataset": str(tmp_path / "doubles.csv"),
        "max_steps": 60,
        "batch_size": 4,
    }
    with StudioProcess(tmp_path / "home", environment={"SLURM_CONF": slurm.conf}) as studio:

        def losses(id):
            assert studio.wait_for_run(id, seconds=900)["verdict"], studio.run(id)["error"]
            return [row["loss"] for row in studio.client.get(f"/api/runs/{id}/metrics").json()]

        cluster = {"target": "slurm", "nodes": 2, "card": "cpu"}
        id = studio.client.post("/api/runs", json={**recipe, "cluster": cluster}).json()["id"]
        job = studio.wait_for_run(id, lambda run: run["step"], 900)["cluster_job"]["id"]
        slurm("scancel", "--batch", "--signal=USR1", job)

        on_two_nodes = losses(id)
        assert "Restarts=1" in slurm("scontrol", "show", "job", job)
        alone = losses(studio.client.post("/api/runs", json=recipe).json()["id"])
        assert on_two_nodes == pytest.approx(alone, abs=1e-3)


def test_what_slurm_would_refuse_is_known_beforehand(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.conf)
    queued = slurm("squeue", "--noheader", "--states=all", "--format=%i")

    def obstacle(**settings):
        return cluster_obstacle(Cluster(target="slurm", **settings), tmp_path)

    assert obstacle(partition="main", nodes=2) is None
    assert obstacle(partition="nowhere").startswith("Slurm has no such partition")
    assert "node" in obstacle(nodes=3).lower()
    assert set(slurm("squeue", "--noheader", "--states=all", "--format=%i").split()) <= set(queued.split())
