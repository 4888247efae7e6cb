"""Kills a studio's server and workers at random over a queue of runs, then checks that nothing was lost.

    python tests/soak.py [--seed 1] [--kills 50] [--stand-in]

It works in a scratch home, and kills only its own server and that home's workers. The seed fixes what is
killed and the pauses between; the moment that a kill hits also depends on the machine.
"""

import argparse
import random
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from studio_process import ENDED, TUNELOFT, StudioProcess, end_workers, wait_until, workers_of
from tiny_models import SMOL, make_model

from tuneloft.jobs import runs
from tuneloft.jobs.dispatcher import MAX_RESTARTS
from tuneloft.settings import Home
from tuneloft.store import adapters
from tuneloft.store.database import Store

sys.path.append(str(Path(__file__).with_name("core")))
import stand_ins

STEPS, QUEUED = 120, 2


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--stand-in", action="store_true", help="workers that compute nothing: much faster")
    return parser.parse_args()


def recipe_for(scratch, stand_in):
    (scratch / "doubles.csv").write_text(stand_ins.ROWS)
    settings = {"max_steps": STEPS, "checkpoint_steps": 5, "batch_size": 4, "holdout": 0}
    if stand_in:
        return stand_ins.scripted(scratch / "doubles.csv", {"seconds": 0.02, "helper": True}, **settings)
    model = make_model(scratch / "model", snapshot_download(SMOL, allow_patterns=["*.json", "*.txt"]))
    return {"model": str(model), "dataset": str(scratch / "doubles.csv"), **settings}


def active_runs(studio, store, recipe):
    """Topped up, so that there is always work to disturb."""
    while len(active := [run for run in runs.list_runs(store) if run.active]) < QUEUED:
        studio.client.post("/api/runs", json=recipe).raise_for_status()
    return [runs.get_run(store, run.id) for run in active]


def make_kills(studio, store, recipe, chance, count, longest_pause):
    """Gives what each kill was of."""
    for number in range(1, count + 1):
        what = chance.choices(["server", "worker", "both"], [5, 3, 2])[0]
        # Left to chance, nearly all kills would hit a worker that is still importing torch.
        in_training, pause = chance.random() < 0.6, chance.uniform(0, longest_pause)

        def can_strike(what=what, in_training=in_training):
            active = active_runs(studio, store, recipe)
            training = any(run.status == "running" and run.step and not run.restarts for run in active)
            # A run that is cut off again and again without a checkpoint is meant to fail.
            bearable = what == "server" or all(run.restarts < MAX_RESTARTS - 1 for run in active)
            return any(run.pid for run in active) and bearable and (training or not in_training) and active

        wait_until(can_strike, 1800)
        time.sleep(pause)
        oldest = wait_until(lambda: can_strike(in_training=False), 1800)[-1]
        if what != "worker":
            studio.kill()
        if what == "both":
            end_workers(studio.home)
        elif what == "worker":
            kill_leaders(studio.home)
        if what != "worker":
            studio.start()
        print(f"{number:3}: {what}, with {oldest.name} in {oldest.stage} at step {oldest.step}", flush=True)
        yield what


def kill_leaders(home):
    """And not what they started, which the studio has to clear up."""
    workers = workers_of(home)
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            if process.parent() not in workers:
                process.kill()


def check(store, reference):
    expected = [row["loss"] for row in runs.run_history(store, reference).metrics]
    shutil.rmtree(store.home.cache / "adapters")
    worst = 0.0
    for summary in runs.list_runs(store):
        history = runs.run_history(store, summary.id)
        assert summary.status == "finished", (summary.name, summary.error)
        assert [row["step"] for row in history.metrics] == list(range(1, STEPS + 1)), summary.name
        worst = max(
            worst, *(abs(row["loss"] - loss) for row, loss in zip(history.metrics, expected, strict=True))
        )
        # Rebuilding it checks every chunk's checksum.
        assert any(adapters.result_folder(store, history.run).iterdir()), summary.name
    assert worst < 1e-4, worst
    with closing(sqlite3.connect(store.home.database)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("PRAGMA foreign_key_check").fetchall() == []
    assert workers_of(store.home.root) == []
    return worst


def main(asked):
    scratch = Path(tempfile.mkdtemp(prefix="tuneloft-soak-"))
    print(f"Working in {scratch}, which stays if a check fails.", flush=True)
    recipe = recipe_for(scratch, asked.stand_in)
    with StudioProcess(scratch / "home", command=stand_ins.COMMAND if asked.stand_in else TUNELOFT) as studio:
        store = Store(Home(studio.home, studio.home / "jobs"))
        undisturbed = studio.client.post("/api/runs", json=recipe).raise_for_status().json()["id"]
        studio.wait_for_run(undisturbed, seconds=1800)
        pause = 1 if asked.stand_in else 4
        kills = Counter(make_kills(studio, store, recipe, random.Random(asked.seed), asked.kills, pause))
        wait_until(lambda: all(run.status in ENDED for run in runs.list_runs(store)), 3600)
        worst = check(store, undisturbed)
        print(f"After the kills {dict(kills)}, all {len(runs.list_runs(store)) - 1} runs finished.")
        print(f"No loss is further than {worst:.2g} from the undisturbed run's, and the database is sound.")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(options())
