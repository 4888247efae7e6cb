"""Plans for published models, whose weights are counted from their own modules."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import real_models
from real_models import WEIGHTS
from test_planner import LLAMA_8B, reason_for, work
from test_shortcuts_in_plans import with_prefix

from tuneloft.models.catalog import MODELS, suggest_model
from tuneloft.planning.cards import CARDS
from tuneloft.planning.planner import make_plan
from tuneloft.units import GIB


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    subprocess.run([sys.executable, real_models.__file__, folder], check=True)
    return pickle.loads((folder / "shapes.pickle").read_bytes())


def shape_of(model, shapes):
    [name] = (name for name in shapes if model.id.partition("/")[2].startswith(name))
    return shapes[name]


@pytest.mark.slow
def test_weights_are_counted_as_the_checkpoints_have_them(shapes):
    for name, expected in WEIGHTS.items():
        shape = shapes[name]
        found = (
            shape.text_weights + shape.other_weights,
            shape.layers * shape.expert_weights,
            shape.other_weights,
        )

        assert found == pytest.approx(expected, rel=1e-3), name


def test_active_weights_are_those_that_a_token_meets(shapes):
    # 48 layers of attention, a router and 8 experts.
    assert shapes["Qwen3-30B-A3B"].active_weights == 48 * (2048 * 9216 + 2048 * 128 + 8 * 3 * 2048 * 768)
    # Its 2.3B weights of embeddings for each layer are looked up, and not multiplied by.
    assert shapes["gemma-4-E2B"].active_weights == pytest.approx(1.877e9, rel=1e-3)


def test_a_fused_family_s_config_says_what_its_modules_do(shapes):
    for name in ("Qwen3-4B", "Phi-3-mini", "Gemma-3-1B"):
        counted, read = shapes[name], replace(shapes[name], counted=None)

        assert set(read.census.matrices) == set(counted.census.matrices), name
        assert read.census.kept == counted.census.kept, name
        assert read.text_weights == pytest.approx(counted.text_weights, rel=1e-3), name


def test_adapters_are_sized_from_the_real_projections(shapes):
    gpt_oss, attention = shapes["gpt-oss-20b"], 24 * 16 * 2 * (2 * 2880 + 4096 + 512)

    assert gpt_oss.adapter_weights(16, []) == attention
    assert gpt_oss.adapter_weights(16, [], on_experts=True) == attention + 24 * 32 * 16 * 5 * 2880
    assert shapes["Qwen3.5-4B"].adapter_weights(16, ["in_proj_qkv"]) == 24 * 16 * (2560 + 8192)
    # Its last 20 layers read the keys of earlier ones.
    assert shapes["gemma-4-E2B"].adapter_weights(1, ["k_proj"]) == 12 * (1536 + 256) + 3 * (1536 + 512)


def test_heads_that_are_too_wide_for_flash_cost_more_where_prefixes_are_shared(shapes, tmp_path):
    gemma = shapes["gemma-4-26B-A4B"]
    narrow = replace(gemma, counted=replace(gemma.census, without_flash=()))
    rows = with_prefix(tmp_path, 560, method="qlora", token_budget=2048, checkpointed_layers=0)
    wide, usual = (make_plan(replace(rows, shape=shape)).execution for shape in (gemma, narrow))

    assert gemma.census.without_flash == (16 * 512,) * 5
    assert shapes["Qwen3.5-4B"].census.without_flash == ()
    assert wide.saved_share == usual.saved_share > 0.8
    assert wide.peak_bytes > usual.peak_bytes + GIB / 2
    assert wide.step_seconds > usual.step_seconds


def test_a_short_prefix_does_not_repay_sharing_with_wide_heads(shapes, tmp_path):
    """As with Dolly's rows, where an H200 gained 0.3% by it."""
    gemma = shapes["gemma-4-E2B"]
    narrow = replace(gemma, counted=replace(gemma.census, without_flash=()))
    rows = with_prefix(tmp_path, 26, own=180)
    wide, usual = (make_plan(replace(rows, shape=shape)).execution for shape in (gemma, narrow))

    assert usual.shares_prefixes
    assert not wide.shares_prefixes


def test_adapters_on_the_experts_are_planned_for(shapes):
    plain, with_experts = (
        make_plan(work(shape=shapes["gpt-oss-20b"], token_budget=4096, train_experts=wish)).execution.memory
        for wish in (False, True)
    )

    assert with_experts["Optimizer"] - plain["Optimizer"] == 8 * 24 * 32 * 16 * 5 * 2880
    assert with_experts["Activations"] > 1.2 * plain["Activations"]


@pytest.mark.parametrize(
    ("name", "budget", "measured_gib"),
    [
        ("Qwen3.5-4B", 5120, 31.56),
        ("gemma-4-E2B", 4096, 25.55),
        ("six layers of Qwen3-30B-A3B", 5120, 11.5),
        ("six layers of gpt-oss-20b", 5120, 8.76),
        ("Granite-3.3-8B", 5120, 42.37),
    ],
)
def test_planned_memory_is_close_to_what_a_gpu_measured(shapes, name, budget, measured_gib):
    memory = make_plan(work(shape=shapes[name], token_budget=budget)).execution.memory

    assert (sum(memory.values()) - memory["Runtime"]) / GIB == pytest.approx(measured_gib, rel=0.05)


def loaded_bytes(plan):
    """The model, without its adapter."""
    memory = plan.execution.memory
    return memory["Model"] - memory["Gradients"]


def test_mxfp4_takes_the_bytes_of_its_files_whatever_the_method(shapes):
    for method in ("lora", "qlora"):
        plan = make_plan(work(shape=shapes["gpt-oss-20b"], method=method))

        assert loaded_bytes(plan) == pytest.approx(13_761_264_768, rel=1e-3)


