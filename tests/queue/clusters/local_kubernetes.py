"""A real Kubernetes API server on loopback, and a stand-in for Kubeflow's controller and the nodes.

TEST_KUBEFLOW_CRDS may name a folder with Kubeflow's own resource definitions. Without it, a TrainJob may hold
any field, and one test checks ours against Kubeflow's Python models.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import yaml
from export_tools import folder_of

GROUP = "trainer.kubeflow.org"
TRAIN_JOBS, PODS = f"/apis/{GROUP}/v1alpha1/namespaces/lab/trainjobs", "/api/v1/namespaces/lab/pods"
# Each is a context too. The member has just the rights that the manual asks for, and the watcher fewer.
USERS = {"admin": "system:masters", "member": "lab", "watcher": "lab"}
UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "Insufficient nvidia.com/gpu.",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class LocalKubernetes:
    """Pods are processes on this machine. They stay pending while `full`; `deadline` ends those that run."""

    def __init__(self, folder, port, closed_port):
        self.folder, self._ports = folder, {True: port, False: closed_port}
        self.programs = folder_of("kube-apiserver")
        self.environment = {
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "KUBECONFIG": str(folder / "config"),
            "KUBECACHEDIR": str(folder / "cache"),
        }
        self.api = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"Authorization": "Bearer admin"},
            verify=False,
            trust_env=False,
            timeout=60,
        )
        self.full = self.deadline = False
        # By the name of each TrainJob that has been seen. None until it starts.
        self.pods = {}
        self.set_reachable(True)

    def set_reachable(self, reachable):
        server = {"server": f"https://127.0.0.1:{self._ports[reachable]}", "insecure-skip-tls-verify": True}
        users = [*USERS, "expired"]
        config = {
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": user, "user": {"token": user}} for user in users],
            "contexts": [{"name": user, "context": {"cluster": "local", "user": user}} for user in users],
            "current-context": "member",
        }
        (self.folder / "new").write_text(yaml.safe_dump(config))
        (self.folder / "new").replace(self.folder / "config")

    def kubectl(self, *words, given=None):
        command = ["kubectl", "--context=admin", "--namespace=lab", *words]
        subprocess.run(command, env=self.environment, input=given, text=True, check=True)

    def create(self, *objects):
        self.kubectl("create", "--filename=-", given=yaml.safe_dump_all(objects))

    def install_kubeflow(self):
        if definitions := os.environ.get("TEST_KUBEFLOW_CRDS"):
            self.kubectl("create", f"--filename={definitions}")
        else:
            self.create(
                _definition("TrainJob", "Namespaced"), _definition("ClusterTrainingRuntime", "Cluster")
            )
        self.kubectl("wait", "--for=condition=established", "crd", "--all")
        self.create(_object(f"{GROUP}/v1alpha1", "ClusterTrainingRuntime", "torch-distributed"))

    def furnish(self):
        storage = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        claim = _object("v1", "PersistentVolumeClaim", "shared", spec=storage)
        rights = {"member": ["create", "get", "delete"], "watcher": ["get"]}
        objects = [_object("v1", "Namespace", "lab"), claim]
        for user, verbs in rights.items():
            rules = [
                {"apiGroups": [GROUP], "resources": ["trainjobs"], "verbs": verbs},
                {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
            ]
            binding = {
                "roleRef": {"kind": "Role", "name": user},
                "subjects": [{"kind": "User", "name": user}],
            }
            objects.append(_object("rbac.authorization.k8s.io/v1", "Role", user, rules=rules))
            objects.append(_object("rbac.authorization.k8s.io/v1", "RoleBinding", user, **binding))
        self.create(*objects)

    def train_jobs(self):
        answer = self.api.get(TRAIN_JOBS)
        return {job["metadata"]["name"]: job for job in answer.json()["items"]} if answer.is_success else {}

    def turns_of(self, run):
        """For each TrainJob that the run has had, whether it is still there."""
        present = self.train_jobs()
        return [name in present for name in {**self.pods, **present} if name.startswith(f"tuneloft-{run}-")]

    def reconcile(self):
        jobs = self.train_jobs()
        for name, job in jobs.items():
            if name not in self.pods:
                self._add_pods(name, job["spec"]["trainer"])
            if self.pods[name] is None and not self.full:
                self.pods[name] = _start_pods(job["spec"]["trainer"])
            elif self.pods[name] and "status" not in job and self.deadline:
                self.deadline = False
                self._end(name, "Failed", "DeadlineExceeded")
            elif (
                self.pods[name] and "status" not in job and all(p.poll() is not None for p in self.pods[name])
            ):
                self._end(name, "Complete", "AllJobsCompleted")
        for pod in self.api.get(PODS).json()["items"]:
            name, _, node = pod["metadata"]["name"].rpartition("-node-")
            process = (self.pods[name] or {int(node): None})[int(node)]
            phase = "Pending" if process is None else "Running" if process.poll() is None else "Succeeded"
            if name not in jobs and phase == "Running":
                process.terminate()
            if name not in jobs and phase != "Running":
                self.api.delete(f"{PODS}/{pod['metadata']['name']}")
            elif phase != pod["status"]["phase"]:
                self._set_status(f"{PODS}/{pod['metadata']['name']}", phase=phase, conditions=[])

    def _add_pods(self, name, trainer):
        self.pods[name] = None
        for node in range(trainer["numNodes"]):
            spec = {"containers": [{"name": "node", "image": trainer["image"]}]}
            pod = _object("v1", "Pod", f"{name}-node-{node}", spec=spec)
            pod["metadata"]["labels"] = {"jobset.sigs.k8s.io/jobset-name": name}
            self.api.post(PODS, json=pod).raise_for_status()
            self._set_status(f"{PODS}/{name}-node-{node}", conditions=[UNSCHEDULABLE])

    def _end(self, name, kind, reason):
        words = {"message": reason, "lastTransitionTime": "2026-01-01T00:00:00Z"}
        condition = {"type": kind, "status": "True", "reason": reason, **words}
        self._set_status(f"{TRAIN_JOBS}/{name}", conditions=[condition])
        for process in self.pods[name]:
            process.terminate()

    def _set_status(self, path, **status):
        patch = {"Content-Type": "application/merge-patch+json"}
        answer = self.api.patch(f"{path}/status", json={"status": status}, headers=patch)
        assert answer.status_code in (200, 404), answer.text


@contextmanager
def local_kubernetes(folder):
    with ExitStack() as stack, socket.socket() as closed:
        # Bound and not listening, so that nothing else can answer there.
        closed.bind(("127.0.0.1", 0))
        port = free_port()
        cluster = LocalKubernetes(folder, port, closed.getsockname()[1])
        log = stack.enter_context((folder / "log").open("w"))
        servers = [
            subprocess.Popen(command, env=cluster.environment, cwd=folder, stdout=log, stderr=log)
            for command in _server_commands(folder, port)
        ]
        for server in servers:
            stack.callback(server.wait)
            stack.callback(server.kill)
        while not _is_ready(cluster.api):
            assert all(server.poll() is None for server in servers), (folder / "log").read_text()[-2000:]
            time.sleep(0.2)
        cluster.furnish()
        yield cluster


@contextmanager
def controlled(cluster):
    stopping = threading.Event()

    def control():
        while not stopping.wait(0.2):
            cluster.reconcile()

    controller = threading.Thread(target=control)
    controller.start()
    try:
        yield cluster
    finally:
        stopping.set()
        controller.join()


def _server_commands(folder, port):
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(
        "".join(f"{user},{user},{user},{group}\n" for user, group in USERS.items())
    )
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
    api = f"""kube-apiserver --etcd-servers={store} --cert-dir=certificates --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
        --service-account-issuer=local --service-account-key-file=key --service-account-signing-key-file=key
        --disable-admission-plugins=ServiceAccount"""
    return etcd.split(), api.split()


def _is_ready(api):
    with suppress(httpx.TransportError):
        return api.get("/readyz").is_success


def _object(version, kind, name, **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def _definition(kind, scope):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1alpha1", "served": True, "storage": True, "subresources": {"status": {}}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    spec = {"group": GROUP, "scope": scope, "names": names, "versions": [{**version, "schema": schema}]}
    return _object(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{names['plural']}.{GROUP}", spec=spec
    )


def _start_pods(trainer):
    # A pod inherits nothing from the studio.
    variables = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        **{variable["name"]: variable.get("value", "secret") for variable in trainer["env"]},
        "PET_NNODES": str(trainer["numNodes"]),
        "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"]),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(free_port()),
    }
    command = [word.replace("$$", "$") for word in trainer["command"]]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": "/"}
    return [
        subprocess.Popen(command, env={**variables, "PET_NODE_RANK": str(node)}, **quiet)
        for node in range(trainer["numNodes"])
    ]
