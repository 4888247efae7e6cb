"""Exports reproduce the trained model, and damaged ones fail their check."""

import json
import subprocess
import sys
import textwrap

import pytest
import worker_jobs
from safetensors import safe_open
from worker_jobs import Job

from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import ExportSpec


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"method": "qlora", "lora_alpha": 32}),
        pytest.param("phi3", {"special_tokens": ["<n>"]}, marks=pytest.mark.slow),
        pytest.param("gemma3", {"special_tokens": ["<n>"], "method": "qlora"}, marks=pytest.mark.slow),
        pytest.param("gemma3", {"special_tokens": ["<n>"], "method": "full"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_adapters_and_merged_models_pass_their_checks(tmp_path, small_tokenizer, family, settings):
    job = Job(tmp_path, small_tokenizer, family, max_steps=8, **settings).train()

    # GGUF has tests of its own.
    formats = [format for format in job.prepared.exports if format != "gguf"]
    assert formats == (["merged"] if settings.get("method") == "full" else ["adapter", "merged"])
    for format in formats:
        assert job.export(format, tmp_path / format) == []
        assert not (tmp_path / format / "tuneloft.json").exists()
    with safe_open(tmp_path / "merged" / "model.safetensors", "np") as weights:
        assert {weights.get_slice(key).get_dtype() for key in weights.keys()} == {"BF16"}  # noqa: SIM118
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    return Job(tmp_path_factory.mktemp("trained"), tiny_model, max_steps=8).train()


@pytest.mark.parametrize(
    ("damage", "failures"),
    [
        (worker_jobs.leave_unmerged, ["Matches the trained model", "Differs from the base model"]),
        (worker_jobs.lose_the_template, ["Chat template"]),
        (worker_jobs.lose_the_stop_token, ["Stop token"]),
        (worker_jobs.cut_the_weights_short, ["Loads"]),
    ],
)
def test_a_damaged_export_fails_the_check_for_that_damage(tmp_path, trained, damage, failures):
    assert trained.export("merged", tmp_path / "out", damage) == failures


def test_dropping_added_tokens_fails_the_check(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, special_tokens=["<n>"]).train()

    assert job.export("merged", tmp_path / "out", worker_jobs.drop_added_tokens) == ["Tokenizer"]


@pytest.mark.slow
def test_the_lines_in_the_model_card_run(tmp_path, trained):
    assert trained.export("adapter", tmp_path / "out") == []
    card = (tmp_path / "out" / "README.md").read_text()
    script = textwrap.dedent(card.partition("### transformers")[2].partition("### vLLM")[0])

    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "out", text=True)

    assert "Hello<|im_end|>\n<|im_start|>assistant\n" in printed


def export_where_16_bits_fail(source, folder):
    """A tiny model's rounding passes the usual limit, so the checks run here, under a stricter one."""
    from tuneloft.worker.export import comparison, verifying
    from tuneloft.worker.jobs import export

    comparison.ROUNDING_GAP["f16"], comparison.SHARE_OF_CHANGE = 1e-4, 0
    export._check_in_a_fresh_process = lambda spec, base, job, _: verifying.check(
        source, base, job.result, False
    )
    return export.run(ExportSpec(source=source, format="merged"), JobFolder(folder))


@pytest.mark.skipif(worker_jobs.ON_GPU, reason="a GPU computes in 16 bits")
def test_a_change_that_16_bits_round_away_is_merged_in_32(tmp_path, trained):
    report = worker_jobs.in_process(export_where_16_bits_fail, trained.folder.result, tmp_path)

    assert report.verified and "stored in 32 bits" in report.notes[-1]
    assert json.loads((tmp_path / "result" / "config.json").read_text())["dtype"] == "float32"
    with safe_open(tmp_path / "result" / "model.safetensors", "np") as weights:
        assert {weights.get_slice(key).get_dtype() for key in weights.keys()} == {"F32"}  # noqa: SIM118
