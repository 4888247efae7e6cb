"""kubectl, the API server and Kubeflow's controller in one: pods are processes on this machine.

The folder in STAND_IN_CLUSTER holds a file for each TrainJob. A test steers it with files there:

unreachable   every command fails
full          pods stay pending
deadline      running jobs have passed activeDeadlineSeconds
"""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

cluster = Path(os.environ["STAND_IN_CLUSTER"])
words = [word for word in sys.argv[1:] if not word.startswith("--")]
options = dict(word[2:].partition("=")[::2] for word in sys.argv[1:] if word.startswith("--"))
UNSCHEDULABLE = {"status": "False", "reason": "Unschedulable", "message": "Insufficient nvidia.com/gpu."}


def file_of(name):
    return cluster / f"{options.get('namespace', 'default')}.{name}.json"


def load(name):
    return json.loads(file_of(name).read_text())


def save(name, job):
    file_of(name).with_suffix(".new").write_text(json.dumps(job))
    file_of(name).with_suffix(".new").replace(file_of(name))


def start_pods(trainer):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # A pod inherits nothing from the studio.
    variables = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        **{variable["name"]: variable.get("value", "secret") for variable in trainer["env"]},
        "PET_NNODES": str(trainer["numNodes"]),
        "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"]),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
    }
    command = [word.replace("$$", "$") for word in trainer["command"]]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": "/"}
    return [
        subprocess.Popen(command, env={**variables, "PET_NODE_RANK": str(node)}, **quiet).pid
        for node in range(trainer["numNodes"])
    ]


def running(job):
    alive = [psutil.Process(pid) for pid in job["pods"] if psutil.pid_exists(pid)]
    return [pod.pid for pod in alive if pod.status() != psutil.STATUS_ZOMBIE]


def end_pods(job):
    for pid in running(job):
        os.kill(pid, signal.SIGTERM)


def get_train_job(name):
    if not file_of(name).exists() or (job := load(name))["deleted"]:
        return
    if not job["pods"] and not (cluster / "full").exists():
        job["pods"] = start_pods(job["manifest"]["spec"]["trainer"])
    elif job["pods"] and not job["conditions"] and (cluster / "deadline").exists():
        (cluster / "deadline").unlink()
        job["conditions"] = [{"type": "Failed", "status": "True", "reason": "DeadlineExceeded"}]
        end_pods(job)
    elif job["pods"] and not job["conditions"] and not running(job):
        job["conditions"] = [{"type": "Complete", "status": "True", "reason": "AllJobsCompleted"}]
    save(name, job)
    print(json.dumps({**job["manifest"], "status": {"conditions": job["conditions"]}}))


def get_pods(name):
    job = load(name) if file_of(name).exists() else {"pods": [], "deleted": True}
    pods = [{"phase": "Running"} for _ in running(job)]
    if not job["pods"] and not job["deleted"]:
        pods = [{"phase": "Pending", "conditions": [UNSCHEDULABLE]}]
    print(json.dumps({"items": [{"status": pod} for pod in pods]}))


if (cluster / "unreachable").exists():
    sys.exit("The connection to the server was refused")
match words:
    case ["create"]:
        manifest = yaml.safe_load(Path(options["filename"]).read_text())
        save(
            manifest["metadata"]["name"],
            {"manifest": manifest, "pods": [], "conditions": [], "deleted": False},
        )
    case ["get", "trainjobs.trainer.kubeflow.org", name]:
        get_train_job(name)
    case ["get", "pods"]:
        get_pods(options["selector"].removeprefix("jobset.sigs.k8s.io/jobset-name="))
    case ["delete", "trainjobs.trainer.kubeflow.org", name]:
        if file_of(name).exists():
            save(name, {**load(name), "deleted": True})
            end_pods(load(name))
    case _:
        sys.exit(f"error: unknown command {words}")
