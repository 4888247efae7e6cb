"""A worker that speaks the job folder's protocol and computes nothing. Imports go to the real worker.

A test scripts it with JSON in the recipe's `system` field:

hold_at      wait after this step (or in "prepare" or "export") until the file `go` is in the folder
seconds      take this long over each step
save_at      start on a checkpoint of `bytes` after this step
vanish_at    die without an event after this step, at every launch
deaf         ignore requests to stop
helper       start a process that would outlive the worker
refuse       fail to prepare, with this message
judged       end with a verdict
model_in     for a cluster, where the model is said to be
broken       write exports that fail their check

Chat goes to `stand_in_chat.py`. The held-out loss is lowest at a learning rate of 0.001.
"""

import atexit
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


def told_to_stop():
    return stop_requests or (spec["kind"] == "train" and not deaf and (folder / "stop").exists())


def hold(script, place):
    while script.get("hold_at") == place and not (folder / "go").exists() and not told_to_stop():
        time.sleep(0.01)


def wait_and_remove(file):
    while not file.exists():
        time.sleep(0.01)
    file.unlink()


def meet_the_other_ranks():
    """Rank 0 does the work. The others only stay for as long as it does."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        (folder / f"rank-{rank}.json").write_text(json.dumps({"pid": os.getpid(), **os.environ}))
        (folder / f"over-{rank}").unlink(missing_ok=True)
        (folder / f"here-{rank}").touch()
        wait_and_remove(folder / f"over-{rank}")
        sys.exit()
    for other in range(1, size):
        wait_and_remove(folder / f"here-{other}")
        atexit.register((folder / f"over-{other}").touch)


def prepare(recipe, script):
    emit("progress", stage="Tokenising", done=1, total=2)
    hold(script, "prepare")
    if stop_requests:
        return emit("stopped")
    if "refuse" in script:
        return emit("failed", message=script["refuse"], bad_input=True)
    prepared = json.loads(Path(__file__).with_name("stand_in_prepared.json").read_text())
    prepared["plan"]["learning"]["total_steps"] = recipe["max_steps"] or 6
    prepared["plan"]["learning"]["learning_rate"] = recipe["learning_rate"] or 0.001
    prepared["exports"] = ["adapter", "merged", "gguf"]
    if recipe["cluster"]:
        prepared["plan"]["device"]["kind"] = {"h100": "cuda", "mi300x": "rocm"}.get(spec["card"], "cpu")
        prepared["model"]["path"] = script.get("model_in", str(folder))
    if recipe["method"] == "full":
        prepared["plan"]["execution"]["method"], prepared["exports"] = "full", ["merged"]
    return emit("finished", result=prepared)


def save(step):
    (folder / "checkpoint.new").write_text(str(step))
    (folder / "checkpoint.new").replace(folder / "checkpoint")
    emit("checkpoint", step=step)


def train(recipe, script):
    meet_the_other_ranks()
    checkpoint, total = folder / "checkpoint", recipe["max_steps"] or 6
    start = int(checkpoint.read_text()) if checkpoint.exists() else 0
    (folder / "environment.json").write_text(json.dumps(dict(os.environ)))
    if script.get("helper"):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (folder / "helper").write_text(str(helper.pid))
    print(f"Training from step {start}", flush=True)
    emit("engine", name="stock", reason="A stand-in.", token_budget=64, checkpointed_layers=0)
    emit("note", text="A note from the worker.", level="info", fix=None)
    emit("rewind", step=start)
    for step in range(start + 1, total + 1):
        emit("metric", step=step, total_steps=total, loss=1 / step, memory_bytes=1, tokens_per_second=9.0)
        if step in (3, 6):
            emit("evaluation", step=step, loss=2 / step + abs((recipe["learning_rate"] or 0.001) - 0.001))
            sample = {"row": 1, "prompt": "What is 1 doubled?", "reference": "2", "answer": f"Try {step}"}
            emit("samples", step=step, samples=[sample])
        if step % (recipe["checkpoint_steps"] or total + 1) == 0:
            save(step)
        if script.get("save_at") == step:
            (folder / "checkpoints" / "unfinished").mkdir(parents=True)
            (folder / "checkpoints" / "unfinished" / "weights").write_bytes(bytes(script["bytes"]))
        time.sleep(script.get("seconds", 0))
        if script.get("vanish_at") == step:
            os.kill(os.getpid(), signal.SIGKILL)
        hold(script, step)
        if told_to_stop():
            save(step)
            return emit("stopped")
    write_result(script)
    method = "full" if recipe["method"] == "full" else "lora"
    for step in range(total, 0, -1)[: recipe["keep_checkpoints"]]:
        shutil.copytree(folder / "result", folder / "checkpoints" / f"step-{step}")
    result = {"method": method, "step_seconds": 3.0, "predicted_step_seconds": 2.0}
    best = {"result_step": 3} if recipe["keep_best"] else {}
    return emit("finished", result={**result, **best, "verdict": judge(3) if script.get("judged") else None})


def judge(answered):
    from tuneloft.data.records import RecordWriter
    from tuneloft.verdict import ANSWERS

    with RecordWriter(folder / ANSWERS) as answers:
        for row in range(answered):
            base, tuned = ({"text": text, "stopped": True, "score": 0, "loss": 1} for text in ("Hm", "<b>2"))
            asked = {"messages": [{"role": "user", "content": f"What is {row} doubled?"}], "reference": "2"}
            answers.add(row, {"row": row, **asked, "base": base, "tuned": tuned, "change": "same"})
    loss = {"name": "loss", "rows": 9, "base": 2, "tuned": 1, "interval": [-1.5, -0.5], "change": "better"}
    return {
        "base": {"loss": 2, "perplexity": 7.39, "exact_match": 0},
        "tuned": {"loss": 1, "perplexity": 2.72, "exact_match": 1},
        "conclusion": "better",
        "sentence": "The tuned model is better.",
        "comparisons": [loss],
        "measure": "exact_match",
        "rows": 9,
        "answered": answered,
        "coverage": "A stand-in answered.",
        "warnings": [],
        "seconds": 1,
    }


def write_result(script):
    (folder / "result" / "tokenizer").mkdir(parents=True, exist_ok=True)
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
elif spec["kind"] == "chat":
    os.execv(sys.executable, [sys.executable, str(Path(__file__).with_name("stand_in_chat.py")), str(folder)])
elif spec["kind"] == "evaluate":
    emit("finished", result=judge(5 if spec["answers"] is None else spec["answers"]))
elif spec["kind"] == "push":
    emit("finished", result={"url": f"https://hub.invalid/{spec['repo']}", "private": spec["private"]})
elif spec["kind"] == "fetch":
    emit("failed", message="llama.cpp was not installed.", bad_input=False)
elif spec["kind"] == "export":
    export(spec["source"], json.loads(Path(spec["source"], "script.json").read_text()))
else:
    script = json.loads(spec["recipe"]["system"] or "{}")
    deaf = script.get("deaf")
    signal.signal(signal.SIGTERM, signal.SIG_IGN if deaf else lambda *_: stop_requests.append(True))
    {"prepare": prepare, "train": train}[spec["kind"]](spec["recipe"], script)
