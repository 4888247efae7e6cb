"""TrainJobs: checked against Kubeflow's schema, and run by a stand-in for the cluster."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from cluster_studio import ClusterStudio
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

from tuneloft.jobs.clusters.submission import submission_of
from tuneloft.settings import Home
from tuneloft.store.database import Store

STAND_IN = Path(__file__).with_name("stand_in_kubectl.py")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    command = shlex.join([sys.executable, "-I", str(STAND_IN)])
    (folder / "kubectl").write_text(f'#!/bin/sh\nSTAND_IN_CLUSTER={folder} exec {command} "$@"\n')
    (folder / "kubectl").chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def studio(cluster, tmp_path_factory):
    volume = tmp_path_factory.mktemp("volume")
    needed = {"image": "example.com/tuneloft:cuda", "volume_claim": "shared", "mount_path": str(volume)}
    settings = {"target": "kubernetes", "namespace": "lab", **needed}
    with ClusterStudio(volume / "home $(HOME)", settings, PATH=f"{cluster}:{os.environ['PATH']}") as studio:
        yield studio


def train_jobs(cluster, id):
    return [json.loads(file.read_text()) for file in cluster.glob(f"lab.tuneloft-{id}-*.json")]


@pytest.mark.parametrize(("card", "resource"), [("h100", "nvidia.com/gpu"), ("mi300x", "amd.com/gpu")])
def test_the_manifest_fits_kubeflows_schema(studio, cluster, card, resource):
    sizes = {"nodes": 4, "processes": 8, "memory_gb": 512, "time_limit_minutes": 60}
    id = studio.start_run(by_hand=True, card=card, secret="wandb", context="admin@lab", **sizes)
    studio.cluster_says(id, "by hand")

    submission = submission_of(Store(Home(studio.home, studio.home / "jobs")), id)
    studio.ask(id, "stop")

    manifest = yaml.safe_load(submission.text)
    # The models drop what the schema lacks, so a misspelt field would not come back.
    assert TrainerV1alpha1TrainJob.from_dict(manifest).to_dict() == manifest
    trainer = manifest["spec"]["trainer"]
    assert (trainer["numNodes"], trainer["numProcPerNode"]) == (4, 8)
    assert trainer["resourcesPerNode"] == {
        "requests": {"cpu": "32"},
        "limits": {"memory": "512Gi", resource: "8"},
    }
    assert "claimName: shared" in submission.text
    assert submission.command.startswith("kubectl --context=admin@lab --namespace=lab create ")
    assert studio.ended(id)["status"] == "stopped"
    assert train_jobs(cluster, id) == []


def test_two_pods_wait_train_one_run_and_are_cleared_away(studio, cluster):
    (cluster / "full").touch()
    id = studio.start_run(nodes=2)
    assert studio.cluster_says(id, "Unschedulable: Insufficient nvidia.com/gpu")["status"] == "queued"
    (cluster / "full").unlink()

    assert studio.has_one_whole_curve(id)
    second = studio.seen_by(id, "rank-1.json")
    assert (second["WORLD_SIZE"], second["GROUP_RANK"]) == ("2", "1")
    assert [job["deleted"] for job in train_jobs(cluster, id)] == [True]


def test_an_outage_and_the_deadline_lose_nothing(studio, cluster):
    id = studio.start_run({"hold_at": 4}, time_limit_minutes=60)
    studio.at_step(id, 4)
    (cluster / "unreachable").touch()
    assert studio.cluster_says(id, "cannot be reached")["status"] == "running"
    assert "did not take the job: The connection" in studio.ended(studio.start_run())["error"]

    (cluster / "unreachable").unlink()
    (cluster / "deadline").touch()

    assert studio.has_one_whole_curve(id)
    assert "Failed (DeadlineExceeded)" in studio.run(id)["notes"][-1]["text"]
    assert "Training from step 4" in (studio.folder(id) / "worker.log").read_text()
    assert [job["deleted"] for job in train_jobs(cluster, id)] == [True, True]


@pytest.mark.parametrize("by", ["the studio", "kubectl"])
def test_a_cancelled_job_checkpoints_and_stays_stopped(studio, cluster, by):
    id = studio.start_run({"hold_at": 2})
    name = studio.at_step(id, 2)["cluster_job"]["name"]

    if by == "kubectl":
        delete = ["--namespace=lab", "delete", "trainjobs.trainer.kubeflow.org", name]
        subprocess.run([cluster / "kubectl", *delete], check=True)
    else:
        studio.ask(id, "stop")

    assert studio.ended(id)["status"] == "stopped"
    assert (studio.folder(id) / "checkpoint").read_text() == "2"
    assert [job["deleted"] for job in train_jobs(cluster, id)] == [True]


def test_a_job_that_keeps_dying_fails_its_run(studio):
    run = studio.ended(studio.start_run({"vanish_at": 2}))

    assert run["status"] == "failed"
    assert "4 times in a row" in run["error"] and "at the same paths" in run["error"]


def test_what_pods_could_not_see_is_refused(studio):
    refused = studio.post_run(mount_path="/mnt/elsewhere")
    failed = studio.ended(studio.start_run({"model_in": "/models/some"}))

    assert refused.status_code in (400, 422) and "TUNELOFT_JOBS" in refused.text
    assert "Pods cannot see the model in /models/some" in failed["error"]
