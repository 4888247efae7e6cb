"""A base model's chat tokens through LoRA and a merge, and exports that meet trouble."""

import json
import shutil
import subprocess
import sys

import pytest
from export_tools import run_job
from tiny_models import SMOL
from worker_jobs import Job, in_process

from tuneloft.errors import InputError
from tuneloft.files import editing
from tuneloft.models.fingerprints import fingerprint_of
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.manifest import Manifest
from tuneloft.protocol.results import REPORT_FILE, ExportReport
from tuneloft.protocol.specs import ExportSpec
from tuneloft.worker.export.llama_server import ServerKilled, serving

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
    from tuneloft.worker.export import merging

    def save_file(*_, **__):
        raise MemoryError

    merging.save_file = save_file


@pytest.fixture(scope="module")
def tries(trained, tmp_path_factory):
    path, spec = tmp_path_factory.mktemp("merged"), ExportSpec(source=trained.folder.result, format="merged")
    first = in_process(run_job, path, spec, {}, run_out_of_memory)
    left = sorted(file.name for file in path.iterdir())
    return first, left, in_process(run_job, path, spec, {}), path / "result"


@pytest.mark.slow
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
        # On a GPU, Unsloth adds a row for padding.
        changed = (base[name] != merged[name][: len(base[name])]).any(dim=1)
        assert changed.nonzero().flatten().tolist() == [END_OF_TURN]
    assert json.loads((out / "generation_config.json").read_bytes())["eos_token_id"] == [
        END_OF_TURN,
        END_OF_TEXT,
    ]
    for probe in Manifest.load(trained.folder.result).probes:
        assert probe.candidates[-1][-1] == END_OF_TURN
        assert probe.base[-1][-1] < -8 < -2 < probe.trained[-1][-1]


def test_a_base_that_has_moved_is_found_by_its_commit_or_named(trained, smol, tmp_path):
    from tuneloft.models.bases import base_folder

    manifest = Manifest.load(trained.folder.result)
    manifest.base.path = tmp_path / "gone"
    with pytest.raises(InputError, match=r"no longer in .*gone"):
        base_folder(manifest, print)

    manifest.base.name, manifest.base.commit, manifest.base.fingerprint = (
        SMOL,
        smol.name,
        fingerprint_of(smol),
    )
    assert base_folder(manifest, print) == smol


@pytest.mark.slow
def test_an_adapter_is_exported_and_checked_beside_another_job(trained, tmp_path):
    folder = JobFolder(tmp_path)
    folder.write_spec(ExportSpec(kind="export_now", source=trained.folder.result, format="adapter"))

    subprocess.run([sys.executable, "-m", "tuneloft.worker", tmp_path], check=True)

    assert ExportReport.model_validate_json((tmp_path / REPORT_FILE).read_bytes()).verified


@pytest.mark.slow
def test_a_large_base_is_not_run_beside_another_job(trained, tmp_path):
    source = shutil.copytree(trained.folder.result, tmp_path / "source")
    manifest = Manifest.load(source)
    manifest.base.path = shutil.copytree(trained.model, tmp_path / "base")
    with editing(manifest.base.path / "config.json") as config:
        config["intermediate_size"] = 10**7
    manifest.base.fingerprint = fingerprint_of(manifest.base.path)
    manifest.save(source)
    spec = ExportSpec(kind="export_now", source=source, format="adapter")

    report = ExportReport.model_validate(in_process(run_job, tmp_path / "job", spec, {})["result"])

    assert (report.verified, report.downloadable) == (False, True)
    assert "Another job has the device" in report.unchecked
    assert [check.name for check in report.checks] == ["Tokenizer", "Chat template", "Stop token"]


def kill_the_check():
    sys.executable = shutil.which("false")


def lose_the_base():
    from tuneloft.models import bases

    bases.WEIGHTS = "gone"


@pytest.mark.parametrize(
    ("change", "why"), [(kill_the_check, "ended with status 1"), (lose_the_base, "no longer in")]
)
def test_an_adapter_that_could_not_be_checked_is_kept(trained, tmp_path, change, why):
    spec = ExportSpec(source=trained.folder.result, format="adapter")

    report = ExportReport.model_validate(in_process(run_job, tmp_path, spec, {}, change)["result"])

    assert (report.verified, report.downloadable) == (False, True)
    assert why in report.unchecked
    assert (tmp_path / "result" / "adapter_model.safetensors").exists()


def test_a_llama_server_that_is_killed_says_nothing_against_the_gguf(tmp_path):
    program = tmp_path / "llama-server"
    program.write_text("#!/bin/sh\nkill -9 $$\n")
    program.chmod(0o755)

    with pytest.raises(ServerKilled, match="memory"), serving(program, tmp_path / "model", tmp_path / "log"):
        pass
