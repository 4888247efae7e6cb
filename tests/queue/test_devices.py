"""The queue on a machine with several GPUs, and one run on several ranks."""

import json
import os
import signal

import pytest
from studio_process import is_gone

from tuneloft.errors import DeviceBusyError
from tuneloft.hardware import detect
from tuneloft.hardware.device import Device
from tuneloft.queue import devices
from tuneloft.recipe import RecipeError
from tuneloft.service import playground as chat
from tuneloft.service import runs
from tuneloft.store.tables import PlanJob

GIB = 2**30


@pytest.fixture
def plug_in(monkeypatch):
    def plug(count, kind="cuda"):
        sizes = {"total_bytes": 24 * GIB, "free_bytes": 24 * GIB}
        gpus = [Device(kind=kind, name="Card", index=index, **sizes) for index in range(count)]
        monkeypatch.setattr(detect, "gpus", lambda *_: gpus)
        monkeypatch.setattr(detect, "torch_kind", lambda: kind)
        monkeypatch.delenv("UNSLOTH_FORCE_CPU", raising=False)
        devices.pool.cache_clear()
        return gpus

    yield plug
    devices.pool.cache_clear()


def seen_by(queue, run, file="environment.json"):
    return json.loads((queue.store.folder(run).path / file).read_text())


def waiting(queue, run):
    """Prepared, and passed over by the dispatcher since."""
    queue.until(run, lambda run: run.stage == "train")
    queue.dispatcher.tick()
    return queue.now(run).status == "queued"


def test_jobs_run_side_by_side_each_on_its_own_card(queue, plug_in):
    plug_in(2)
    first, second, third = (queue.start({"hold_at": 2}) for _ in range(3))
    first, second = queue.until_step(first, 2), queue.until_step(second, 2)

    assert {seen_by(queue, run)["CUDA_VISIBLE_DEVICES"] for run in (first, second)} == {"0", "1"}
    assert waiting(queue, third)
    holders = {use.job.name: [str(use.device.index)] for use in devices.hardware(queue.store) if use.job}
    assert holders == {first.name: first.cards, second.name: second.cards}
    queue.release(second)
    assert queue.until_step(third, 2).cards == second.cards
    assert queue.now(second).cards is None


def test_a_job_for_two_cards_is_not_overtaken(queue, plug_in):
    plug_in(2)
    first = queue.until_step(queue.start({"hold_at": 2}), 2)
    large, small = queue.start({"hold_at": 2}, sampler="vllm_server"), queue.start()

    assert waiting(queue, large) and waiting(queue, small)
    queue.release(first)
    assert queue.until_step(large, 2).cards == ["0", "1"]
    assert seen_by(queue, large)["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert waiting(queue, small)


def test_a_card_that_another_program_fills_is_passed_over(queue, plug_in, monkeypatch):
    plug_in(2, "rocm")[0].free_bytes = 1
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1")
    first, second = queue.until_step(queue.start({"hold_at": 2}), 2), queue.start()

    assert waiting(queue, second)
    masks = {
        name: value for name, value in seen_by(queue, first).items() if name.endswith("_VISIBLE_DEVICES")
    }
    assert masks == {"ROCR_VISIBLE_DEVICES": "1"}
    assert devices.in_sight_of(PlanJob(stage="prepare"))["ROCR_VISIBLE_DEVICES"] == "1,0"


def test_a_card_unlike_the_first_is_left_alone_and_says_so(queue, plug_in):
    plug_in(2)[1].total_bytes = 8 * GIB

    with pytest.raises(RecipeError, match="needs 2 GPUs, and the queue has 1"):
        queue.start(processes=2)
    first, second, _ = devices.hardware(queue.store)
    assert first.unused is None
    assert "CUDA_VISIBLE_DEVICES=1" in second.unused


def test_a_run_whose_cards_have_gone_fails_and_blocks_nobody(queue, plug_in):
    plug_in(2)
    large = queue.start(processes=2)
    plug_in(1)

    assert "needs 2 GPUs" in queue.until(large).error
    assert queue.finished().step == 6


def test_the_playground_makes_way_only_when_no_card_is_left(queue, plug_in):
    plug_in(2)
    queue.until_step(queue.start({"hold_at": 2}), 2)
    playground = queue.until(chat.wake(queue.store), lambda job: job.socket)

    assert queue.until_step(queue.start({"hold_at": 2}), 2).cards == playground.cards
    with pytest.raises(DeviceBusyError, match="needed to train"):
        chat.wake(queue.store)


@pytest.mark.slow
def test_one_dead_rank_ends_all_and_stop_reaches_them_through_the_folder(queue):
    run = queue.until_step(queue.start({"hold_at": 4}, processes=2, max_steps=4), 4)
    rank = seen_by(queue, run, "rank-1.json")
    assert (rank["WORLD_SIZE"], rank["LOCAL_RANK"], rank["MASTER_ADDR"]) == ("2", "1", "127.0.0.1")
    runs.stop_run(queue.store, run.id)
    assert queue.until(run).status == "stopped"
    assert "SignalException" not in queue.history(run).log

    (queue.store.folder(run).path / "checkpoint").write_text("2")
    runs.resume_run(queue.store, run.id)
    run = queue.until(run, lambda run: run.step == 4 and "from step 2" in queue.history(run).log)
    os.kill(seen_by(queue, run, "rank-1.json")["pid"], signal.SIGKILL)

    assert queue.until(run).status == "finished"
    assert is_gone(run.pid)
    assert queue.steps(run) == [1, 2, 3, 4]
    assert "attempt 1 of 3" in queue.history(run).notes[-1]["text"]
