"""llama.cpp's converter gets the settings that transformers has renamed."""

import pytest
from export_tools import llama_cpp_folder, run_job
from tiny_models import make_model
from worker_jobs import Job, in_one_process, in_process

from tuneloft.protocol.specs import ExportSpec
from tuneloft.worker.export.converter import with_old_names

# As Phi-3.5's are. Without these factors, every position is encoded wrongly.
FACTORS = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [9.0] * 8, "long_factor": [9.0] * 8}
LONG_ROPE = {
    "rope_parameters": FACTORS,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "original_max_position_embeddings": 4096,
}


def train(folder, smol, family, changes):
    return Job(folder, make_model(folder / "model", smol, family, **changes), holdout=0, max_steps=2).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {}),
        ("phi3", LONG_ROPE),
        ("qwen3_5", {}),
        ("gpt_oss", {}),
        ("granitemoehybrid", {"num_experts_per_tok": 0}),
    ],
)
def test_the_gguf_is_the_trained_model(tmp_path, smol, family, changes):
    tools = {"TUNELOFT_LLAMA_CPP": str(llama_cpp_folder())}
    job = in_one_process(train, tmp_path, smol, family, changes)
    spec = ExportSpec(source=job.folder.result, format="gguf", quantisation="f16")

    report = in_process(run_job, tmp_path / "export", spec, tools)["result"]

    assert [check for check in report["checks"] if not check["passed"]] == []
    assert report["verified"]


def test_old_names_come_from_the_file_or_else_from_the_new_names():
    gemma = {
        "model_type": "gemma4_text",
        "head_dim": 256,
        "layer_types": ["sliding_attention", "full_attention"],
        "per_layer_config": {"1": {"head_dim": 512, "num_key_value_heads": 2}},
    }
    stored = {"dropped": 1, "text_config": {"dropped": 2, "head_dim": 0}}

    found = with_old_names({"text_config": gemma}, stored)

    old_names = {"dropped": 2, "global_head_dim": 512, "num_global_key_value_heads": 2}
    assert found == {"dropped": 1, "text_config": gemma | old_names}
    assert with_old_names({"rope_parameters": FACTORS}, {})["rope_scaling"] == FACTORS
    assert "rope_scaling" not in with_old_names({"rope_parameters": {"rope_type": "default"}}, {})
    lfm = {"block_auto_adjust_ff_dim": True, "intermediate_size": 12288}
    assert with_old_names(lfm, {})["block_ff_dim"] == 12288
    granite = {"model_type": "granitemoehybrid", "layer_types": ["linear_attention", "full_attention"]}
    assert with_old_names(granite, {})["layer_types"] == ["mamba", "attention"]
