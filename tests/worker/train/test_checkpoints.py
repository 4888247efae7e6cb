"""Which checkpoint a run goes on from. `test_real_faults.py` has the same in real training."""

import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from stand_in_weights import FILES, TEARS, Weights, checkpoints_without_torch

from tuneloft.protocol import seals
from tuneloft.protocol.job_folder import JobFolder

RELEASED_HOME = Path(__file__).parents[2] / "promises" / "home-0.1.0.tar.xz"


@pytest.fixture
def job(tmp_path):
    job = JobFolder(tmp_path)
    weights = Weights(job)
    for step in (5, 10):
        weights.take_step()
        weights.save(step)
    return job


def notes(job):
    return [event.text for event, _ in job.read() if event.kind == "note"]


def test_a_whole_checkpoint_is_resumed_without_a_word(job):
    assert (Weights(job).resumed_step, notes(job)) == (10, [])


@pytest.mark.parametrize("tear", TEARS)
@pytest.mark.parametrize("name", [*FILES, seals.FILE_NAME])
def test_a_torn_file_sends_the_run_back_one_checkpoint(job, name, tear):
    TEARS[tear](job.checkpoint(10) / name)

    weights = Weights(job)

    assert (weights.resumed_step, job.kept_steps()) == (5, [5])
    (note,) = notes(job)
    assert "step 10 is damaged" in note and note.endswith("goes back to the checkpoint of step 5.")
    assert name in note or (name, tear) == (seals.FILE_NAME, "lost")
    assert (job.checkpoints / "damaged" / "step-10").is_dir()
    weights.save(10)
    assert {path.name for path in job.checkpoints.iterdir()} == {"step-5", "step-10", "unfinished"}


def test_with_none_whole_the_run_starts_again(job):
    for step in (5, 10):
        TEARS["cut short"](job.checkpoint(step) / "optimizer.pt")

    assert Weights(job).resumed_step == 0
    assert notes(job)[0].endswith("200,000 bytes in place of 400,000. The run goes back to its first step.")


def test_stray_names_are_no_checkpoints(job):
    for name in ("step-10.bad", "step-10 copy", "step-", "step-010", "step--1", "step-١٢", "best-5.old"):
        shutil.copytree(job.checkpoint(10), job.checkpoints / name)
    (job.checkpoints / "best-5.old" / "best.json").write_text("{")
    (job.checkpoints / "step-20").touch()

    assert job.kept_steps() == [5, 10]
    assert (Weights(job).resumed_step, checkpoints_without_torch(job).best()) == (10, None)


def test_a_copy_under_another_steps_name_is_not_resumed(job):
    shutil.copytree(job.checkpoint(5), job.checkpoint(15))

    assert Weights(job).resumed_step == 10
    assert "it was written as step-5" in notes(job)[0]


@pytest.mark.parametrize("name", ["best.json", "weights"])
def test_torn_best_weights_never_become_the_result(job, name):
    best = SimpleNamespace(step=7, loss=1.0, model_dump_json=lambda: '{"step": 7, "loss": 1}')
    checkpoints = checkpoints_without_torch(job)
    checkpoints.offer_best(best, lambda folder: (folder / "weights").write_bytes(bytes(100)))
    assert (checkpoints.go_back_to_whole(), checkpoints.best().step) == (10, 7)

    TEARS["cut short"](checkpoints.best_path(best) / name)

    assert (checkpoints.go_back_to_whole(), checkpoints.best()) == (10, None)
    assert "best step so far, 7, are damaged" in notes(job)[0]


def test_a_checkpoint_from_before_seals_is_judged_by_its_files(tmp_path):
    with tarfile.open(RELEASED_HOME) as archive:
        ours = [member for member in archive if "/checkpoints/step-" in member.name]
        archive.extractall(tmp_path / "released", ours, filter="data")
    released = next((tmp_path / "released").rglob("optimizer.pt")).parent
    job, step = JobFolder(tmp_path), int(released.name.removeprefix("step-"))

    def resumed_after(tear, name):
        shutil.copytree(released, job.checkpoint(step), dirs_exist_ok=True)
        tear(job.checkpoint(step) / name)
        return checkpoints_without_torch(job).go_back_to_whole()

    assert resumed_after(Path.stat, "optimizer.pt") == step
    for name in [*FILES, "tuneloft.json", "scheduler.pt", "rng_state.pth"]:
        for tear in ("cut short", "emptied", "zeroed", "lost"):
            assert resumed_after(TEARS[tear], name) == 0, (name, tear)


def test_a_launch_that_has_no_room_to_say_so_leaves_it_to_the_next(job, monkeypatch):
    def append(_, event):
        if event.kind == "note":
            raise OSError("No space left on device")

    TEARS["emptied"](job.checkpoint(10) / "optimizer.pt")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(JobFolder, "append", append)
        Weights(job)

    assert Weights(job).resumed_step == 5
    assert "step 10 is damaged" in notes(job)[0]
