"""What Slurm and Kubernetes have in common: a file to submit, and a script that each node runs."""

import re
import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from ...errors import TuneloftError
from ...protocol.job_folder import JobFolder
from ...recipe import RecipeError
from ...recipe.cluster import Cluster, ClusterJob
from ...store.database import Store
from ...store.tables import Run
from .. import launcher

ANSWER_SECONDS = 60
# Somebody is waiting for the page.
REVIEW_SECONDS = 8
CORES_FOR_EACH_GPU = 4
SECONDS_TO_CHECKPOINT = 300

NODE_SCRIPT = """\
# Each node runs this, given the name of the submitted file. torchrun finds its place in the PET_ variables.
cd {folder} || exit
exec >>{log} 2>&1
[ -e "$1" ] || {{ echo "The studio has withdrawn this job."; exit 0; }}
[ "${{PET_NODE_RANK:-0}}" != 0 ] || rm -f {stop}

# The studio's own home is on another machine.
TUNELOFT_HOME=$(mktemp -d) || exit
trap 'rm -rf "$TUNELOFT_HOME"' EXIT
export TUNELOFT_HOME TUNELOFT_JOBS={jobs} {mark}={folder} PYTHONUNBUFFERED=1
{device}

# A warning becomes a request to stop. torchrun must not hear it: it would kill the ranks 30 s later.
trap 'touch {stop}' TERM USR1
(trap '' TERM USR1 && exec {command}) &
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done
exit $status
"""


class SchedulerError(TuneloftError):
    """The scheduler refused, or did not answer."""


class Scheduler(ABC):
    """One turn of one run on a cluster, known there by a name of its own."""

    title: ClassVar[str]
    programs: ClassVar[tuple[str, ...]]
    suffix: ClassVar[str]
    # Whether a job that stopped with a checkpoint goes back into the cluster's queue without the studio.
    requeues: ClassVar[bool]
    # From a pattern in a program's complaint to its cause and fix.
    meanings: ClassVar[dict[str, str]]

    def __init__(self, store: Store, run: Run) -> None:
        assert run.recipe.cluster and run.prepared and run.cluster_job
        self.home, self.folder = store.home, store.folder(run)
        self.recipe, self.cluster, self.prepared = run.recipe, run.recipe.cluster, run.prepared
        self.name = run.cluster_job.name
        self.file = self.folder.path / f"{self.name}{self.suffix}"
        self.node_script = self.folder.path / "node.sh"
        on_cpu = self.prepared.plan.device.kind == "cpu"
        self.gpus = 0 if on_cpu else self.recipe.processes + (self.recipe.sampler == "vllm_server")
        self.cores = self.cluster.cpus or CORES_FOR_EACH_GPU * self.gpus or self.recipe.processes

    @classmethod
    def check(cls, cluster: Cluster, jobs: Path) -> None:
        """Whatever can be known before the run is prepared."""
        missing = [program for program in cls.programs if not shutil.which(program)]
        if missing and not cluster.by_hand:
            problem = (
                f"There is no {missing[0]} here. Start Tuneloft on a machine that can submit to {cls.title}, "
                "or set by_hand to submit the job yourself."
            )
            raise RecipeError({"cluster": problem})

    @classmethod  # noqa: B027 (most schedulers' nodes see what this machine sees)
    def check_model(cls, cluster: Cluster, model: Path) -> None:
        """That the nodes can read the model's folder."""

    @classmethod
    @abstractmethod
    def check_access(cls, cluster: Cluster) -> None:
        """That the scheduler answers, and has what the recipe names. Submits nothing."""

    @abstractmethod
    def text(self) -> str:
        """Of the file to submit."""

    @abstractmethod
    def submit_command(self) -> list[str]: ...

    def python(self) -> str:
        """As the nodes call it."""
        return sys.executable

    @abstractmethod
    def look(self) -> ClusterJob: ...

    @abstractmethod
    def cancel(self) -> None:
        """Safe to repeat, and on a job that has ended."""

    def write_files(self) -> None:
        self.node_script.write_text(self._node_script_text(self.folder), encoding="utf-8")
        self.file.write_text(self.text(), encoding="utf-8")

    def submit(self) -> None:
        self.ask(self.submit_command())

    def withdraw(self) -> None:
        """Should the job start after all, it leaves at once and touches nothing."""
        self.file.unlink(missing_ok=True)

    def _node_script_text(self, folder: JobFolder) -> str:
        torchrun = ["--signals-to-handle=SIGINT"] if self.recipe.is_distributed else None
        words = {
            "folder": folder.path,
            "jobs": self.home.jobs,
            "log": folder.log.name,
            "stop": folder.stop_request.name,
        }
        return NODE_SCRIPT.format(
            **{name: shlex.quote(str(word)) for name, word in words.items()},
            mark=launcher.MARK,
            device="unset UNSLOTH_FORCE_CPU" if self.gpus else "export UNSLOTH_FORCE_CPU=1",
            command=shlex.join(launcher.command(folder, torchrun, self.python())),
        )

    def ask(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
        return output_of(command, self.meanings, environment, ANSWER_SECONDS)


def output_of(
    command: Sequence[str],
    meanings: Mapping[str, str],
    environment: Mapping[str, str] | None = None,
    seconds: int = REVIEW_SECONDS,
) -> str:
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            # Ctrl-C in the terminal is for the studio.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise SchedulerError(f"{command[0]} gave no answer in {seconds} seconds.") from None
    except OSError as error:
        raise SchedulerError(f"{command[0]} could not be run: {error.strerror}.") from None
    if done.returncode:
        raise SchedulerError(
            _explain(done.stderr, meanings) or f"{command[0]} ended with status {done.returncode}."
        )
    return done.stdout


def _explain(complaint: str, meanings: Mapping[str, str]) -> str:
    """A program's own words, after what they mean where that is known."""
    # kubectl logs each retry before it says what went wrong.
    lines = [line for line in complaint.splitlines() if not re.match(r"[EWI]\d{4} ", line)]
    said = " ".join(" ".join(lines).split())[-600:].rstrip(".")
    for sign, meaning in meanings.items():
        if re.search(sign, said):
            return f"{meaning} ({said})."
    return said and f"{said}."
