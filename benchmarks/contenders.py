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
from typing import Any

import psutil

from tuneloft.data.importing import import_file
from tuneloft.data.prepare import prepare_data
from tuneloft.job_folder import JobFolder
from tuneloft.recipe import Recipe

HERE = Path(__file__).resolve().parent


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
    script: str = "peer.py"


@dataclass(frozen=True)
class Bench:
    data: Path
    tokenizer: str
    work: Path

    @staticmethod
    def parser(description: str | None, data: str = "databricks-dolly-15k.jsonl") -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, help=data)
        parser.add_argument("work", type=Path, help="a folder for the models and the runs")
        parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        return parser

    def write_models(self, shapes: Iterable[str]) -> None:
        missing = {shape for shape in shapes if not (self.work / shape / "tokenizer.json").exists()}
        commands = [
            [sys.executable, HERE / "shapes.py", shape, self.tokenizer, self.work / shape]
            for shape in missing
        ]
        for process in [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]:
            _, errors = process.communicate()
            if process.returncode:
                sys.exit(errors)

    def recipe(self, shape: str, **settings: Any) -> Recipe:
        shared = {"method": "lora", "batch_size": 16, "learning_rate": 2e-4, "holdout": 0}
        return Recipe(model=str(self.work / shape), dataset=str(self.data), **{**shared, **settings})

    def tokens(self, recipe: Recipe) -> Path:
        """The rows as Tuneloft tokenises them."""
        table = self.work / "table"
        if not table.exists():
            import_file(self.data, table)
        return (
            prepare_data(recipe, table, None, self.work / "tokenizer", None, self.work / "tokens") / "train"
        )

    def share_tokenizer(self) -> None:
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(self.tokenizer).save_pretrained(self.work / "tokenizer")


class Contender:
    def __init__(self, bench: Bench, name: str, recipe: Recipe, peer: Peer | None = None) -> None:
        self.name, self.recipe, self.peer = name, recipe, peer
        self.untimed_steps = 1
        self._bench = bench
        self._folder = bench.work / "runs" / "".join(c if c.isalnum() else "-" for c in name)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        if peer:
            spec = {**asdict(peer), "recipe": recipe.model_dump(), "tokens": str(bench.tokens(recipe))}
            (self._folder / "peer.json").write_text(json.dumps(spec))
            self._command = [HERE / peer.script, self._folder]
        else:
            (self._folder / "recipe.yaml").write_text(recipe.to_yaml())
            self._command = ["-m", "tuneloft", "train", "recipe.yaml", "--json"]

    def start(self, *arguments: str) -> None:
        """With arguments, another `tuneloft` command in the same home."""
        command = ["-m", "tuneloft", *arguments, "--json"] if arguments else self._command
        environment = {
            **os.environ,
            # A home each, because one home runs one job at a time. Compiled kernels are shared.
            "TUNELOFT_HOME": str(self._folder / "home"),
            "TORCHINDUCTOR_CACHE_DIR": str(self._bench.work / "kernels" / "inductor"),
            "TRITON_CACHE_DIR": str(self._bench.work / "kernels" / "triton"),
            "UNSLOTH_DISABLE_STATISTICS": "1",
        }
        self._began = time.perf_counter()
        self.first_step_seconds: float | None = None
        with (self._folder / "out").open("w") as out, (self._folder / "errors").open("w") as errors:
            self._process = psutil.Popen(
                [sys.executable, *command], cwd=self._folder, env=environment, stdout=out, stderr=errors
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def pause(self, paused: bool = True) -> None:
        self._signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def interrupt(self) -> None:
        """As Ctrl-C does."""
        self._process.send_signal(signal.SIGINT)

    def _signal(self, number: int) -> None:
        for process in [self._process, *self._process.children(recursive=True)] if self.running else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait(self) -> float:
        """Seconds since the command was given."""
        self._process.wait()
        return time.perf_counter() - self._began

    def metrics(self) -> list[dict[str, Any]]:
        logs = self._folder.glob("events.jsonl" if self.peer else "home/jobs/*/events.jsonl")
        events = (event for log in logs for event in JobFolder(log.parent).read_events())
        metrics = [event.data for event in events if event.kind == "metric"]
        if metrics and self.first_step_seconds is None:
            self.first_step_seconds = time.perf_counter() - self._began
        return metrics

    def run(self) -> dict[str, Any]:
        """What `tuneloft train --json` printed."""
        printed: dict[str, Any] = json.loads((self._folder / "out").read_bytes())
        return printed

    def predicted_peak(self) -> int:
        """Without the driver's own memory, which the allocator's figure leaves out too."""
        execution = self.run()["plan"]["execution"]
        return int(execution["peak_bytes"] - execution["memory"]["Runtime"])

    def failure(self) -> str | None:
        if not self._process.returncode:
            return None
        logs = [*self._folder.glob("home/jobs/*/worker.log"), self._folder / "errors"]
        return "".join(log.read_text()[-1500:] for log in logs)


def time_one_at_a_time(wave: list[Contender], warm_steps: int) -> None:
    """They warm up together and are paused. Then each finishes with the machine to itself."""
    for contender in wave:
        contender.start()
    try:
        warming = set(wave)
        while warming:
            for contender in list(warming):
                if len(contender.metrics()) >= warm_steps or not contender.running:
                    contender.pause()
                    warming.remove(contender)
            time.sleep(0.01)
        for contender in wave:
            # The step that the pause fell in is not timed either.
            contender.untimed_steps = len(contender.metrics()) + 1
            contender.pause(False)
            while contender.running and len(contender.metrics()) < (contender.recipe.max_steps or 0):
                time.sleep(0.1)
            # Saving and exiting wait, so as not to disturb the next one.
            contender.pause()
        for contender in wave:
            contender.pause(False)
        for contender in wave:
            contender.wait()
    finally:  # Ctrl-C must not leave paused processes holding the card.
        for contender in wave:
            contender.kill()
