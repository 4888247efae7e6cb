"""Fills a studio of scripted workers with something for every page to show."""

import math
import random

from browsing import DOUBLES, finish_scripted, start_scripted
from studio_process import wait_until

from tuneloft.protocol.events import MetricEvent
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.rewards import StepCompletions, completions_file

REWARDS = ["correct_number", {"name": "length", "weight": 0.5}]
LONG_NAME = "support_escalations_of_the_third_quarter_deduplicated_and_relabelled_final"


def hold_scripted(studio, **settings):
    """The folder of a run that waits after its first step, for the test to report more in its name."""
    id = start_scripted(studio, {"hold_at": 1}, **settings)
    studio.wait_for_run(id, lambda run: run["step"])
    return JobFolder(studio.home / "jobs" / id)


def report_grpo_step(folder, step, texts=("It is 4", "Let me think about it for a while")):
    right = 1 - 1 / step
    answers = [
        {"text": text, "tokens": len(text), "stopped": not wrong, "advantage": 0.7 - 1.4 * wrong}
        | {"reward": 1.25 - wrong, "rewards": {"correct_number": 1 - wrong, "length": 0.5}}
        for wrong, text in enumerate(texts)
    ]
    group = {"row": step, "messages": [{"role": "user", "content": "2 + 2?"}], "answer": "4"}
    written = StepCompletions(step=step, groups=[group | {"completions": answers[::-1]}])
    completions_file(folder.path, step).parent.mkdir(exist_ok=True)
    completions_file(folder.path, step).write_text(written.model_dump_json())
    event = MetricEvent(
        step=step,
        reward=right + 0.25,
        rewards={"correct_number": right, "length": 0.5},
        completion_length=20 + 10 * math.sin(step),
        cut_off_share=0.5,
        no_spread_share=random.Random(step).randrange(4) / 4,
        ranks=[{"tokens": 100 + rank, "seconds": 1 + rank, "memory_bytes": 2**30} for rank in range(2)],
    )
    folder.append(event)


def furnish(studio, prefix=""):
    """The addresses of all pages, by name."""
    client = studio.client

    def begun(path, **options):
        return client.post(path, **options).headers["location"].removeprefix(prefix)

    def ended(path):
        return wait_until(lambda: (job := client.get(path).json())["status"] == "finished" and job)

    client.post("/datasets", files={"file": (f"{LONG_NAME}.csv", DOUBLES)})
    run = finish_scripted(studio, {"judged": True}, name=LONG_NAME, keep_checkpoints=1)
    dataset = studio.run(run)["dataset_id"]
    client.post(f"/runs/{run}/exports/adapter")
    export = client.get(f"/api/runs/{run}/exports").json()[0]["id"]
    ended(f"/api/exports/{export}")
    scoring = begun(f"/runs/{run}/score", data={"dataset": dataset})
    draft = begun(f"/runs/{run}/clone").removesuffix("/settings")
    wait_until(lambda: "Ready to train" in client.get(f"{draft}/review").text)
    sweep = begun(f"{draft}/sweep", data={"learning_rate": "1e-3, 1e-2"})
    wait_until(lambda: "2 of 2" in client.get(sweep).text)
    failed = start_scripted(studio, {"refuse": "The model has no chat template."})

    folder = hold_scripted(studio, rewards=REWARDS, max_steps=40)
    for step in range(2, 31):
        report_grpo_step(folder, step)
    grpo = studio.wait_for_run(folder.path.name, lambda run: run["step"] == 30)["id"]
    grpo_draft = begun(f"/runs/{grpo}/clone").removesuffix("/settings")
    client.post(f"{grpo_draft}/rewards/own", data={"use-length": "on"})
    client.post(f"{grpo_draft}/settings", data={"cluster_target": "slurm", "seed": "1"})
    return {
        **{
            name: f"/{name}"
            for name in ("datasets", "adapters", "playground", "hardware", "storage", "nowhere")
        },
        **{step: f"{draft}/{step}" for step in ("source", "data", "model", "review", "sweep", "make")},
        **{step: f"{grpo_draft}/{step}" for step in ("rewards", "settings")},
        **{name: f"/runs/{run}/{name}" for name in ("answers", "score", "suspects", "against", "edit")},
        "runs": "/",
        "dataset": f"/datasets/{dataset}",
        "row-editor": f"/datasets/{dataset}/rows/new",
        "run": f"/runs/{run}",
        **{f"run-{tab}": f"/runs/{run}?{tab}#show-{tab}" for tab in ("answers", "exports", "settings")},
        "failed-run": f"/runs/{failed}",
        "grpo-run": f"/runs/{grpo}",
        "completions": f"/runs/{grpo}/completions",
        "checkpoint": f"/runs/{run}/checkpoint?checkpoint=6",
        "export": f"/exports/{export}",
        "scoring": scoring,
        "ranking": sweep,
        "compare": f"/compare?run={run}&run={grpo}",
    }
