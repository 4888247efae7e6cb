"""Kubernetes: a TrainJob of Kubeflow Trainer, made and followed with the user's own kubectl."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from ...cluster import Cluster, ClusterJob
from ...errors import InputError
from ...recipe import RecipeError
from .scheduler import SECONDS_TO_CHECKPOINT, Scheduler

TRAIN_JOBS = "trainjobs.trainer.kubeflow.org"
# A TrainJob makes a JobSet of the same name, which puts this label on its pods.
POD_LABEL = "jobset.sigs.k8s.io/jobset-name"
GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu"}


class Kubernetes(Scheduler):
    title = "Kubernetes"
    programs = ("kubectl",)
    suffix = ".yaml"
    requeues = False

    @classmethod
    def check(cls, cluster: Cluster, jobs: Path) -> None:
        super().check(cluster, jobs)
        if not jobs.is_relative_to(str(cluster.mount_path)):
            problem = (
                f"Pods cannot see the job folders in {jobs}. "
                f"Start Tuneloft with TUNELOFT_JOBS set to a folder under {cluster.mount_path}."
            )
            raise RecipeError({"cluster": problem})

    def python(self) -> str:
        return "python"

    def text(self) -> str:
        model = self.prepared.model.path
        if not model.is_relative_to(str(self.cluster.mount_path)):
            raise InputError(
                f"Pods cannot see the model in {model}. Move it under {self.cluster.mount_path}, or start "
                "Tuneloft with HF_HOME set to a folder there. Then clone this run."
            )
        cluster, minutes = self.cluster, self.cluster.time_limit_minutes
        node = {"name": "node", "template": {"spec": {"template": {"spec": self._pod()}}}}
        patch = {"template": {"spec": {"replicatedJobs": [node]}}}
        manifest = {
            "apiVersion": "trainer.kubeflow.org/v1alpha1",
            "kind": "TrainJob",
            "metadata": _given(name=self.name, namespace=cluster.namespace),
            "spec": _given(
                runtimeRef={"name": cluster.runtime or "torch-distributed"},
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

    def _kubectl(self, *words: str) -> list[str]:
        where = _given(context=self.cluster.context, namespace=self.cluster.namespace)
        return ["kubectl", *(f"--{name}={value}" for name, value in where.items()), *words]

    def submit_command(self) -> list[str]:
        return self._kubectl("create", f"--filename={self.file}")

    def look(self) -> ClusterJob:
        found = self.ask(self._kubectl("get", TRAIN_JOBS, self.name, "--ignore-not-found", "--output=json"))
        listed = self.ask(
            self._kubectl("get", "pods", f"--selector={POD_LABEL}={self.name}", "--output=json")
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
        else:
            seen.detail = _why_pending(pods)
        return seen

    def cancel(self) -> None:
        self.ask(self._kubectl("delete", TRAIN_JOBS, self.name, "--ignore-not-found", "--wait=false"))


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
