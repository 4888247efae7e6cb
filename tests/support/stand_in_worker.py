"""A worker that speaks the job folder's protocol and computes nothing. Imports go to the real worker.

It reads and writes through the real types, so that it cannot drift from the real worker.

A test scripts it with JSON in the recipe's `system` field:

hold_at      wait after this step (or in "prepare" or "export") until the file `go` is in the folder
seconds      take this long over each step
save_at      start on a checkpoint of `bytes` after this step
weights      keep real checkpoints of made-up weights, on which the losses depend
vanish_at    die without an event after this step, at every launch
deaf         ignore requests to stop
helper       start a process that would outlive the worker
refuse       fail to prepare, with this message
findings     what the audit finds
judged       end with a verdict
model_in     for a cluster, where the model is said to be
broken       write exports that fail their check
unchecked    write exports that could not be checked, for this reason

Chat goes to `stand_in_chat.py`. The held-out loss is lowest at a learning rate of 0.001.
"""

import atexit
import gc
import json
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tuneloft.data.audit.report import Finding
from tuneloft.data.records import RecordWriter
from tuneloft.protocol import events, specs
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.results import Check, ExportReport, Outcome, Prepared, PushReport
from tuneloft.protocol.suspects import SUSPECTS, Suspects
from tuneloft.protocol.verdict import ANSWERS, Answer, AnsweredRow, Comparison, Scores, Verdict

job = JobFolder(Path(sys.argv[1]))
folder, spec = job.path, job.read_spec()
stop_requests = []


def finish(result):
    job.append(events.FinishedEvent(result=result.model_dump(mode="json")))


def told_to_stop():
    return stop_requests or (spec.kind == "train" and not deaf and job.stop_request.exists())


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
    job.append(events.ProgressEvent(stage="Tokenising", done=1, total=2))
    hold(script, "prepare")
    if stop_requests:
        return job.append(events.StoppedEvent())
    if "refuse" in script:
        return job.append(events.FailedEvent(message=script["refuse"], bad_input=True))
    prepared = Prepared.model_validate_json(Path(__file__).with_name("stand_in_prepared.json").read_bytes())
    prepared.audit.findings = [Finding(**finding) for finding in script.get("findings", ())]
    prepared.plan.learning.total_steps = recipe.max_steps or 6
    prepared.plan.learning.learning_rate = recipe.learning_rate or 0.001
    prepared.exports = ["adapter", "merged", "gguf"]
    if recipe.cluster:
        kind = {"h100": "cuda", "mi300x": "rocm"}.get(spec.card, "cpu")
        prepared.plan.device = prepared.plan.device.model_copy(update={"kind": kind})
        prepared.model.path = Path(script.get("model_in", folder))
    if recipe.method == "full":
        prepared.plan.execution.method, prepared.exports = "full", ["merged"]
    return finish(prepared)


def save(step):
    (folder / "checkpoint.new").write_text(str(step))
    (folder / "checkpoint.new").replace(folder / "checkpoint")
    job.append(events.CheckpointEvent(step=step))


def train(recipe, script):
    meet_the_other_ranks()
    checkpoint, total = folder / "checkpoint", recipe.max_steps or 6
    start, weights, keep = int(checkpoint.read_text()) if checkpoint.exists() else 0, None, save
    if script.get("weights"):
        weights = runpy.run_path(str(Path(__file__).with_name("stand_in_weights.py")))["Weights"](job)
        start, keep = weights.resumed_step, weights.save
    (folder / "environment.json").write_text(json.dumps(dict(os.environ)))
    if script.get("helper"):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (folder / "helper").write_text(str(helper.pid))
    print(f"Training from step {start}", flush=True)
    job.append(events.EngineEvent(name="stock", reason="A stand-in.", token_budget=64, checkpointed_layers=0))
    job.append(events.NoteEvent(text="A note from the worker.", level="info", fix=None))
    job.append(events.RewindEvent(step=start))
    for step in range(start + 1, total + 1):
        loss = weights.take_step() if weights else 1 / step
        figures = {"loss": loss, "memory_bytes": 1, "tokens_per_second": 9.0}
        job.append(events.MetricEvent(step=step, total_steps=total, **figures))
        if step in (3, 6):
            loss = 2 / step + abs((recipe.learning_rate or 0.001) - 0.001)
            job.append(events.HeldOutEvent(step=step, loss=loss))
            sample = {"row": 1, "prompt": "What is 1 doubled?", "reference": "2", "answer": f"Try {step}"}
            job.append(events.SamplesEvent(step=step, samples=[sample]))
        if step % (recipe.checkpoint_steps or total + 1) == 0 and (step < total or not weights):
            keep(step)
        if script.get("save_at") == step:
            (job.checkpoints / "unfinished").mkdir(parents=True)
            (job.checkpoints / "unfinished" / "weights").write_bytes(bytes(script["bytes"]))
        time.sleep(script.get("seconds", 0))
        if script.get("vanish_at") == step:
            os.kill(os.getpid(), signal.SIGKILL)
        hold(script, step)
        if told_to_stop():
            keep(step)
            return job.append(events.StoppedEvent())
    write_result(script)
    if weights:
        weights.checkpoints.tidy()
    method = "full" if recipe.method == "full" else "lora"
    for step in range(total, 0, -1)[: recipe.keep_checkpoints]:
        shutil.copytree(job.result, job.checkpoint(step))
    outcome = Outcome(
        method=method,
        step=total,
        result_step=3 if recipe.keep_best else total,
        loss=1 / total,
        held_out_loss=None,
        step_seconds=3.0,
        predicted_step_seconds=2.0,
        peak_bytes=1,
        verdict=evaluate(3) if script.get("judged") else None,
    )
    if outcome.verdict:
        nothing = {"standing_out": 0, "unlikely": [], "conflicting": 0, "conflicts": [], "typical_loss": None}
        found = Suspects(rows=9, scored=0, coverage="A stand-in scores no rows.", seconds=0, **nothing)
        (folder / SUSPECTS).write_text(found.model_dump_json())
    return finish(outcome)


