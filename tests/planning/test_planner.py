from dataclasses import replace

import numpy as np
import pytest

from tuneloft.errors import InputError
from tuneloft.hardware.device import Device
from tuneloft.models.shape import ModelShape
from tuneloft.planning.cards import CARDS
from tuneloft.planning.planner import make_plan
from tuneloft.planning.search import Work
from tuneloft.recipe import Recipe
from tuneloft.units import GIB
from tuneloft.worker.__main__ import unsloth_settings

LLAMA_8B = ModelShape.from_config(
    {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }
)
EXPERTS = ModelShape.from_config(
    {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 6,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "vocab_size": 262144,
        "tie_word_embeddings": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    }
)
SMALL = ModelShape("llama", 30, 576, 1536, 576, 192, 49152, tied=True)
LAPTOP = Device(kind="cpu", name="CPU", total_bytes=16 * GIB, free_bytes=12 * GIB, cores=2)


def work(card="h100", shape=LLAMA_8B, rows=15_000, longest=2048, **settings):
    lengths = np.random.default_rng(0).lognormal(5, 0.8, rows).astype(int).clip(8, longest)
    lengths[0] = longest
    device = CARDS[card].device if card else LAPTOP
    return Work(Recipe(model="m", dataset="d", **settings), shape, device, lengths, 0.4, lengths[1:20])


def unsloth_compiles(plan):
    return "UNSLOTH_COMPILE_DISABLE" not in unsloth_settings(plan)


def reason_for(setting, plan):
    return next(choice.reason for choice in plan.choices if choice.setting == setting)


def test_weights_are_counted_as_the_real_model_has_them():
    assert LLAMA_8B.text_weights == pytest.approx(8_030_261_248, rel=1e-4)
    assert LLAMA_8B.adapter_weights(16, []) == 41_943_040
    assert LLAMA_8B.adapter_weights(8, ["q_proj", "v_proj"]) == 3_407_872


@pytest.mark.parametrize(
    ("card", "method", "precision", "recomputes"),
    [
        ("h100", "lora", "bf16", False),
        ("mi300x", "lora", "bf16", False),
        ("rtx-4090", "lora", "bf16", True),
        ("rtx-3060", "qlora", "bf16", True),
        ("t4", "qlora", "fp16", True),
    ],
)
def test_each_card_gets_a_plan_that_fits_it(card, method, precision, recomputes):
    plan = make_plan(work(card))
    chosen = plan.execution

    assert (chosen.method, chosen.precision, chosen.checkpointed_layers > 0) == (
        method,
        precision,
        recomputes,
    )
    assert plan.refusal is None
    assert chosen.peak_bytes == sum(chosen.memory.values()) < plan.device.free_bytes
    assert chosen.token_budget >= 2048
    assert [each.method for each in plan.methods] == ["full", "lora", "qlora"]


@pytest.mark.parametrize(
    ("chip", "precision"), [("gfx1030", "fp16"), ("gfx1035", "fp16"), ("gfx1100", "bf16")]
)
def test_a_radeon_without_bf16_is_planned_in_fp16(chip, precision):
    radeon = work("rx-7900-xtx")
    radeon = replace(radeon, device=radeon.device.model_copy(update={"architecture": chip}))

    assert make_plan(radeon).execution.precision == precision


def test_the_card_never_changes_what_is_learnt():
    assert len({make_plan(work(card, method="qlora")).learning.model_dump_json() for card in CARDS}) == 1


@pytest.mark.parametrize(
    ("settings", "measured_gib"),
    [
        ({"method": "lora", "token_budget": 5120}, 38.58),
        ({"method": "qlora", "token_budget": 5120}, 30.46),
        ({"method": "qlora", "token_budget": 4096, "checkpointed_layers": 32}, 10.0),
    ],
)
def test_predicted_memory_is_close_to_what_an_h200_measured(settings, measured_gib):
    memory = make_plan(work(compile=True, **settings)).execution.memory

    assert (sum(memory.values()) - memory["Runtime"]) / GIB == pytest.approx(measured_gib, rel=0.05)


@pytest.mark.parametrize(("budget", "measured_gib"), [(5120, 11.89), (13312, 23.6)])
def test_four_bit_experts_on_the_stock_path_get_what_an_h200_measured_and_little_more(budget, measured_gib):
    memory = make_plan(
        work(shape=EXPERTS, method="qlora", token_budget=budget, engine="stock")
    ).execution.memory

    assert measured_gib <= (sum(memory.values()) - memory["Runtime"]) / GIB <= 1.15 * measured_gib


def test_every_choice_has_a_reason_and_a_users_own_setting_is_not_a_choice():
    plan = make_plan(work(batch_size=32))

    assert all(choice.reason for choice in plan.choices)
    assert {choice.setting for choice in plan.choices} == {
        *("epochs", "learning_rate", "method", "engine", "precision"),
        *("token_budget", "checkpointed_layers", "compile"),
    }
    assert plan.learning.batch_size == 32


