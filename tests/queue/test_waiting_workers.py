"""When workers wait, and when they leave. They run the real loop, around stand-in libraries and jobs."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import pytest
import stand_ins
from studio_process import is_gone, wait_until

from tuneloft.hardware import detect
from tuneloft.hardware.device import Device
from tuneloft.queue import devices, launcher
from tuneloft.queue.dispatcher import Dispatcher
from tuneloft.queue.waiting import needs, pool, register
from tuneloft.recipe import parse_recipe
from tuneloft.service import exports, runs
from tuneloft.units import GIB

WAITING = (sys.executable, "-P", str(Path(stand_ins.__file__).with_name("stand_in_waiting.py")))


@pytest.fixture(autouse=True)
def waiting(queue, monkeypatch):
    """One card with 80 GiB, of which 70 are free, and 16 cores."""
    card = Device(kind="cuda", name="H100", total_bytes=80 * GIB, free_bytes=70 * GIB, index=0)
    processor = Device(kind="cpu", name="CPU", total_bytes=64 * GIB, free_bytes=32 * GIB, cores=16)
    monkeypatch.setattr(detect, "gpus", lambda: [card])
    monkeypatch.setattr(detect, "training_devices", lambda *_: [card])
    monkeypatch.setattr(detect, "cpu", lambda: processor)
    monkeypatch.setattr(launcher, "waiting_command", lambda: WAITING)
    monkeypatch.setattr(pool, "QUIET_START_SECONDS", 0)
    monkeypatch.setattr(needs.PlannedTraining, "is_downloaded", True)
    monkeypatch.setenv(pool.SETTING, "1")
    devices.pool.cache_clear()
    yield processor
    devices.pool.cache_clear()


def trainers(queue):
    return [one for one in register.listed(queue.store.home) if one.listing.libraries == "unsloth"]


def turn_until(queue, condition):
    return wait_until(lambda: queue.dispatcher.tick() or condition(), 30)


def review(queue, **settings):
    """The process that has loaded the base."""
    plan = runs.start_plan(queue.store, parse_recipe(stand_ins.scripted(queue.dataset.id, **settings)))
    queue.until(plan)
    register.expect_run(queue.store.home, plan.id)

    def loaded():
        return [one for one in trainers(queue) if one.readiness.held_bytes == 16 * GIB]

    return turn_until(queue, loaded)[0].listing.worker.pid


def trained_by(queue, run):
    return int((queue.store.folder(run).path / "trained-by").read_text())


def test_the_base_that_was_loaded_on_review_serves_each_run_and_then_leaves(queue, monkeypatch):
    pid = review(queue)
    assert devices.hardware(queue.store)[0].waiting == [
        "A worker is waiting to train, with some/model loaded (16.0 GiB). "
        "It gives way to any job, and leaves in 5 min unless it is needed."
    ]
    # The plan counts on the memory that the worker has.
    other = queue.until(
        runs.start_plan(queue.store, parse_recipe(stand_ins.scripted(queue.dataset.id, seed=1)))
    )
    assert queue.store.folder(other).read_spec().free_bytes == 80 * GIB

    sweep = [queue.start(learning_rate=rate) for rate in (0.001, 0.002)]
    assert [trained_by(queue, queue.until(run)) for run in sweep] == [pid, pid]
    assert "leaves in 2 min" in turn_until(queue, lambda: devices.hardware(queue.store)[0].waiting)[0]

    later = time.time() + needs.IDLE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    everyone = [one.listing.worker.pid for one in register.listed(queue.store.home)]
    turn_until(queue, lambda: all(map(is_gone, everyone)))
    assert pid in everyone and register.listed(queue.store.home) == []


def test_it_gives_way_to_another_base_and_to_another_kind_of_job(queue):
    pid = review(queue)

    run = queue.finished({"hold_at": "export"}, max_length=64)

    second = trained_by(queue, run)
    assert second != pid and is_gone(pid) and not is_gone(second)
    export = queue.until(exports.start_export(queue.store, run.id, "merged"), lambda job: job.pid)
    assert is_gone(second) and trainers(queue) == []
    queue.release(export)
    assert queue.until(export).status == "finished"


def test_a_command_clears_the_card_of_a_sleeping_studios_worker(queue):
    pid = review(queue)
    queue.dispatcher._turns.leave()
    run = queue.start(max_length=64)
    studio, queue.dispatcher = queue.dispatcher, Dispatcher(queue.store, only=[run.id])

    assert queue.until(run).status == "finished" and is_gone(pid) and studio


def test_a_crash_costs_one_job_and_ends_what_it_started(queue):
    pid = review(queue)
    run, following = queue.start({"hold_at": 2, "helper": True}), queue.start()
    folder = queue.store.folder(queue.until_step(run, 2)).path
    helper = int((folder / "helper").read_text())

    psutil.Process(pid).kill()
    queue.until(run, lambda run: run.restarts)
    queue.release(run)

    wait_until(lambda: is_gone(helper))
    assert [queue.until(one).status for one in (run, following)] == ["finished"] * 2
    assert queue.history(following).notes == [
        {"text": "A note from the worker.", "level": "info", "fix": None}
    ]


def test_idle_workers_leave_with_the_studio_and_a_job_goes_on(queue):
    pid = review(queue)
    run = queue.until_step(queue.start({"hold_at": 2}), 2)
    idle = [one.listing.worker.pid for one in register.listed(queue.store.home)]

    # As when the server is killed.
    queue.dispatcher._launcher.dismiss_tied()
    queue.dispatcher._turns.leave()

    assert idle and wait_until(lambda: all(map(is_gone, idle))) and not is_gone(pid)
    queue.release(run)
    wait_until(lambda: is_gone(pid))
    queue.dispatcher = Dispatcher(queue.store, only=[])
    assert queue.until(run).status == "finished" and queue.steps(run) == [1, 2, 3, 4, 5, 6]


def test_a_stopped_run_takes_its_worker_along(queue):
    pid = review(queue)
    run = queue.until_step(queue.start({"hold_at": 2}), 2)

    runs.stop_run(queue.store, run.id)

    assert queue.until(run).status == "stopped" and wait_until(lambda: is_gone(pid))


def test_a_worker_with_an_old_token_gets_no_job(queue):
    pid = review(queue)
    queue.store.home.save_hub_token("hf_new")

    run = queue.finished()

    assert trained_by(queue, run) != pid
    assert json.loads((queue.store.folder(run).path / "environment.json").read_text())["HF_TOKEN"] == "hf_new"


def test_the_next_base_is_loaded_while_a_run_is_at_its_verdict(queue):
    first = queue.until_step(queue.start({"hold_at": 6}), 6)
    second = queue.until(queue.start(max_length=64), lambda run: run.stage == "train")
    queue.dispatcher.tick()
    assert trainers(queue) == []

    queue.store.folder(first).result.mkdir()
    [ahead] = turn_until(queue, lambda: [one for one in trainers(queue) if one.readiness.held_bytes > GIB])
    queue.release(first)

    assert trained_by(queue, queue.until(second)) == ahead.listing.worker.pid


def test_a_base_that_cannot_be_loaded_is_tried_once_and_all_leave_when_ram_is_short(
    queue, waiting, monkeypatch, caplog
):
    monkeypatch.setattr(pool, "REST_SECONDS", 0)
    queue.until(
        runs.start_plan(queue.store, parse_recipe(stand_ins.scripted(queue.dataset.id, {"no_room": 1})))
    )

    turn_until(queue, lambda: "MemoryError: No room." in caplog.text)
    [bare] = turn_until(queue, lambda: [one for one in trainers(queue) if one.readiness.doing == "waiting"])
    assert bare.listing.model is None

    waiting.free_bytes = GIB
    turn_until(queue, lambda: not register.listed(queue.store.home))
    assert "RAM is short" in caplog.text


def test_with_the_setting_off_no_worker_waits(queue, monkeypatch):
    monkeypatch.setenv(pool.SETTING, "0")
    register.note(queue.store.home, "visit")

    run = queue.finished()

    assert not queue.store.folder(run).taken_by.exists()
    assert os.listdir(register.folder_of(queue.store.home)) == ["visit"]  # noqa: PTH208