def evaluate(answered):
    base, tuned = (Answer(text=text, stopped=True, score=0, loss=1) for text in ("Hm", "<b>2"))
    with RecordWriter(folder / ANSWERS) as answers:
        for row in range(answered):
            asked = [{"role": "user", "content": f"What is {row} doubled?"}]
            both = AnsweredRow(row=row, messages=asked, reference="2", base=base, tuned=tuned, change="same")
            answers.add(row, both.model_dump())
    return Verdict(
        base=Scores(loss=2, perplexity=7.39, exact_match=0),
        tuned=Scores(loss=1, perplexity=2.72, exact_match=1),
        conclusion="better",
        sentence="The tuned model is better.",
        comparisons=[
            Comparison(name="loss", rows=9, base=2, tuned=1, interval=(-1.5, -0.5), change="better")
        ],
        measure="exact_match",
        rows=9,
        answered=answered,
        coverage="A stand-in answered.",
        warnings=[],
        seconds=1,
    )


def write_result(script):
    (job.result / "tokenizer").mkdir(parents=True, exist_ok=True)
    (job.result / "weights").write_bytes(random.Random(0).randbytes(script.get("bytes", 100)))
    (job.result / "script.json").write_text(json.dumps(script))
    (job.result / "tokenizer" / "empty").touch()


def export(source, script):
    hold(script, "export")
    shutil.copytree(source, job.result, dirs_exist_ok=True)
    passed = not script.get("broken")
    check = Check(name="Outputs", passed=passed, detail="They agree." if passed else "They differ.")
    unchecked = script.get("unchecked")
    verified = passed and not unchecked
    finish(
        ExportReport(format=spec.format, verified=verified, checks=[check], unchecked=unchecked, size_bytes=1)
    )


match spec:
    case specs.ImportSpec() | specs.GenerateSpec() | specs.TrialSpec(kind="try"):
        runpy.run_module("tuneloft.worker", run_name="__main__")
    case specs.ChatSpec():
        runpy.run_path(str(Path(__file__).with_name("stand_in_chat.py")))
    # Only a test that has set up its own server may send anything: fuzzing makes addresses up.
    case specs.AskSpec() if spec.recipe.system == json.dumps({"asks": True}):
        runpy.run_module("tuneloft.worker", run_name="__main__")
    case specs.AskSpec():
        finish(evaluate(3))
    case specs.EvaluateSpec():
        finish(evaluate(5 if spec.answers is None else spec.answers))
    case specs.PushSpec():
        finish(PushReport(url=f"https://hub.invalid/{spec.repo}", private=spec.private))
    case specs.FetchSpec():
        job.append(events.FailedEvent(message="llama.cpp was not installed."))
    case specs.ExportSpec():
        export(spec.source, json.loads((spec.source / "script.json").read_text()))
    case _:
        script = json.loads(spec.recipe.system or "{}")
        deaf = script.get("deaf")
        signal.signal(signal.SIGTERM, signal.SIG_IGN if deaf else lambda *_: stop_requests.append(True))
        {"prepare": prepare, "train": train}[spec.kind](spec.recipe, script)

# Or Python would search the libraries for garbage on its way out, which takes longer than the job.
gc.freeze()