def test_the_reason_for_lora_says_when_qlora_would_be_quicker():
    roomy, cramped = make_plan(work()), make_plan(work(memory_limit_gb=22))
    _, lora, qlora = cramped.methods

    assert roomy.execution.method == cramped.execution.method == "lora"
    assert "less time" not in reason_for("method", roomy)
    assert f"take {1 - qlora.seconds / lora.seconds:.0%} less time" in reason_for("method", cramped)


def test_compiling_is_chosen_only_when_it_repays_itself():
    assert make_plan(work(method="full", shape=SMALL, epochs=20)).execution.compile
    # Our own kernels serve an adapter.
    assert not make_plan(work()).execution.compile
    assert not make_plan(work(method="full", shape=SMALL, max_steps=5)).execution.compile


def test_the_stock_path_too_compiles_only_for_a_long_run():
    short, long = (make_plan(work(engine="stock", max_steps=steps)) for steps in (50, 5000))

    assert not unsloth_compiles(short)
    assert unsloth_compiles(long)


def test_the_stock_path_compiles_experts_only_on_request_however_long_the_run():
    usual, asked = (
        make_plan(work(shape=EXPERTS, max_steps=50_000, compile=wish, engine="stock"))
        for wish in (None, True)
    )

    assert not unsloth_compiles(usual)
    assert "mixture of experts" in reason_for("compile", usual)
    assert unsloth_compiles(asked)


@pytest.mark.parametrize(("family", "head_width"), [("gpt_oss", 64), ("qwen3_5_text", 256)])
def test_flex_attention_is_compiled_even_for_a_short_run_unless_the_user_says_no(family, head_width):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "vocab_size": 1000, "head_dim": head_width}
    shape = ModelShape.from_config({"model_type": family, **sizes})
    usual, eager = (
        make_plan(work(shape=shape, max_steps=5, compile=wish, engine="stock")) for wish in (None, False)
    )

    assert unsloth_compiles(usual)
    assert "attention" in reason_for("compile", usual)
    assert not unsloth_compiles(eager)
    assert eager.execution.seconds < usual.execution.seconds - 30


def test_an_override_is_obeyed_and_told_its_cost():
    plan = make_plan(work(checkpointed_layers=32))

    assert plan.execution.checkpointed_layers == 32
    assert "% longer" in plan.notes[0].text
    assert plan.notes[0].fix == {"checkpointed_layers": None}


@pytest.mark.parametrize(
    ("card", "settings", "fix"),
    [
        ("rtx-3060", {"method": "full"}, {"method": "qlora"}),
        ("rtx-4090", {"method": "full"}, {"method": "lora"}),
        ("strix-halo", {"method": "full"}, {"optimizer": "adamw_8bit"}),
        ("rtx-4090", {"method": "lora", "checkpointed_layers": 0}, {"checkpointed_layers": None}),
        ("h100", {"memory_limit_gb": 1}, {"memory_limit_gb": None}),
        ("rtx-3060", {"longest": 32768, "max_length": 32768}, {"method": "qlora", "max_length": 16384}),
    ],
)
def test_what_cannot_fit_is_refused_with_the_nearest_thing_that_does(card, settings, fix):
    refused = work(card, **settings)

    assert make_plan(refused).refusal.fix == fix
    assert make_plan(refused.with_settings(**fix).cut_to(fix.get("max_length", 2048))).refusal is None


def test_a_model_too_large_for_any_setting_names_a_card_that_would_do():
    refusal = make_plan(work("rtx-3060", replace(LLAMA_8B, layers=256))).refusal

    assert refusal.fix is None
    assert "smaller model" in refusal.text
    assert "H100" in refusal.text


def test_time_learns_from_past_runs_but_not_for_another_card():
    fresh, learnt = make_plan(work()), make_plan(work(), past_slowdowns=[2.0, 1.9, 9.0])

    assert learnt.execution.seconds - fresh.execution.seconds > fresh.execution.step_seconds
    assert learnt.execution.step_seconds == fresh.execution.step_seconds
    assert "earlier runs" in learnt.notes[0].text
    assert make_plan(work(), hypothetical=True, past_slowdowns=[2.0]).execution == fresh.execution


@pytest.mark.parametrize(("rows", "batch_size", "steps"), [(2, 2, 5), (304, 4, 152), (15_000, 16, 938)])
def test_defaults_adapt_to_the_size_of_the_dataset(rows, batch_size, steps):
    learning = make_plan(work(None, SMALL, rows, longest=64)).learning

    assert (learning.batch_size, learning.total_steps, learning.learning_rate) == (batch_size, steps, 1e-3)


def test_an_unknown_architecture_takes_the_stock_path_and_says_so():
    plan = make_plan(work(shape=replace(LLAMA_8B, family="olmo")))

    assert plan.execution.engine == "stock"
    assert any("olmo" in choice.reason for choice in plan.choices)


@pytest.mark.parametrize(
    ("card", "settings", "message"),
    [
        ("t4", {"precision": "bf16"}, "cannot train in bf16"),
        (None, {"optimizer": "adamw_8bit"}, "needs a GPU"),
    ],
)
def test_settings_that_the_device_lacks_are_refused(card, settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(work(card, **settings))
