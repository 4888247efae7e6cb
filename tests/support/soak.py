"""Disturbs a studio at random over a queue of runs, then checks that nothing was lost.

    python tests/support/soak.py [--seed 1] [--faults 200] [--minutes M] [--stand-in]

It kills the server, its workers or both, tears checkpoints and fills the disk. The home is on a small disk of
its own, and only its own server and that home's workers are killed. The seed fixes the faults and the pauses
between; the moment that a fault hits also depends on the machine.
"""

import argparse
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
import stand_ins
from small_disk import Filler, SmallDisk
from stand_in_weights import TEARS
from studio_process import TUNELOFT, StudioProcess, end_workers, wait_until, workers_of

from tuneloft.files import files_in
from tuneloft.home import Home
from tuneloft.queue.endings import MAX_RESTARTS
from tuneloft.queue.waiting import register
from tuneloft.service import runs
from tuneloft.store import adapters
from tuneloft.store.database import Store

STEPS, QUEUED = 120, 2
# How often each is drawn.
FAULTS = {
    "server": 3,
    "worker": 2,
    "both": 1,
    "torn checkpoint": 2,
    "full disk": 1,
    "full disk, no server": 1,
}
PATIENCE_SECONDS = 1800
# Met in a write, or by the plan's check of the room that a run needs.
FULL_DISK = re.compile(r" is full\. |^The run needs .* on the disk of ")


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="make no new fault after this")
    parser.add_argument("--stand-in", action="store_true", help="workers with made-up weights: much faster")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    asked.megabytes = 100 + asked.faults * (1 if asked.stand_in else 5)
    return asked


def recipe_for(scratch, stand_in):
    (scratch / "doubles.csv").write_text(stand_ins.ROWS)
    settings = {"max_steps": STEPS, "checkpoint_steps": 5, "batch_size": 4, "holdout": 0}
    if stand_in:
        script = {"seconds": 0.02, "helper": True, "weights": True}
        return stand_ins.scripted(scratch / "doubles.csv", script, **settings)
    # These take seconds to import.
    from tiny_models import SMOL, make_model

    from tuneloft.models.snapshots import find_model

    model = make_model(scratch / "model", find_model(SMOL).snapshot.path)
    return {"model": str(model), "dataset": str(scratch / "doubles.csv"), **settings}


class Soak:
    def __init__(self, studio, recipe, asked):
        self.studio, self.recipe, self.chance = studio, recipe, random.Random(asked.seed)
        self.store = Store(Home(studio.home, studio.home / "jobs"))
        self.disk = Filler(studio.home, asked.megabytes)
        self.longest_pause = 1 if asked.stand_in else 4
        self.resumed = 0

    def start_run(self):
        return self.studio.client.post("/api/runs", json=self.recipe).raise_for_status().json()["id"]

    def active_runs(self, at_least=QUEUED):
        """Topped up, so that there is always work to disturb. Only a full disk may fail a run."""
        listed = runs.list_runs(self.store)
        for run in listed:
            if not run.active and run.status != "finished":
                assert FULL_DISK.search(run.error), (run.name, run.error)
            if run.status == "failed":
                self.studio.client.post(f"/api/runs/{run.id}/resume").raise_for_status()
                self.resumed += 1
        ids = [run.id for run in listed if run.status != "finished"]
        ids += [self.start_run() for _ in range(at_least - len(ids))]
        return [runs.get_run(self.store, id) for id in ids]

    def target(self, what, in_training):
        """The run with the oldest worker, if this is a time to strike."""
        active = self.active_runs()
        # A run that is cut off again and again without a checkpoint is meant to fail.
        if what != "server" and any(run.restarts >= MAX_RESTARTS - 1 for run in active):
            return None
        at_work = [run for run in active if run.pid]
        if in_training:
            at_work = [run for run in at_work if run.status == "running" and run.step and not run.restarts]
        return min(at_work, key=lambda run: run.launched_at, default=None)

    def make_fault(self):
        """Gives its kind, and what it met."""
        (what,) = self.chance.choices(list(FAULTS), list(FAULTS.values()))
        # Left to chance, nearly all faults would hit a worker that is still importing torch.
        in_training, pause = self.chance.random() < 0.6, self.chance.uniform(0, self.longest_pause)
        details = random.Random(self.chance.random())
        wait_until(lambda: self.target(what, in_training), PATIENCE_SECONDS)
        time.sleep(pause)
        run, detail = wait_until(lambda: self.target(what, False), PATIENCE_SECONDS), ""
        if what == "torn checkpoint":
            run, detail = wait_until(lambda: self.tear(details), PATIENCE_SECONDS)
        elif what == "worker":
            kill_leaders(self.studio.home)
        elif what.startswith("full disk"):
            detail = self.fill(details.choice([0, 0, 0.1, 0.5]), with_server=what == "full disk")
        else:
            self.kill_server()
            if what == "both":
                end_workers(self.studio.home)
            self.studio.start()
        return what, f"{run.name} in {run.stage} at step {run.step}{detail}"

    def kill_server(self):
        # Our own connections would keep the files that the next server has to make.
        self.store.engine.dispose()
        self.studio.kill()

    def tear(self, chance):
        """As a power cut may: the worker dies, and its newest checkpoint is not what it wrote."""
        run = self.target("torn checkpoint", in_training=True)
        if not run or not self.store.folder(run).kept_steps() or run.step > STEPS - 10:
            return None
        try:
            (worker := psutil.Process(run.pid)).suspend()
        except psutil.NoSuchProcess:
            return None
        wait_until(lambda: not worker.is_running() or worker.status() in ("stopped", "zombie"))
        folder, how = self.store.folder(run), chance.choice(list(TEARS))
        if not folder.kept_steps() or folder.result.exists():
            worker.resume()
            return None
        newest = folder.checkpoint(folder.kept_steps()[-1])
        file = chance.choice([file for file in files_in(newest) if file.stat().st_size])
        TEARS[how](file)
        worker.kill()
        return run, f": {newest.name}/{file.name} {how}"

    def fill(self, megabytes, with_server):
        """Until no worker is left, or for as long as the workers do without room."""
        if not with_server:
            self.kill_server()
        self.disk.leave_free(megabytes)
        until = time.monotonic() + 5 * self.longest_pause
        wait_until(lambda: not at_work(self.store.home) or time.monotonic() > until)
        if not with_server:
            self.disk.leave_free(0)
            self.studio.start()
        time.sleep(0.5)
        self.studio.client.get("/api/runs").raise_for_status()
        self.studio.client.get("/api/storage").raise_for_status()
        self.disk.make_room()
        return f": {megabytes} MB left"


