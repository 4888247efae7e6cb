"""Starts `tuneloft train`, or a peer, on one recipe, and reads back its steps."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tuneloft.data.importing import import_file
from tuneloft.data.prepare import prepare_data
from tuneloft.protocol.events import FailedEvent, JobEvent, MetricEvent, ProgressEvent, RewindEvent
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.results import Prepared
from tuneloft.recipe import Recipe

HERE = Path(__file__).resolve().parent
Event = TypeVar("Event", bound=JobEvent)
# Left free for the runs, where models are written.
SPARE_DISK = 6 * 10**9


@dataclass(frozen=True)
class Peer:
    library: str
    rows_at_once: int
    checkpointing: bool
    optimizer: str = "adamw_torch_fused"
    pad_to: int | None = None
    # With TRL's packing: how many packed rows make a step.
    packed_rows: int | None = None
    cudnn_attention: bool = True
    # Rows of like length go together, which saves padding.
    sorts_rows: bool = False
    script: str = "peer.py"


@dataclass(frozen=True)
class Bench:
    data: Path
    tokenizer: str
    work: Path
    spill: Path | None = None

    @staticmethod
    def parser(description: str | None, data: str = "databricks-dolly-15k.jsonl") -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, help=data)
        parser.add_argument("work", type=Path, help="a folder for the models and the runs")
        parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        parser.add_argument(
            "--spill", type=Path, help="a folder for the models that the disk has no room for"
        )
        return parser

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Bench":
        return cls(arguments.data.resolve(), arguments.tokenizer, arguments.work.resolve(), arguments.spill)

    def write_models(self, shapes: Iterable[str]) -> None:
        missing = {shape for shape in shapes if not (self.work / shape / "tokenizer.json").exists()}
        self._make_room(missing)
        commands = [
            [sys.executable, HERE / "random_models.py", shape, self.tokenizer, self.work / shape]
            for shape in missing
        ]
        for process in [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]:
            _, errors = process.communicate()
            if process.returncode:
                sys.exit(errors)

    def _make_room(self, shapes: set[str]) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        if not shapes:
            return
        from random_models import stored_bytes

        free = shutil.disk_usage(self.work).free - SPARE_DISK
        for shape in sorted(shapes):
            if (need := stored_bytes(shape)) <= free:
                free -= need
            elif not self.spill:
                sys.exit(f"{self.work} has no room for {shape}. Run fewer cases at once, or give --spill.")
            elif not (self.work / shape).exists():
                (self.spill / shape).mkdir(parents=True, exist_ok=True)
                (self.work / shape).symlink_to((self.spill / shape).resolve())

    def recipe(self, shape: str, **settings: Any) -> Recipe:
        shared = {"method": "lora", "batch_size": 16, "learning_rate": 2e-4, "holdout": 0}
        return Recipe(model=str(self.work / shape), dataset=str(self.data), **{**shared, **settings})

    def tokens(self, recipe: Recipe) -> Path:
        return tokenise(recipe, self.work / "tokenizer", self.work)

    def share_tokenizer(self) -> None:
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(self.tokenizer).save_pretrained(self.work / "tokenizer")


def tokenise(recipe: Recipe, tokenizer: Path, work: Path) -> Path:
    """The rows as Tuneloft tokenises them."""
    table = work / "table"
    if not table.exists():
        import_file(Path(recipe.dataset), table)
    return prepare_data(recipe, table, None, tokenizer, None, work / "tokens") / "train"


class Contender:
    def __init__(self, bench: Bench, name: str, recipe: Recipe, peer: Peer | None = None) -> None:
        self.name, self.recipe, self.peer = name, recipe, peer
        # The steps that had the machine to themselves, counted from 0.
        self.timed = slice(1, None)
        self.stopped_because: str | None = None
        self._events: list[JobEvent] = []
        self._offsets: dict[Path, int] = {}
        self._bench, self._token = bench, os.urandom(16).hex()
        self._folder = bench.work / "runs" / "".join(c if c.isalnum() else "-" for c in name)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        if peer:
            spec = {**asdict(peer), "recipe": recipe.model_dump()}
            (self._folder / "peer.json").write_text(json.dumps(spec))
            self._command = [HERE / peer.script, self._folder]
        else:
            (self._folder / "recipe.yaml").write_text(recipe.to_yaml())
            # As with kernels, a model's census is taken once for all of a machine's runs.
            (shapes := bench.work / "kernels" / "shapes").mkdir(parents=True, exist_ok=True)
            (self._folder / "home" / "cache").mkdir(parents=True)
            (self._folder / "home" / "cache" / "shapes").symlink_to(shapes)
            self._command = ["-m", "tuneloft", "train", "recipe.yaml", "--json"]

    def start(self, *arguments: str, as_json: bool = True) -> None:
        """With arguments, another `tuneloft` command in the same home."""
        command = ["-m", "tuneloft", *arguments, *["--json"] * as_json] if arguments else self._command
        self._began = time.perf_counter()
        self._paused_at: float | None = None
        # When each stage of the train job was first seen, on the clock of `seconds`.
        self.reached: dict[str, float] = {}
        with (self._folder / "out").open("w") as out, (self._folder / "errors").open("w") as errors:
            self._process = psutil.Popen(
                [sys.executable, *command], cwd=self._folder, env=self.environment, stdout=out, stderr=errors
            )

    @property
    def environment(self) -> dict[str, str]:
        return {
            **os.environ,
            # A home each, because one home runs one job at a time. Compiled kernels are shared.
            "TUNELOFT_HOME": str(self._folder / "home"),
            "TORCHINDUCTOR_CACHE_DIR": str(self._bench.work / "kernels" / "inductor"),
            "TRITON_CACHE_DIR": str(self._bench.work / "kernels" / "triton"),
            "TUNELOFT_TOKEN": self._token,
            "UNSLOTH_DISABLE_STATISTICS": "1",
        }

    @property
    def seconds(self) -> float:
        """Since the command was given, without the pauses."""
        return (self._paused_at or time.perf_counter()) - self._began

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    def pause(self, paused: bool = True) -> None:
        self._signal(signal.SIGSTOP if paused else signal.SIGCONT)
        self._began = time.perf_counter() - self.seconds
        self._paused_at = time.perf_counter() if paused else None

    def kill(self, because: str | None = None) -> None:
        self.stopped_because = self.stopped_because or because
        self._signal(signal.SIGKILL)

    def interrupt(self) -> None:
        """As Ctrl-C does."""
        self._process.send_signal(signal.SIGINT)

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)] if self.running else []
        return []

    def _signal(self, number: int) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait(self) -> float:
        self._process.wait()
        return self.seconds

    def events(self, kind: type[Event]) -> list[Event]:
        for log in self._folder.glob("events.jsonl" if self.peer else "home/jobs/*/events.jsonl"):
            for event, end in JobFolder(log.parent).read(self._offsets.get(log, 0)):
                self._events.append(event)
                self._offsets[log] = end
                if isinstance(event, RewindEvent):  # A train job's first, just before it loads the model.
                    self.reached.setdefault("Loading", self.seconds)
                elif isinstance(event, ProgressEvent | MetricEvent) and (self.peer or self.reached):
                    stage = event.stage.split()[0] if isinstance(event, ProgressEvent) else "Step 1"
                    self.reached.setdefault(stage, self.seconds)
        return [event for event in self._events if isinstance(event, kind)]

    def metrics(self) -> list[dict[str, Any]]:
        return [event.data for event in self.events(MetricEvent)]

    def job(self) -> JobFolder:
        """The run's folder, once it is planned."""
        [prepared] = self._folder.glob("home/jobs/*/prepared.json")
        return JobFolder(prepared.parent)

    def prepared(self) -> Prepared:
        return Prepared.model_validate_json(self.job().prepared.read_bytes())

    def run(self) -> dict[str, Any]:
        """What `tuneloft train --json` printed."""
        printed: dict[str, Any] = json.loads((self._folder / "out").read_bytes())
        return printed

    def predicted_peak(self) -> int:
        """Without the driver's own memory, which the allocator's figure leaves out too."""
        execution = self.prepared().plan.execution
        return execution.peak_bytes - execution.memory["Runtime"]

    def failure(self) -> str | None:
        # A peer is ended as soon as it has been timed.
        if not self._process.returncode or (self.peer and self.timed.stop and not self.stopped_because):
            return None
        logs = sorted(self._folder.glob("home/jobs/*/worker.log"), key=lambda log: log.stat().st_mtime)
        causes = [self.stopped_because or "", *(event.message for event in self.events(FailedEvent)[-1:])]
        tails = (log.read_text(errors="replace")[-700:] for log in [*logs[-1:], self._folder / "errors"])
        return "\n".join([*filter(None, causes), *tails, f"The logs are in {self._folder}."])
