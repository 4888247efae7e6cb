"""A run's base model is known by its content."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hub_server import serve_hub
from safetensors.numpy import save_file

from tuneloft.errors import InputError
from tuneloft.files import bytes_in, editing
from tuneloft.models import fingerprints
from tuneloft.models.bases import confirmed, doubt_about
from tuneloft.models.fingerprints import fingerprint_of
from tuneloft.protocol.results import Snapshot

TENSORS = {f"layer.{n}": np.arange(n, n + 30_000, dtype=np.float32).reshape(100, 300) for n in range(3)}
TENSORS["norm"] = np.ones(7, dtype=np.float32)


def write_model(folder, tensors=TENSORS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "rope_theta": 10_000}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def known(folder):
    size = bytes_in(folder, "*.safetensors")
    return Snapshot(name="m", commit=None, path=folder, weight_bytes=size, fingerprint=fingerprint_of(folder))


@pytest.fixture(params=["whole", "sampled"])
def base(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path / "home"))
    if request.param == "sampled":
        monkeypatch.setattr(fingerprints, "READ_WHOLE_UP_TO_BYTES", 0)
        monkeypatch.setattr(fingerprints, "SAMPLES_IN_ALL", 12)
    return known(write_model(tmp_path / "model"))


@pytest.mark.parametrize("name", TENSORS)
def test_any_swapped_tensor_is_noticed_though_size_and_time_stay(base, name):
    before = (base.path / "model.safetensors").stat()
    write_model(base.path, {**TENSORS, name: TENSORS[name] * 2})
    os.utime(base.path / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(InputError, match="its weights have changed"):
        confirmed(base, print)
    write_model(base.path)
    assert confirmed(base, print) == base


def test_one_changed_number_is_noticed_in_a_small_model(tmp_path):
    base, changed = known(write_model(tmp_path)), TENSORS["layer.1"].copy()
    changed[37, 111] += 1

    assert fingerprint_of(write_model(tmp_path, {**TENSORS, "layer.1": changed})) != base.fingerprint


def test_the_same_model_saved_in_other_files_is_the_same(base):
    (base.path / "model.safetensors").unlink()
    for number, name in enumerate(reversed(TENSORS)):
        save_file({name: TENSORS[name]}, base.path / f"model-{number}.safetensors", {"format": "pt"})
    with editing(base.path / "config.json") as config:
        config["transformers_version"] = "9"
    assert confirmed(base, print) == base

    (base.path / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match="its weights have changed"):
        confirmed(base, print)


def test_a_changed_config_a_cut_file_and_a_moved_folder_are_each_named(base, tmp_path):
    with editing(base.path / "config.json") as config:
        config["rope_theta"] = 500_000
    with pytest.raises(InputError, match=r"its config\.json has changed"):
        confirmed(base, print)

    for size in (5000, 20, 0):
        os.truncate(base.path / "model.safetensors", size)
        with pytest.raises(InputError, match=r"model\.safetensors is damaged or cut off"):
            confirmed(base, print)

    shutil.rmtree(base.path)
    with pytest.raises(InputError, match=r"no longer in .*model\. Put it back there, or link"):
        confirmed(base, print)
    base.path.symlink_to(write_model(tmp_path / "elsewhere"))
    assert confirmed(base, print) == base


def test_a_base_in_a_jobs_folder_moves_with_the_home(tmp_path, monkeypatch):
    base = known(write_model(tmp_path / "old/jobs/0123456789/start"))
    monkeypatch.setenv("TUNELOFT_HOME", str((tmp_path / "old").rename(tmp_path / "new")))
    monkeypatch.delenv("TUNELOFT_JOBS", raising=False)

    assert confirmed(base, print).path == tmp_path / "new/jobs/0123456789/start"


def test_a_run_without_a_fingerprint_goes_by_size_and_says_so(tmp_path):
    base = known(write_model(tmp_path))
    older = base.model_copy(update={"fingerprint": None})
    assert confirmed(older, print) == older
    assert doubt_about(base) is None
    assert "only the size" in doubt_about(older)

    write_model(tmp_path, {"norm": TENSORS["norm"]})
    with pytest.raises(InputError, match="its weights have changed"):
        confirmed(older, print)


def test_stored_fingerprints_stay_valid(tmp_path, monkeypatch):
    whole = fingerprint_of(write_model(tmp_path / "whole"))
    monkeypatch.setattr(fingerprints, "READ_WHOLE_UP_TO_BYTES", 0)
    long = {"long": np.arange(5_000_000, dtype=np.int32)}
    sampled = fingerprint_of(write_model(tmp_path / "sampled", long))

    digests = [digest[:12] for digest in (whole.config, whole.weights, sampled.weights)]
    assert digests == ["2c4414cbcda5", "aba6ad98f8bb", "496ab80bc4ff"]


CONFIRM = """
import sys
from tuneloft.models.bases import confirmed
from tuneloft.protocol.results import Snapshot
print(confirmed(Snapshot.model_validate_json(sys.argv[1]), lambda *_: None).path)
"""


def test_a_cleared_hub_cache_is_filled_again_from_the_runs_own_commit(tmp_path):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    first = write_model(tmp_path / "first")
    with serve_hub() as hub:
        repository = hub.add("org/model", files(first))
        gone = {"name": "org/model", "commit": repository.head, "path": tmp_path / "cleared"}
        repository.commit(files(write_model(tmp_path / "newer", {"norm": TENSORS["norm"]})))
        command = [sys.executable, "-c", CONFIRM, known(first).model_copy(update=gone).model_dump_json()]
        found = subprocess.check_output(command, env=hub.environment(tmp_path), text=True)

    assert files(Path(found.strip())) == files(first)
