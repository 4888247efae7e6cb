"""One job's trouble holds up no other, and a job or a server that stands still says so."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import soak
import stand_ins
from small_disk import SmallDiskStudio, needs_namespaces
from stand_in_weights import TEARS
from studio_process import StudioProcess, environment_for, is_gone, wait_until, workers_of

from tuneloft.protocol.events import FailedEvent
from tuneloft.queue import endings, follower, kinds, stalls, turns
from tuneloft.queue.dispatcher import Dispatcher
from tuneloft.service import playground, runs
from tuneloft.store import database, history
from tuneloft.store.database import Store, StoreError
from tuneloft.store.suspension import is_suspended
from tuneloft.store.tables import Run
from tuneloft.worker.reporting import progress_reporter


def execute(store, statement, *values):
    with closing(sqlite3.connect(store.home.database)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def notes(queue, run):
    return " ".join(note["text"] for note in queue.history(run).notes)


def test_a_run_goes_back_past_a_torn_checkpoint_to_the_same_losses(queue):
    expected = [row["loss"] for row in queue.history(queue.finished({"weights": True})).metrics]
    run = queue.until_step(queue.start({"weights": True, "hold_at": 5}, checkpoint_steps=2), 5)
    folder = queue.store.folder(run)
    TEARS["one byte changed"](folder.checkpoint(4) / "optimizer.pt")
    (folder.checkpoints / "step-10.bad").mkdir()
    os.kill(run.pid, signal.SIGKILL)
    queue.release(run)

    assert queue.until(run).status == "finished"
    assert [row["loss"] for row in queue.history(run).metrics] == expected
    assert "fails its checksum. The run goes back to the checkpoint of step 2." in notes(queue, run)


@pytest.mark.parametrize("column", ["recipe", "progress", "queued_at"])
def test_a_row_that_cannot_be_read_fails_alone(queue, column):
    spoilt, other = queue.start(), queue.start(max_steps=1)
    execute(queue.store, f"UPDATE run SET {column} = '{{\"cut' WHERE id = ?", spoilt.id)

    assert queue.until(other).status == "finished"
    ((status, error),) = execute(queue.store, "SELECT status, error FROM run WHERE id = ?", spoilt.id)
    assert status == "failed" and "cannot be read" in error


@pytest.mark.parametrize("step", ["spec", "accept"])
def test_a_job_that_raises_in_the_dispatcher_fails_alone(queue, monkeypatch, step):
    spoilt, other = queue.start(), queue.start(max_steps=1)
    sound = getattr(kinds.RunKind, step)

    def unsound(self, store, job, *rest):
        return {}["method"] if job.id == spoilt.id else sound(self, store, job, *rest)

    monkeypatch.setattr(kinds.RunKind, step, unsound)

    assert queue.until(other).status == "finished"
    assert "could not attend to this job (KeyError: 'method')" in queue.until(spoilt).error


def test_a_worker_that_cannot_be_followed_for_a_while_trains_on(queue, monkeypatch):
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    with monkeypatch.context() as patch:
        patch.setattr(follower, "_read_log", lambda folder, _: folder.path.read_bytes())
        queue.until(run, lambda _: "keeps trying" in notes(queue, run))
    assert queue.now(run).pid == run.pid
    queue.release(run)

    assert queue.until(run).status == "finished"
    assert notes(queue, run).count("keeps trying") == 1


def test_an_earlier_workers_unread_ending_does_not_end_the_next(queue):
    run = queue.start({"hold_at": "prepare"})
    queue.store.folder(run).append(FailedEvent(message="The disk is full."))

    assert queue.until(run, lambda run: run.progress).ending is None


def test_a_worker_that_has_loaded_no_weights_does_not_blame_the_model(queue, monkeypatch):
    monkeypatch.setattr(endings, "MAX_RESTARTS", 0)
    run = queue.until(queue.start({"hold_at": "prepare"}), lambda run: run.progress)
    os.kill(run.pid, signal.SIGKILL)

    assert "close other programs or split any very long rows, and" in queue.until(run).error


def silent_for(queue, run, seconds):
    then = time.time() - seconds
    os.utime(queue.store.folder(run).events, (then, then))
    with queue.store.write() as session:
        session.get_one(Run, run.id).launched_at -= timedelta(seconds=seconds)
    queue.dispatcher.tick()
    return queue.now(run)


def test_a_silent_worker_says_so_until_it_speaks_again(queue):
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    with queue.store.write() as session:
        step = {"step": 2, "seconds": 60.0, "seconds_left": 240.0}
        history.record_metrics(session, session.get_one(Run, run.id), [step])

    slow = silent_for(queue, run, 200)
    assert (slow.progress, slow.seconds_left) == (None, 240)
    hung = silent_for(queue, run, 725)
    assert (hung.status, hung.progress["stage"], hung.seconds_left) == (
        "running",
        "No progress for 12 min",
        None,
    )
    assert "stop the run and resume it" in hung.progress["stalled"]
    assert silent_for(queue, run, 0).progress is None


def test_other_work_may_be_silent_for_longer_and_keeps_its_progress(queue):
    run = queue.until(queue.start({"hold_at": "prepare"}), lambda run: run.progress)

    assert silent_for(queue, run, 300).progress == run.progress
    assert "It last reported: Tokenising." in silent_for(queue, run, 700).progress["stalled"]
    assert silent_for(queue, run, 0).progress == run.progress


def test_a_download_that_stands_still_is_not_reported_as_progress(queue, monkeypatch):
    monkeypatch.setattr("tuneloft.worker.reporting.PROGRESS_SECONDS", -1)
    folder = queue.store.folder(queue.start())
    report = progress_reporter(folder)
    for done in (1, 1, 1, 2):
        report("Downloading", done, 9)

    assert [event.done for event, _ in folder.read()] == [1, 2]


def test_a_suspended_worker_is_named_and_can_be_stopped(queue, monkeypatch):
    monkeypatch.setattr(stalls, "SUSPENDED_SECONDS", 0)
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    os.kill(run.pid, signal.SIGSTOP)

    assert f"kill -CONT {run.pid}" in queue.until(run, lambda run: run.progress).progress["stalled"]
    runs.stop_run(queue.store, run.id)
    assert queue.until(run).status == "stopped"
    assert (queue.store.folder(run).path / "checkpoint").read_text() == "2"


@contextmanager
def suspended_after(statement, file):
    script = f"import filelock, os, sqlite3, sys; file = sys.argv[1]; {statement}; os.kill(os.getpid(), 19)"
    with subprocess.Popen([sys.executable, "-c", script, file]) as process:
        try:
            wait_until(lambda: is_suspended(process.pid))
            yield f"`kill -CONT {process.pid}`"
        finally:
            process.kill()


def test_whoever_is_suspended_with_a_lock_is_named(store, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.1)
    store, lock = Store(store.home), "held = filelock.FileLock(file); held.acquire()"

    with suspended_after(lock, store.home.root / "dispatcher.lock") as fix:
        dispatcher = Dispatcher(store, only=[])
        dispatcher.tick()
        assert fix in dispatcher.trouble
    writing = "held = sqlite3.connect(file); held.execute('BEGIN IMMEDIATE')"
    with suspended_after(writing, store.home.database) as fix, pytest.raises(StoreError, match=fix):
        runs.stop_run(store, "any")
    with (
        suspended_after(lock, store.home.root / "migration.lock") as fix,
        pytest.raises(StoreError, match=fix),
    ):
        Store(store.home)


def test_a_command_trains_beside_a_suspended_server(tuneloft, recipe, queue, monkeypatch):
    monkeypatch.setattr(turns, "ASLEEP_AFTER_SECONDS", 0)
    home = queue.store.home.root
    (home / "server.beat").touch()
    with suspended_after("held = filelock.FileLock(file); held.acquire()", home / "server.lock") as fix:
        status, printed, remarks = tuneloft("train", recipe())

    assert status == 0 and "finished" in printed
    assert remarks.count(fix) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_the_playgrounds_worker_leaves_with_the_studio(store, how):
    with StudioProcess(store.home.root, command=stand_ins.COMMAND) as studio:
        playground.wake(store)
        worker = wait_until(lambda: (chat := playground.look(store)).socket and chat)
        studio.process.send_signal(how)

        wait_until(lambda: is_gone(worker.pid), 60)
        studio.process.wait()
        Dispatcher(store, only=[]).tick()
        assert playground.look(store).status == "stopped"
        assert not Path(worker.socket).exists()


@pytest.mark.slow
def test_a_disk_that_filled_while_no_server_ran_can_be_cleared_up(tmp_path):
    with SmallDiskStudio(tmp_path, 200, stand_ins.COMMAND) as studio:

        def start(script, **settings):
            recipe = stand_ins.scripted(dataset, script, **settings)
            return studio.client.post("/api/runs", json=recipe).raise_for_status().json()["id"]

        def command(*arguments):
            studio.leave_free(0)
            done = subprocess.run(
                [*studio.command, *arguments, "--json"], env=environment_for(tmp_path), capture_output=True
            )
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        dataset = studio.client.post("/api/datasets", files={"file": ("a.csv", stand_ins.ROWS)}).json()["id"]
        large, later = (studio.wait_for_run(start({"bytes": size * 2**20}))["id"] for size in (30, 20))
        dead = start({"hold_at": 2}, max_steps=30_000)
        studio.wait_for_run(dead, lambda run: run["step"] == 2)
        waiting = start({})
        studio.wait_for_run(waiting, lambda run: run["stage"] == "train")
        # A command that ends leaves none of the files that SQLite needs beside the database.
        studio.process.terminate()
        studio.process.wait()
        subprocess.run([*studio.command, "runs"], env=environment_for(tmp_path), check=True)
        (studio.disk / "jobs" / dead / "go").touch()
        wait_until(lambda: (studio.disk / "jobs" / dead / "events.jsonl").stat().st_size > 5 * 2**20)
        studio.leave_free(0)
        wait_until(lambda: not workers_of(tmp_path))

        assert {run["id"]: run["status"] for run in command("runs")}[dead] == "failed"
        studio.leave_free(0)
        studio.start()
        assert "is full. Free some space and resume" in studio.run(dead)["error"]
        assert "is full. Free some space and resume" in studio.wait_for_run(waiting)["error"]
        studio.kill()
        command("storage", "--free", "cache")
        assert command("storage", "--free", f"run:{large}")["disks"][0]["free_bytes"] > 10 * 2**20

        studio.make_room()
        studio.start()
        studio.client.post(f"/api/runs/{dead}/resume").raise_for_status()
        assert studio.wait_for_run(dead)["step"] == 30_000
        assert studio.run(later)["status"] == "finished"
        assert (studio.disk / "reserve").stat().st_size == 16 * 2**20


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    needs_namespaces()
    command = [sys.executable, soak.__file__, "--stand-in", "--seed", "161", "--faults", "3"]

    done = subprocess.run(
        command, env={**os.environ, "TMPDIR": str(tmp_path)}, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "{'both': 1, 'torn checkpoint': 1, 'full disk': 1}" in done.stdout
    assert "Gone back past a torn checkpoint: 1." in done.stdout
