"""A large model on a small card: it trains, answers in the playground, is scored and gives a checked adapter.

The rest of the GPU's memory is held, so that every job finds only the limit free. Several parts share the
sum of their limits, and each one's own peak is reported.
"""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from statistics import median

import httpx
import pynvml
from contenders import Bench, Contender
from shapes import TINY
from speed import report, summarise

from tuneloft.hardware.detect import training_device
from tuneloft.recipe.presets import PRESETS
from tuneloft.units import GIB

# The shape and the limit in GiB.
PARTS = {"gpt-oss": ("gpt-oss-20b", 16), "gemma4": ("gemma4-26b-a4b", 24), "2048": ("gpt-oss-20b", 24)}
HOLD = """
import sys, torch
held = torch.empty(max(0, torch.cuda.mem_get_info()[0] - int(sys.argv[1])), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def only_free(gib: float) -> Iterator[None]:
    command = [sys.executable, "-c", HOLD, str(int(gib * GIB))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            sys.exit("The rest of the GPU's memory could not be held.")
        yield


class Part:
    def __init__(self, bench: Bench, contender: Contender, deadline: float) -> None:
        self._bench, self._contender, self._deadline = bench, contender, deadline
        self._on_gpu = training_device().kind == "cuda"

    def round_trip(self) -> None:
        if not self.train():
            return
        run, rows = self._contender.run(), self._bench.work / f"rows-{self._contender.name}.jsonl"
        self._say("verdict", (run["verdict"] or {}).get("sentence"), [note["text"] for note in run["notes"]])
        with self._bench.data.open(encoding="utf-8") as lines:
            rows.write_text("".join(islice(lines, 8)), encoding="utf-8")
        self._chat(run["id"])
        if self._command("eval", run["id"], "--dataset", str(rows), "--answers", "2"):
            self._say("eval", self._contender.run()["sentence"])
        if self._command("export", run["id"], "--format", "adapter", "--out", "adapter"):
            self._say("export", {key: self._contender.run()[key] for key in ("verified", "checks", "notes")})

    def train(self) -> bool:
        finished = self._command()
        summary = summarise(self._contender, ceiling=float("inf"))
        summary.pop("share_of_ceiling", None)  # Other parts run beside it.
        if metrics := self._contender.metrics():
            summary |= {
                "steps": len(metrics),
                "step_seconds": round(median(m["seconds"] for m in metrics), 2),
            }
        self._say("train", json.dumps(summary))
        return finished

    def _command(self, *arguments: str) -> bool:
        self._contender.start(*arguments)
        self._watch(arguments[0] if arguments else "train", lambda: self._contender.running)
        self._contender.wait()
        if failure := self._contender.failure():
            self._say("failed", failure)
        return not failure

    def _chat(self, run: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._contender.start("serve", "--no-browser", "--port", str(port), as_json=False)
        with ThreadPoolExecutor(1) as pool:
            try:
                answer = pool.submit(self._ask, f"http://127.0.0.1:{port}", run)
                self._watch("playground", lambda: not answer.done())
                self._say("playground", answer.exception() or answer.result())
            finally:
                self._contender.kill()
                self._contender.wait()

    def _ask(self, address: str, run: str) -> str:
        question = {"model": run, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
        while self._contender.running:
            with contextlib.suppress(httpx.ConnectError):
                headers = {"Authorization": f"Bearer {self._contender.environment['TUNELOFT_TOKEN']}"}
                reply = httpx.post(
                    f"{address}/v1/chat/completions", json=question, headers=headers, timeout=None
                )
                return f"{reply.status_code} {reply.json().get('choices') or reply.text}"
            time.sleep(0.2)
        return f"the server ended: {self._contender.failure()}"

    def _watch(self, stage: str, goes_on: Callable[[], bool]) -> None:
        peak = 0
        while goes_on():
            if time.perf_counter() > self._deadline:
                self._contender.kill("It was out of time.")
            self._contender.metrics()
            peak = max(peak, self._held_bytes())
            time.sleep(0.2)
        held = f", at most {peak / GIB:.1f} GiB as the driver counts" if peak else ""
        self._say(stage, f"{self._contender.seconds:.0f} s{held}")

    def _held_bytes(self) -> int:
        if not self._on_gpu:
            return 0
        own = {process.pid for process in self._contender.processes()}
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return sum(user.usedGpuMemory or 0 for user in users if user.pid in own)

    def _say(self, stage: str, *what: object) -> None:
        report(self._bench, f"{self._contender.name}, {stage}: {' '.join(map(str, what))}")


def main() -> None:
    parser = Bench.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--settings", default="{}", help="changes to every recipe, as JSON")
    parser.add_argument("--deadline", type=float, default=float("inf"), help="seconds for all of it")
    parser.add_argument("--tiny", action="store_true", help="tiny models of the same layouts, for a CPU")
    arguments = parser.parse_args()
    bench, deadline = Bench.of(arguments), time.perf_counter() + arguments.deadline
    shapes = {name: PARTS[name][0] + TINY * arguments.tiny for name in arguments.parts}
    bench.write_models(shapes.values())
    recipes = {}
    for name, shape in shapes.items():
        settings = {"memory_limit_gb": PARTS[name][1], "sample_answers": 0}
        if name == "2048":
            settings |= {"model": str(bench.work / shape), "max_steps": 3, "holdout": 0}
            recipe = PRESETS["play-2048-gpt-oss"].recipe.model_copy(update=settings)
        else:
            few = {"method": "auto", "max_steps": 5, "holdout": 0.001, "verdict_answers": 2}
            recipe = bench.recipe(shape, **settings, **few)
        recipes[name] = recipe.model_copy(update=json.loads(arguments.settings))
    with contextlib.ExitStack() as stack:
        if training_device().kind == "cuda":
            pynvml.nvmlInit()
            stack.enter_context(only_free(sum(recipe.memory_limit_gb for recipe in recipes.values())))
        pool = stack.enter_context(ThreadPoolExecutor())
        parts = {
            name: Part(bench, Contender(bench, name, recipe), deadline) for name, recipe in recipes.items()
        }
        for done in [
            pool.submit(part.train if name == "2048" else part.round_trip) for name, part in parts.items()
        ]:
            done.result()


if __name__ == "__main__":
    main()