def test_a_cpu_is_planned_to_widen_mxfp4(shapes):
    assert (
        loaded_bytes(make_plan(work(None, shapes["gpt-oss-20b"], rows=100))) > 2 * WEIGHTS["gpt-oss-20b"][0]
    )


def test_a_base_in_four_bits_takes_the_bytes_of_its_files():
    # More than the 5.7 GB of one that is wholly quantised, as when some layers are left in 16 bits.
    shape = LLAMA_8B.as_stored({"quantization_config": {"quant_method": "bitsandbytes"}}, 7_500_000_000)
    plan = make_plan(work(shape=shape))

    assert (plan.execution.method, loaded_bytes(plan)) == ("qlora", pytest.approx(7.5e9))


def test_fp8_is_planned_as_the_16_bits_that_it_is_widened_to():
    shape = LLAMA_8B.as_stored({"quantization_config": {"quant_method": "fp8"}}, 9_000_000_000)

    assert make_plan(work(shape=shape)).methods == make_plan(work()).methods
    assert make_plan(work(shape=shape)).execution.method == "lora"


@pytest.mark.parametrize(
    ("name", "gib"), [("gpt-oss-20b", 16), ("gemma-4-26B-A4B", 24), ("Qwen3-30B-A3B", 20)]
)
def test_large_mixtures_fit_small_cards(shapes, name, gib):
    plan = make_plan(work("rtx-4090", shapes[name], memory_limit_gb=gib))

    assert (plan.refusal, plan.execution.engine, plan.execution.method) == (None, "tuned", "qlora")
    assert plan.execution.peak_bytes < gib * GIB


@pytest.mark.parametrize(
    ("name", "card", "obstacle"),
    [
        ("Qwen3.5-4B", "h100", None),
        ("Qwen3.5-4B", None, None),
        ("Qwen3.5-4B", "t4", "need bf16"),
        ("gpt-oss-20b", "t4", "need bf16"),
        ("granite-4.0-350m", "t4", None),
        ("LFM2.5-1.2B", "h100", "conv layers"),
    ],
)
def test_the_plan_says_why_a_model_is_not_on_the_tuned_path(shapes, name, card, obstacle):
    plan = make_plan(work(card, shapes[name], rows=100))

    assert plan.execution.engine == ("stock" if obstacle else "tuned")
    assert (obstacle or "end to end") in reason_for("engine", plan)


def test_transformers_own_layers_are_always_compiled_on_a_gpu(shapes):
    plan = make_plan(work(shape=shapes["gemma-4-E2B"], max_steps=5, compile=False))

    assert plan.execution.compile
    assert any("always compiled" in note.text for note in plan.notes)


def test_four_bits_for_qwen3_5_come_with_a_warning(shapes):
    roomy, cramped = (make_plan(work(shape=shapes["Qwen3.5-9B"], memory_limit_gb=gib)) for gib in (40, 16))

    assert roomy.notes == []
    assert "advises against 4 bits" in cramped.notes[0].text


@pytest.mark.parametrize("gib", [3.8, 6, 7.6, 12, 15.6, 24, 32, 80])
def test_the_suggested_model_trains_in_16_bits_on_the_tuned_path(shapes, gib):
    card = CARDS["rtx-4090"].device.model_copy(
        update=dict.fromkeys(("total_bytes", "free_bytes"), int(gib * GIB))
    )
    model = suggest_model(card)
    plan = make_plan(replace(work(shape=shape_of(model, shapes), longest=1024), device=card))

    assert "Qwen3.5" in model.id
    assert (plan.refusal, plan.execution.method, plan.execution.engine) == (None, "lora", "tuned")


def test_a_card_before_ampere_is_offered_a_model_that_is_tuned_there(shapes):
    plan = make_plan(work("t4", shape_of(suggest_model(CARDS["t4"].device), shapes)))

    assert (plan.refusal, plan.execution.engine) == (None, "tuned")


def test_the_list_gives_today_s_models_their_true_sizes(shapes):
    current = [
        model for model in MODELS if any(name in model.id for name in ("Qwen3.5", "gemma-4", "gpt-oss"))
    ]

    assert len(current) == 7
    for model in current:
        shape = shape_of(model, shapes)
        assert model.parameters == pytest.approx(shape.text_weights + shape.other_weights, rel=0.005), (
            model.id
        )


COUNT_WITHOUT_TORCH = """
import json, sys
from pathlib import Path
sys.modules["torch"] = None
from tuneloft.models.snapshots import find_model
from tuneloft.worker.sizing.shapes import count_weights, read_shape

for folder in map(Path, sys.argv[2:]):
    snapshot = find_model(str(folder)).snapshot
    shape, notes = count_weights(read_shape(snapshot, False), snapshot, False, Path(sys.argv[1]))
    print(json.dumps([shape.text_weights, [note.text for note in notes]]))
"""


@pytest.mark.slow
def test_a_job_without_torch_gets_a_census_once_and_says_when_it_cannot(tmp_path):
    configs = {
        "mixtral": {"model_type": "mixtral"},
        "broken": {"model_type": "mixtral", "hidden_act": "none"},
    }
    for name, config in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-c", COUNT_WITHOUT_TORCH, tmp_path, *(tmp_path / name for name in configs)]
    counted, (estimate, [doubt]) = map(json.loads, subprocess.check_output(command).splitlines())

    assert counted == [WEIGHTS["Mixtral-8x7B"][0], []]
    assert len(list((tmp_path / "shapes").iterdir())) == 1
    assert "could not be outlined" in doubt and "none" in doubt
    assert estimate == pytest.approx(counted[0], rel=0.01)
