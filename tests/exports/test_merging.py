"""A base model's chat tokens through LoRA and a merge, whose first try runs out of memory."""

import json
import shutil

import pytest
from export_tools import run_job
from tiny_models import SMOL
from worker_jobs import Job, in_process

from tuneloft.errors import InputError
from tuneloft.job_folder import ExportSpec
from tuneloft.worker.files import editing
from tuneloft.worker.manifest import Manifest

END_OF_TEXT, END_OF_TURN = 0, 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """Like Qwen's base models, it ships a chat template but only stops at the end of a text."""
    folder = tmp_path_factory.mktemp("base")
    base = shutil.copytree(tiny_model, folder / "base")
    for name in ("config.json", "generation_config.json"):
        with editing(base / name) as config:
            config.update(eos_token_id=END_OF_TEXT, pad_token_id=END_OF_TEXT)
    with editing(base / "tokenizer_config.json") as config:
        config.update(eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    return Job(folder, base, max_steps=12, learning_rate=0.03).train()


def run_out_of_memory():
    from tuneloft.worker import merging

    def add(*_):
        raise MemoryError

    merging._Shards.add = add


@pytest.fixture(scope="module")
def tries(trained, tmp_path_factory):
    path, spec = tmp_path_factory.mktemp("merged"), ExportSpec(source=trained.folder.result, format="merged")
    first = in_process(run_job, path, spec, {}, run_out_of_memory)
    left = sorted(file.name for file in path.iterdir())
    return first, left, in_process(run_job, path, spec, {}), path / "result"


def test_a_merge_that_runs_out_of_memory_loses_nothing_and_can_be_repeated(tries):
    first, left, second, _ = tries

    assert "memory" in first["message"].lower()
    assert left == ["events.jsonl", "job.json"]
    assert second["result"]["verified"]


def test_the_end_of_turn_is_learnt_and_reaches_both_merged_matrices(trained, tries):
    from safetensors.torch import load_file

    out = tries[-1]
    base, merged = (load_file(folder / "model.safetensors") for folder in (trained.model, out))

    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (base[name] != merged[name]).any(dim=1).nonzero().flatten().tolist() == [END_OF_TURN]
    assert json.loads((out / "generation_config.json").read_bytes())["eos_token_id"] == [
        END_OF_TURN,
        END_OF_TEXT,
    ]
    for probe in Manifest.load(trained.folder.result).probes:
        assert probe.candidates[-1][-1] == END_OF_TURN
        assert probe.base[-1][-1] < -8 < -2 < probe.trained[-1][-1]


def test_a_base_that_has_moved_is_found_by_its_commit_or_named(trained, smol, tmp_path):
    from tuneloft.worker.exporting import base_folder

    manifest = Manifest.load(trained.folder.result)
    manifest.base.path = tmp_path / "gone"
    with pytest.raises(InputError, match=r"no longer in .*gone"):
        base_folder(manifest, print)

    manifest.base.name, manifest.base.commit = SMOL, smol.name
    assert base_folder(manifest, print) == smol
