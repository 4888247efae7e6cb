"""TrainJobs, made, followed and deleted with the real kubectl on a real API server."""

import pytest
import yaml
from cluster_studio import ClusterStudio
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob
from local_kubernetes import controlled, local_kubernetes

from tuneloft.home import Home
from tuneloft.queue.clusters.attendant import cluster_obstacle
from tuneloft.recipe.cluster import Cluster
from tuneloft.service.runs import submission_of
from tuneloft.store.database import Store

pytestmark = pytest.mark.slow
SETTINGS = {
    "target": "kubernetes",
    "namespace": "lab",
    "image": "example.com/tuneloft:cuda",
    "volume_claim": "shared",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with local_kubernetes(tmp_path_factory.mktemp("cluster")) as cluster, controlled(cluster):
        cluster.install_kubeflow()
        yield cluster


@pytest.fixture(scope="module")
def studio(cluster, tmp_path_factory):
    volume = tmp_path_factory.mktemp("volume")
    settings = {**SETTINGS, "mount_path": str(volume)}
    with ClusterStudio(volume / "home $(HOME)", settings, **cluster.environment) as studio:
        yield studio


@pytest.fixture
def obstacle(tmp_path, monkeypatch):
    def find(cluster, model=tmp_path, **settings):
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        return cluster_obstacle(
            Cluster(**{**SETTINGS, "mount_path": str(tmp_path), **settings}), tmp_path, model
        )

    return find


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context": "misspelt"}, "kubectl has no such context"),
        ({"context": "expired"}, "does not accept kubectl's credentials"),
        ({"context": "watcher"}, "needs the rights to create"),
        ({"namespace": "another"}, "needs the rights to create"),
        ({"context": "admin", "volume_claim": "misspelt"}, "has no volume claim misspelt"),
        ({"context": "admin", "runtime": "misspelt"}, "has no runtime misspelt"),
        ({"context": "admin", "secret": "misspelt"}, "has no secret misspelt"),
        ({"mount_path": "/mnt/elsewhere"}, "Pods cannot see the job folders"),
    ],
)
def test_what_would_keep_a_run_from_starting_is_known_beforehand(cluster, obstacle, settings, cause):
    assert cause in obstacle(cluster, **settings)


def test_a_cluster_that_is_ready_has_no_obstacle_but_a_model_outside_the_mount(cluster, obstacle, tmp_path):
    assert obstacle(cluster) is obstacle(cluster, context="admin") is None
    assert "Pods cannot see the model" in obstacle(cluster, model=tmp_path.parent)


def test_a_cluster_without_kubeflow_and_no_cluster_at_all_are_named(obstacle, tmp_path):
    with local_kubernetes(tmp_path) as bare:
        assert "lacks Kubeflow Trainer" in obstacle(bare)
        bare.set_reachable(False)
        said = obstacle(bare)

    assert said.startswith("kubectl reaches no cluster") and "memcache" not in said
    assert obstacle(bare, by_hand=True) is None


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
    cluster.kubectl("create", "--dry-run=server", "--filename=-", given=submission.text)
    trainer = manifest["spec"]["trainer"]
    assert (trainer["numNodes"], trainer["numProcPerNode"]) == (4, 8)
    assert trainer["resourcesPerNode"] == {
        "requests": {"cpu": "32"},
        "limits": {"memory": "512Gi", resource: "8"},
    }
    assert "claimName: shared" in submission.text
    assert submission.command.startswith("kubectl --context=admin@lab --namespace=lab create ")
    assert studio.ended(id)["status"] == "stopped"
    assert cluster.turns_of(id) == []


def test_two_pods_wait_train_one_run_and_are_cleared_away(studio, cluster):
    cluster.full = True
    id = studio.start_run(nodes=2)
    assert studio.cluster_says(id, "Unschedulable: Insufficient nvidia.com/gpu")["status"] == "queued"
    cluster.full = False

    assert studio.has_one_whole_curve(id)
    assert not any("taken its nodes back" in note["text"] for note in studio.run(id)["notes"])
    second = studio.seen_by(id, "rank-1.json")
    assert (second["WORLD_SIZE"], second["GROUP_RANK"]) == ("2", "1")
    assert cluster.turns_of(id) == [False]


def test_an_outage_and_the_deadline_lose_nothing(studio, cluster):
    id = studio.start_run({"hold_at": 4}, time_limit_minutes=60)
    studio.at_step(id, 4)
    cluster.set_reachable(False)
    assert studio.cluster_says(id, "cannot be reached")["status"] == "running"
    assert "did not take the job: kubectl reaches no cluster" in studio.ended(studio.start_run())["error"]

    cluster.set_reachable(True)
    cluster.deadline = True

    assert studio.has_one_whole_curve(id)
    assert "Failed (DeadlineExceeded)" in studio.run(id)["notes"][-1]["text"]
    assert "Training from step 4" in (studio.folder(id) / "worker.log").read_text()
    assert cluster.turns_of(id) == [False, False]


@pytest.mark.parametrize("by", ["the studio", "kubectl"])
def test_a_cancelled_job_checkpoints_and_stays_stopped(studio, cluster, by):
    id = studio.start_run({"hold_at": 2})
    name = studio.at_step(id, 2)["cluster_job"]["name"]

    if by == "kubectl":
        cluster.kubectl("delete", "trainjob", name)
    else:
        studio.ask(id, "stop")

    assert studio.ended(id)["status"] == "stopped"
    assert (studio.folder(id) / "checkpoint").read_text() == "2"
    assert cluster.turns_of(id) == [False]


def test_a_job_that_keeps_dying_fails_its_run(studio):
    run = studio.ended(studio.start_run({"vanish_at": 2}))

    assert run["status"] == "failed"
    assert "4 times in a row" in run["error"] and "at the same paths" in run["error"]


def test_what_pods_could_not_see_is_refused(studio):
    refused = studio.post_run(mount_path="/mnt/elsewhere")
    failed = studio.ended(studio.start_run({"model_in": "/models/some"}))

    assert refused.status_code in (400, 422) and "TUNELOFT_JOBS" in refused.text
    assert "Pods cannot see the model in /models/some" in failed["error"]
