"""From Start to a result, as a user of the studio waits for it: `time_to_result.py DOLLY.jsonl WORK`.

A real server is given a run that was on Review for a while, then its merged export, then a sweep of two.
Unsloth by hand then does the same work in a script. The same run with no worker waiting comes first.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
import psutil
from contenders import HERE, Bench

from tuneloft.protocol.events import MetricEvent, ProgressEvent, RewindEvent
from tuneloft.protocol.job_folder import JobFolder

CASES = ("cold", "run", "export", "sweep", "unsloth")
POLL_SECONDS = 0.02
PATIENCE_SECONDS = 1800


class Studio:
    def __init__(self, home: Path, client: httpx.Client) -> None:
        self.home, self._client = home, client

    def get(self, path: str) -> Any:
        return self._client.get(f"/api/{path}").raise_for_status().json()

    def post(self, path: str, body: dict[str, Any]) -> Any:
        response = self._client.post(f"/api/{path}", json=body)
        if response.is_error:
            sys.exit(response.text)
        return response.json()

    def open_page(self, path: str) -> None:
        self._client.get(path).raise_for_status()

    def waiting(self) -> list[str]:
        return [sentence for use in self.get("hardware") for sentence in use["waiting"]]

    def wait_for(self, words: str) -> None:
        """As a user who reads on would."""
        until(
            lambda: words in (now := " ".join(self.waiting())) and not re.search("importing|loading", now),
            0.5,
        )
        print(*self.waiting(), sep="\n", flush=True)

    def follow(self, kind: str, id: str, began: float) -> tuple[dict[str, Any], dict[str, float]]:
        """The job as it ended, and the seconds after which each of its stages began."""
        folder, offset, asked_at = JobFolder(self.home / "jobs" / id), 0, 0.0
        stages: dict[str, float] = {}
        while True:
            for event, offset in folder.read(offset):  # noqa: B020, B007
                if isinstance(event, RewindEvent):
                    stages["Worker has the run"] = time.perf_counter() - began
                elif isinstance(event, MetricEvent):
                    stages.setdefault("Step 1 is done", time.perf_counter() - began)
                elif isinstance(event, ProgressEvent):
                    stages.setdefault(
                        re.sub(r"^(Loading|Finding) /.*", r"\1", event.stage), time.perf_counter() - began
                    )
                elif event.kind == "finished":
                    stages.pop("Worker is done", None)
                    stages["Worker is done"] = time.perf_counter() - began
            if time.perf_counter() - asked_at > (
                0.1 if next(reversed(stages), "") == "Worker is done" else 2
            ):
                job, asked_at = self.get(f"{kind}/{id}"), time.perf_counter()
                if job["status"] in ("failed", "stopped"):
                    sys.exit(f"{job['error']}\n{folder.log.read_text()[-3000:]}")
                if job["status"] == "finished":
                    return job, stages | {"Finished": time.perf_counter() - began}
            time.sleep(POLL_SECONDS)

    def losses(self, id: str) -> list[float]:
        events = JobFolder(self.home / "jobs" / id).read()
        return [event.loss for event, _ in events if isinstance(event, MetricEvent)]

    def log(self, id: str) -> str:
        return JobFolder(self.home / "jobs" / id).log.read_text(errors="replace")


def until(condition: Callable[[], object], pause: float) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("The studio never got there.")
        time.sleep(pause)


@contextmanager
def serving(work: Path, waiting: bool) -> Iterator[Studio]:
    home = work / ("home" if waiting else "cold-home")
    shutil.rmtree(home, ignore_errors=True)
    (home / "cache").mkdir(parents=True)
    (work / "kernels").mkdir(exist_ok=True)
    (home / "cache" / "kernels").symlink_to(work / "kernels")
    token = os.urandom(16).hex()
    settings = {
        "TUNELOFT_HOME": str(home),
        "TUNELOFT_TOKEN": token,
        "TUNELOFT_WAITING_WORKERS": f"{waiting:d}",
    }
    command = [sys.executable, "-m", "tuneloft", "serve", "--no-browser", "--port", "0"]
    with psutil.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.findall(r"http://[^/]+", server.stdout.readline())[0]
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(base_url=address, headers=headers, trust_env=False, timeout=120) as client:
                yield Studio(home, client)
        finally:
            for process in [*server.children(recursive=True), server]:
                if process.is_running():
                    process.kill()


def show(title: str, stages: dict[str, float]) -> None:
    print(f"\n{title} (load average {os.getloadavg()[0]:.1f})")
    for stage, seconds in stages.items():
        print(f"  {seconds:7.2f} s  {stage}", flush=True)


def train(studio: Studio, recipe: dict[str, Any]) -> tuple[dict[str, Any], dict[str, float]]:
    began = time.perf_counter()
    return studio.follow("runs", studio.post("runs", recipe)["id"], began)


def sweep_of_two(studio: Studio, recipe: dict[str, Any], fresh: list[float] | None) -> None:
    """The second has the settings of the run in a new process."""
    began = time.perf_counter()
    runs = studio.post("sweeps", recipe | {"sweep": {"lora_rank": [8, 16]}})["runs"]
    first, second = (run["id"] for run in sorted(runs, key=lambda run: run["settings"]["lora_rank"]))
    ended = studio.follow("runs", first, began)[1]["Worker is done"]
    stages = studio.follow("runs", second, began)[1]
    after = list(stages)[list(stages).index("Worker has the run") :]
    show("A sweep's second run, from the end of its first", {name: stages[name] - ended for name in after})
    print("  The base was kept:", "loaded already" in studio.log(second))
    print(*(f"  {line}" for line in studio.log(first).splitlines() if "is not kept" in line), sep="\n")
    if fresh:
        gaps = [abs(ours / theirs - 1) for ours, theirs in zip(studio.losses(second), fresh, strict=True)]
        print(f"  {gaps.count(0)} of {len(gaps)} losses equal a new process's. Widest gap: {max(gaps):.1e}")


def seconds_to_import_unsloth() -> float:
    began = time.perf_counter()
    script = "import os, unsloth; os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    return time.perf_counter() - began


def with_unsloth(run: dict[str, Any], work: Path) -> None:
    folder, answers = work / "home" / "jobs" / run["id"], str(run["verdict"]["answered"])
    command = [sys.executable, HERE / "result_peer.py", folder, answers, work / "peer"]
    began, stages = time.perf_counter(), {}
    with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, text=True) as peer:
        for line in peer.stdout or ():
            if line.startswith("Reached: "):
                stages[line.removeprefix("Reached: ").strip()] = time.perf_counter() - began
    shutil.rmtree(work / "peer", ignore_errors=True)
    show("Unsloth by hand, from the script's start" + (", FAILED" if peer.returncode else ""), stages)


def main(arguments: argparse.Namespace) -> None:
    bench, cases = Bench.of(arguments), arguments.cases
    shape = arguments.shape + "-tiny" * arguments.tiny
    bench.write_models([shape])
    rows = bench.work / "rows.jsonl"
    with bench.data.open() as lines:
        short = (line for line in lines if len(line) < 400 or not arguments.tiny)
        rows.write_text("".join(islice(short, 100 if arguments.tiny else 1000)))
    recipe = {"model": str(bench.work / shape), "dataset": str(rows)} | json.loads(arguments.set)
    recipe |= {"max_steps": 6, "batch_size": 4, "verdict_answers": 2} if arguments.tiny else {}

    fresh = None
    if "cold" in cases:
        with serving(bench.work, waiting=False) as studio:
            run, stages = train(studio, recipe)
            show("With no worker waiting, from Start", stages)
            fresh = studio.losses(run["id"])
    with serving(bench.work, waiting=True) as studio:
        studio.post("plans", recipe)
        studio.wait_for(" loaded")
        if "run" in cases:
            run, stages = train(studio, recipe)
            show(f"{shape}, after a while on Review, from Start", stages)
            print(f"  {run['total_steps']} steps; {run['verdict']['answered']} rows answered")
        if "sweep" in cases:
            sweep_of_two(studio, recipe, fresh)
        if "run" in cases and "export" in cases:
            studio.open_page(f"/runs/{run['id']}")
            studio.wait_for("export")
            time.sleep(arguments.reading)
            began = time.perf_counter()
            export = studio.post(f"runs/{run['id']}/exports", {"format": "merged"})
            export, merged = studio.follow("exports", export["id"], began)
            show(f"Its merged export, verified: {export['verified']}", merged)
            shutil.rmtree(studio.home / "jobs" / export["id"])
    if "run" in cases and arguments.tiny:
        step, importing = stages["Step 1 is done"], seconds_to_import_unsloth()
        print(f"\nImporting Unsloth takes {importing:.2f} s. Step 1 came in {step / importing:.0%} of that.")
    if "run" in cases and "unsloth" in cases:
        with_unsloth(run, bench.work)


if __name__ == "__main__":
    parser = Bench.parser(__doc__)
    parser.add_argument("--shape", default="llama-8b", help="one of shapes.py")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and 100 short rows, for a CPU")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--set", default="{}", help="more recipe settings, as JSON")
    parser.add_argument("--reading", type=float, default=15, help="seconds on the verdict, before the export")
    main(parser.parse_args())