def at_work(home):
    """Without the workers that wait for a job."""
    waiting = {str(one.place.path) for one in register.listed(home)}
    return [one for one in workers_of(home.root) if one.info["environ"]["TUNELOFT_JOB"] not in waiting]


def kill_leaders(home):
    """And not what they started, which the studio has to clear up."""
    workers = workers_of(home)
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            if process.parent() not in workers:
                process.kill()


def check(store, reference):
    """Gives the furthest that a loss is from the reference's, and how often a run went back."""
    expected = [row["loss"] for row in runs.run_history(store, reference).metrics]
    shutil.rmtree(store.home.cache / "adapters")
    worst, went_back = 0.0, 0
    for summary in runs.list_runs(store):
        history = runs.run_history(store, summary.id)
        assert summary.status == "finished", (summary.name, summary.error)
        assert [row["step"] for row in history.metrics] == list(range(1, STEPS + 1)), summary.name
        worst = max(
            worst, *(abs(row["loss"] - loss) for row, loss in zip(history.metrics, expected, strict=True))
        )
        went_back += store.folder(summary).events.read_text().count("The run goes back to")
        # Rebuilding it checks every chunk's checksum.
        assert any(adapters.result_folder(store, history.run).iterdir()), summary.name
    assert worst < 1e-4, worst
    with closing(sqlite3.connect(store.home.database)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("PRAGMA foreign_key_check").fetchall() == []
    assert at_work(store.home) == []
    return worst, went_back


def soak_inside(scratch, asked):
    started, recipe = time.monotonic(), recipe_for(scratch, asked.stand_in)
    with StudioProcess(scratch / "home", command=stand_ins.COMMAND if asked.stand_in else TUNELOFT) as studio:
        soak, made = Soak(studio, recipe, asked), Counter()
        undisturbed = studio.wait_for_run(soak.start_run(), seconds=PATIENCE_SECONDS)["id"]
        while made.total() < asked.faults and time.monotonic() - started < 60 * asked.minutes:
            what, met = soak.make_fault()
            made[what] += 1
            print(f"{made.total():3}: {what}, with {met}", flush=True)
        wait_until(lambda: not soak.active_runs(at_least=0), PATIENCE_SECONDS)
        worst, went_back = check(soak.store, undisturbed)
        finished, minutes = len(runs.list_runs(soak.store)) - 1, (time.monotonic() - started) / 60
    print(f"After {made.total()} faults in {minutes:.0f} min, all {finished} runs finished: {dict(made)}.")
    print(f"Gone back past a torn checkpoint: {went_back}. Resumed after a full disk: {soak.resumed}.")
    print(f"No loss is further than {worst:.2g} from the undisturbed run's, and the database is sound.")


def main(asked):
    scratch = Path(tempfile.mkdtemp(prefix="tuneloft-soak-"))
    print(f"Working in {scratch}, which stays if a check fails.", flush=True)
    with SmallDisk(scratch / "home", asked.megabytes) as disk:
        again = [sys.executable, Path(__file__).resolve(), *sys.argv[1:], "--inside", scratch]
        if status := subprocess.run([*disk.inside, *again]).returncode:
            disk.make_room()
            shutil.copytree(disk.path, scratch / "home", dirs_exist_ok=True)
            sys.exit(status)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    asked = options()
    if asked.inside:
        soak_inside(asked.inside, asked)
    else:
        main(asked)
