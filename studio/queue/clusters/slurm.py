"""Slurm: an sbatch script that starts torchrun on each node, and requeues itself near its time limit."""

import os
import shlex
from pathlib import Path
from typing import Literal

from ...hardware.device import MASKS
from ...recipe import RecipeError
from ...recipe.cluster import Cluster, ClusterJob
from .. import launcher
from .scheduler import SECONDS_TO_CHECKPOINT, Scheduler, output_of

FILTERS = ("SQUEUE_", "SCANCEL_")
WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SUSPENDED"}
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
MEANINGS = {
    "Unable to contact|configuration source": "Slurm's controller is out of reach: check `scontrol ping`",
    "[Ii]nvalid partition": "Slurm has no such partition: `sinfo` lists them",
}

SCRIPT = """\
#!/bin/bash
{options}

cd {folder} || exit
checkpoints() {{ grep -c '^{{"kind": "checkpoint"' {events}; }}
before=$(checkpoints)
# Slurm sends this ahead of the time limit.
trap 'out_of_time=yes; touch {stop}' USR1

PET_MASTER_ADDR=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\\K\\S+')
export PET_MASTER_ADDR PET_MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export PET_NNODES={nodes} PET_NPROC_PER_NODE={processes}
srun --kill-on-bad-exit --cpus-per-task={cores} \\
    bash -c 'PET_NODE_RANK=$SLURM_NODEID exec bash {node_script} {file}' &
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done

# Only after a turn that got somewhere, or a limit too short to load the model would requeue for ever.
if [ -n "$out_of_time" ] && [ "$(checkpoints)" != "$before" ] &&
    tail -n 1 {events} | grep -q '"stopped"}}'; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


class Slurm(Scheduler):
    title = "Slurm"
    programs = ("sbatch", "squeue", "scancel")
    suffix = ".sbatch"
    requeues = True
    meanings = MEANINGS

    @classmethod
    def check(cls, cluster: Cluster, jobs: Path) -> None:
        super().check(cluster, jobs)
        if set(str(jobs)) & set('"\\%') or not str(jobs).isprintable():
            problem = f'Slurm cannot write a log in {jobs}. Set TUNELOFT_JOBS to a path without %, \\ or "'
            raise RecipeError({"cluster": problem + "."})

    @classmethod
    def check_access(cls, cluster: Cluster) -> None:
        named = {name: getattr(cluster, name) for name in ("partition", "account", "qos", "nodes")}
        options = [f"--{name}={value}" for name, value in named.items() if value]
        output_of(["sbatch", "--test-only", *options, "--wrap=true"], MEANINGS)

    def _options(self) -> dict[str, object]:
        cluster, minutes = self.cluster, self.cluster.time_limit_minutes
        gres = ":".join(str(part) for part in ("gpu", cluster.gpu_type, self.gpus) if part)
        warning = min(SECONDS_TO_CHECKPOINT, minutes * 60 // 4) if minutes else SECONDS_TO_CHECKPOINT
        options = {
            "job-name": self.name,
            "partition": cluster.partition,
            "account": cluster.account,
            "qos": cluster.qos,
            "nodes": cluster.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": self.cores,
            "gres": gres if self.gpus else None,
            "mem": f"{cluster.memory_gb}G" if cluster.memory_gb else None,
            "time": minutes,
            "signal": f"B:USR1@{warning}",
            "output": self.folder.log,
            "open-mode": "append",
            "export": "ALL",
        }
        return {name: value for name, value in options.items() if value}

    def text(self) -> str:
        options = {**self._options(), "output": f'"{self.folder.log}"'}
        lines = [f"#SBATCH --{name}={value}" for name, value in options.items()]
        return SCRIPT.format(
            options="\n".join([*lines, "#SBATCH --requeue"]),
            folder=shlex.quote(str(self.folder.path)),
            events=self.folder.events.name,
            stop=self.folder.stop_request.name,
            nodes=self.cluster.nodes,
            processes=self.recipe.processes,
            cores=self.cores,
            node_script=self.node_script.name,
            file=self.file.name,
        )

    def submit_command(self) -> list[str]:
        return ["sbatch", str(self.file)]

    def submit(self) -> None:
        # The job inherits this: tokens reach it without being written down, and Slurm chooses the GPUs.
        environment = launcher.environment(self.home, dict.fromkeys(MASKS))
        # Said again here, because SBATCH_ variables outrank the script.
        options = [f"--{name}={value}" for name, value in self._options().items()]
        self.ask(["sbatch", *options, str(self.file)], environment)

    def look(self) -> ClusterJob:
        listed = self._about_the_job("squeue", "--all", "--noheader", "--states=all", "--format=%i|%T|%r")
        if not listed.strip():
            return ClusterJob(name=self.name, state="ended", detail="no longer listed", cancelled=True)
        id, word, reason = listed.splitlines()[0].split("|", 2)
        state: Literal["waiting", "running", "ended"] = (
            "waiting" if word in WAITING else "ended" if word in ENDED else "running"
        )
        detail = word if reason == "None" else f"{word} ({reason})"
        return ClusterJob(name=self.name, id=id, state=state, detail=detail, cancelled=word == "CANCELLED")

    def cancel(self) -> None:
        self._about_the_job("scancel")

    def _about_the_job(self, *command: str) -> str:
        # A user's standing filters would hide it.
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith(FILTERS)}
        return self.ask([*command, f"--name={self.name}"], unfiltered)
