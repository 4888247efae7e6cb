"""A worker that speaks the job folder's protocol and computes nothing. Imports go to the real worker.

A test scripts it with JSON in the recipe's `system` field:

hold_at      wait after this step (or in "prepare" or "export") until the file `go` is in the folder
vanish_at    die without an event after this step, at every launch
deaf         ignore SIGTERM
helper       start a process that would outlive the worker
refuse       fail to prepare, with this message
broken       write exports that fail their check
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
spec = json.loads((folder / "job.json").read_text())
stop_requests = []


def emit(kind, **data):
    with (folder / "events.jsonl").open("a") as file:
        file.write("\n" + json.dumps({"kind": kind, **data}) + "\n")


def hold(script, place):
    while script.get("hold_at") == place and not (folder / "go").exists() and not stop_requests:
        time.sleep(0.01)


def prepare(recipe, script):
    emit("progress", stage="Tokenising", done=1, total=2)
    hold(script, "prepare")
    if stop_requests:
        return emit("stopped")
    if "refuse" in script:
        return emit("failed", message=script["refuse"], bad_input=True)
    prepared = json.loads(Path(__file__).with_name("stand_in_prepared.json").read_text())
    prepared["plan"]["learning"]["total_steps"] = recipe["max_steps"] or 6
    if recipe["method"] == "full":
        prepared["plan"]["execution"]["method"], prepared["exports"] = "full", ["merged"]
    return emit("finished", result=prepared)


def train(recipe, script):
    checkpoint, total = folder / "checkpoint", recipe["max_steps"] or 6
    start = int(checkpoint.read_text()) if checkpoint.exists() else 0
    (folder / "environment.json").write_text(json.dumps(dict(os.environ)))
    if script.get("helper"):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (folder / "helper").write_text(str(helper.pid))
    print(f"Training from step {start}")
    emit("engine", name="stock", reason="A stand-in.", token_budget=64, checkpointed_layers=0)
    emit("note", text="A note from the worker.", level="info", fix=None)
    emit("rewind", step=start)
    for step in range(start + 1, total + 1):
        emit("metric", step=step, total_steps=total, loss=1 / step, memory_bytes=1, tokens_per_second=9.0)
        if step in (3, 6):
            emit("evaluation", step=step, loss=2 / step)
        if step % (recipe["checkpoint_steps"] or total + 1) == 0:
            checkpoint.write_text(str(step))
            emit("checkpoint", step=step)
        if script.get("vanish_at") == step:
            os.kill(os.getpid(), signal.SIGKILL)
        hold(script, step)
        if stop_requests:
            checkpoint.write_text(str(step))
            return emit("stopped")
    write_result(script)
    method = "full" if recipe["method"] == "full" else "lora"
    return emit("finished", result={"method": method, "step_seconds": 3.0, "predicted_step_seconds": 2.0})


def write_result(script):
    (folder / "result" / "tokenizer").mkdir(parents=True)
    (folder / "result" / "weights").write_bytes(random.Random(0).randbytes(script.get("bytes", 100)))
    (folder / "result" / "script.json").write_text(json.dumps(script))
    (folder / "result" / "tokenizer" / "empty").touch()


def export(source, script):
    hold(script, "export")
    shutil.copytree(source, folder / "result", dirs_exist_ok=True)
    passed = not script.get("broken")
    checks = [{"name": "Outputs", "passed": passed, "detail": "They agree." if passed else "They differ."}]
    emit("finished", result={"format": spec["format"], "verified": passed, "checks": checks, "size_bytes": 1})


if spec["kind"] == "import":
    os.execv(sys.executable, [sys.executable, "-m", "tuneloft.worker", str(folder)])
elif spec["kind"] == "export":
    export(spec["source"], json.loads(Path(spec["source"], "script.json").read_text()))
else:
    script = json.loads(spec["recipe"]["system"] or "{}")
    deaf = script.get("deaf")
    signal.signal(signal.SIGTERM, signal.SIG_IGN if deaf else lambda *_: stop_requests.append(True))
    {"prepare": prepare, "train": train}[spec["kind"]](spec["recipe"], script)
