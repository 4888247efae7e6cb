"""Kubernetes: a TrainJob of Kubeflow Trainer, made and followed with the user's own kubectl."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from ...errors import InputError
from ...recipe import RecipeError
from ...recipe.cluster import Cluster, ClusterJob
from .scheduler import SECONDS_TO_CHECKPOINT, Scheduler, SchedulerError, output_of

TRAIN_JOBS = "trainjobs.trainer.kubeflow.org"
RUNTIMES = "clustertrainingruntimes.trainer.kubeflow.org"
DEFAULT_RUNTIME = "torch-distributed"
# A TrainJob makes a JobSet of the same name, which puts this label on its pods.
POD_LABEL = "jobset.sigs.k8s.io/jobset-name"
GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu"}
MEANINGS = {
    "context.* (does not exist|was not found)": "kubectl has no such context: check its name",
    "refused|Unable to connect": "kubectl reaches no cluster: see `kubectl cluster-info`, or name a context",
    "logged in|Unauthorized": "The cluster does not accept kubectl's credentials: sign in to it again",
    "Forbidden": "Your account needs the rights to create, get and delete TrainJobs, and to list pods, "
    "in this namespace",
    "have a resource type|no matches for kind": "The cluster lacks Kubeflow Trainer: have it installed",
}


class Kubernetes(Scheduler):
    title = "Kubernetes"
    programs = ("kubectl",)
    suffix = ".yaml"
    requeues = False
    meanings = MEANINGS

    @classmethod
    def check(cls, cluster: Cluster, jobs: Path) -> None:
        super().check(cluster, jobs)
        if not jobs.is_relative_to(str(cluster.mount_path)):
            problem = (
                f"Pods cannot see the job folders in {jobs}. "
                f"Start Tuneloft with TUNELOFT_JOBS set to a folder under {cluster.mount_path}."
            )
            raise RecipeError({"cluster": problem})

    @classmethod
    def check_model(cls, cluster: Cluster, model: Path) -> None:
        if not model.is_relative_to(str(cluster.mount_path)):
            raise InputError(
                f"Pods cannot see the model in {model}. Move it under {cluster.mount_path}, or start "
                "Tuneloft with HF_HOME set to a folder there."
            )

    @classmethod
    def check_access(cls, cluster: Cluster) -> None:
        def exists(kind: str, name: str) -> bool:
            command = _kubectl(cluster, "get", kind, name, "--ignore-not-found", "--output=name")
            return bool(output_of(command, MEANINGS).strip())

        exists(TRAIN_JOBS, "tuneloft")
        try:
            output_of(_kubectl(cluster, "auth", "can-i", "create", TRAIN_JOBS), MEANINGS)
        except SchedulerError:
            raise SchedulerError(f"{MEANINGS['Forbidden']}.") from None
        named = {
            "volume claim": ("persistentvolumeclaims", cluster.volume_claim),
            "runtime": (RUNTIMES, cluster.runtime or DEFAULT_RUNTIME),
            "secret": ("secrets", cluster.secret),
        }
        for title, (kind, name) in named.items():
            try:
                missing = name and not exists(kind, name)
            except SchedulerError:
                # A user who may train need not be allowed to look at these.
                continue
            if missing:
                raise SchedulerError(f"The cluster has no {title} {name}. Check its name, and the namespace.")

    def python(self) -> str:
        return "python"

    def text(self) -> str:
        self.check_model(self.cluster, self.prepared.model.path)
        cluster, minutes = self.cluster, self.cluster.time_limit_minutes
        node = {"name": "node", "template": {"spec": {"template": {"spec": self._pod()}}}}
        patch = {"template": {"spec": {"replicatedJobs": [node]}}}
        manifest = {
            "apiVersion": "trainer.kubeflow.org/v1alpha1",
            "kind": "TrainJob",
            "metadata": _given(name=self.name, namespace=cluster.namespace),
            "spec": _given(
                runtimeRef={"name": cluster.runtime or DEFAULT_RUNTIME},
                activeDeadlineSeconds=minutes * 60 if minutes else None,
                trainer=self._trainer(),
                runtimePatches=[{"manager": "tuneloft", "trainingRuntimeSpec": patch}],
            ),
        }
        return yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True)

    def _trainer(self) -> dict[str, Any]:
        cluster = self.cluster
        limits = _given(memory=f"{cluster.memory_gb}Gi" if cluster.memory_gb else None)
        if self.gpus:
            limits[cluster.gpu_resource or GPU_RESOURCES[self.prepared.plan.device.kind]] = str(self.gpus)
        # The image has no account for the user's number, and libraries ask for a name and a home.
        variables: list[Any] = [{"name": "USER", "value": "tuneloft"}, {"name": "HOME", "value": "/tmp"}]
        if cluster.secret:
            key = {"secretKeyRef": {"name": cluster.secret, "key": "WANDB_API_KEY"}}
            variables.append({"name": "WANDB_API_KEY", "valueFrom": key})
        return {
            "image": cluster.image,
            # Kubernetes would read $(NAME) as a variable.
            "command": ["bash", str(self.node_script).replace("$", "$$"), self.file.name],
            "numNodes": cluster.nodes,
            "numProcPerNode": self.recipe.processes,
            "resourcesPerNode": _given(requests={"cpu": str(self.cores)}, limits=limits or None),
            "env": variables,
        }

    def _pod(self) -> dict[str, Any]:
        mounts = [
            {"name": "shared", "mountPath": self.cluster.mount_path},
            {"name": "memory", "mountPath": "/dev/shm"},
        ]
        return {
            # The studio has to read and delete what the pods write.
            "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()},
            "terminationGracePeriodSeconds": SECONDS_TO_CHECKPOINT,
            "volumes": [
                {"name": "shared", "persistentVolumeClaim": {"claimName": self.cluster.volume_claim}},
                # NCCL needs more than a container's 64 MB.
                {"name": "memory", "emptyDir": {"medium": "Memory"}},
            ],
            "containers": [{"name": "node", "volumeMounts": mounts}],
        }

    def submit_command(self) -> list[str]:
        return _kubectl(self.cluster, "create", f"--filename={self.file}")

    def look(self) -> ClusterJob:
        # Pods first: their TrainJob's condition says why they have gone.
        listed = self.ask(
            _kubectl(self.cluster, "get", "pods", f"--selector={POD_LABEL}={self.name}", "--output=json")
        )
        found = self.ask(
            _kubectl(self.cluster, "get", TRAIN_JOBS, self.name, "--ignore-not-found", "--output=json")
        )
        pods = [pod["status"] for pod in json.loads(listed)["items"]]
        status = json.loads(found).get("status", {}) if found.strip() else None
        conditions = {
            one["type"]: one for one in (status or {}).get("conditions", []) if one["status"] == "True"
        }
        ending = conditions.get("Failed") or conditions.get("Complete")
        seen = ClusterJob(name=self.name, id=self.name, cancelled=status is None)
        # Pods outlast their TrainJob for as long as they take to save.
        if running := sum(pod.get("phase") == "Running" for pod in pods):
            seen.state, seen.detail = "running", f"Running ({running} of {self.cluster.nodes} pods)"
        elif status is None:
            seen.state, seen.detail = "ended", "deleted"
        elif ending:
            seen.state, seen.detail = "ended", f"{ending['type']} ({ending['reason']})"
        elif "Suspended" in conditions:
            seen.detail = "Suspended (waiting to be admitted)"
        elif pods and all(pod.get("phase") in ("Succeeded", "Failed") for pod in pods):
            # The controller has yet to notice. Taken for waiting, this would read as a pre-emption.
            seen.state, seen.detail = "running", "Ending"
        else:
            seen.detail = _why_pending(pods)
        return seen

    def cancel(self) -> None:
        self.ask(
            _kubectl(self.cluster, "delete", TRAIN_JOBS, self.name, "--ignore-not-found", "--wait=false")
        )


def _kubectl(cluster: Cluster, *words: str) -> list[str]:
    where = _given(context=cluster.context, namespace=cluster.namespace)
    return ["kubectl", *(f"--{name}={value}" for name, value in where.items()), *words]


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _why_pending(pods: list[dict[str, Any]]) -> str:
    for pod in pods:
        waiting = [container["state"].get("waiting") for container in pod.get("containerStatuses", [])]
        unmet = [condition for condition in pod.get("conditions", []) if condition["status"] == "False"]
        for cause in filter(None, [*waiting, *unmet]):
            if words := [cause[part] for part in ("reason", "message") if cause.get(part)]:
                return f"Pending ({': '.join(words)[:300]})"
    return "Pending"
