import os

import pytest
from huggingface_hub import constants

from tuneloft.errors import ConflictError, NotFoundError
from tuneloft.protocol.generation import REPLIES_FILE
from tuneloft.service import exports, runs, storage
from tuneloft.store import adapters


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """With the stand-in worker's model, and one of another program's."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for repo, commit in (("some--model", "abc123"), ("other--model", "def456")):
        folder = tmp_path / "hub" / f"models--{repo}"
        (folder / "snapshots" / commit).mkdir(parents=True)
        (folder / "blobs").mkdir()
        (folder / "blobs" / "weights").write_bytes(bytes(5000))
        (folder / "snapshots" / commit / "model.safetensors").symlink_to("../../blobs/weights")
    return tmp_path / "hub"


def items(queue):
    return {item.key: item for item in storage.usage(queue.store).items}


def test_everything_that_is_listed_can_be_freed(queue, hub_cache):
    run = queue.finished({"bytes": 1_000_000}, keep_checkpoints=2)
    export = queue.until(exports.start_export(queue.store, run.id, "adapter"))

    listed = items(queue)
    megabytes = {key: round(item.size_bytes / 1e6) for key, item in listed.items()}
    keys = [f"checkpoints:{run.id}", f"export:{export.id}", "cache", "model:abc123", f"run:{run.id}"]
    assert megabytes == dict(zip(keys, [2, 1, 1, 0, 1], strict=True))
    assert next(iter(listed)) == keys[0]

    for key in keys:
        assert (adapters.result_folder(queue.store, run) / "weights").stat().st_size == 1_000_000
        storage.free(queue.store, key)
        assert key not in items(queue)
    assert [folder.name for folder in hub_cache.glob("models--*")] == ["models--other--model"]


def test_what_a_run_needs_is_not_freed(queue):
    queue.finished()
    run = queue.until_step(queue.start({"hold_at": 2}), 2)

    for key in ("cache", "model:abc123", f"run:{run.id}"):
        assert items(queue)[key].in_use
    for key in ("cache", "model:abc123", f"run:{run.id}", f"checkpoints:{run.id}"):
        with pytest.raises(ConflictError):
            storage.free(queue.store, key)
    queue.until(runs.stop_run(queue.store, run.id))
    assert [key for key, item in items(queue).items() if item.in_use] == ["model:abc123"]


def test_only_old_folders_that_nothing_owns_are_leftovers(queue):
    jobs, run = queue.store.home.jobs, queue.finished()
    for name in ("upload-cut", "aaaaaaaaaa", "bbbbbbbbbb", "notes"):
        (jobs / name).mkdir()
        (jobs / name / "file").write_bytes(bytes(100))
    for name in ("upload-cut", "aaaaaaaaaa", "notes", run.id):
        os.utime(jobs / name, (0, 0))

    assert items(queue)["leftovers"].size_bytes == 200
    storage.free(queue.store, "leftovers")

    assert {folder.name for folder in jobs.iterdir()} == {"bbbbbbbbbb", "notes", run.id}


def test_a_teachers_replies_without_a_record_are_no_leftovers(queue):
    (folder := queue.store.home.jobs / "aaaaaaaaaa").mkdir()
    (folder / REPLIES_FILE).write_text("{}")
    os.utime(folder, (0, 0))

    assert list(items(queue)) == ["orphan:aaaaaaaaaa"]


@pytest.mark.parametrize("key", ["", "model:def456", "checkpoints:..", "run:", "cache:..", "../jobs"])
def test_a_key_that_is_not_listed_frees_nothing(queue, key):
    with pytest.raises(NotFoundError):
        storage.free(queue.store, key)
