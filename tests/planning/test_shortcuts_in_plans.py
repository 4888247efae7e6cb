from dataclasses import replace

import numpy as np
import pytest
from test_planner import EXPERTS, LLAMA_8B, work

from tuneloft.data.tokens.token_file import TokenFile, TokenWriter
from tuneloft.planning.planner import make_plan
from tuneloft.planning.prefixes import SharedRows
from tuneloft.units import GIB


def pairs(count, prompt=100, answer=10):
    return [np.array([n] * prompt + [side] * answer) for side in (-1, -2) for n in range(count)]


def with_prefix(folder, length, card="h100", own=30, **settings):
    """Rows with tokens of their own, after a prefix."""
    with TokenWriter(folder) as writer:
        for row in range(200):
            writer.add([*range(length), *[1000 + row] * own], [True] * (length + own))
    tokens = TokenFile(folder)
    usual = work(card, batch_size=16, max_steps=12, **settings)
    return replace(usual, tokens=tokens, lengths=tokens.lengths, held_out_lengths=tokens.lengths[:5])


def note_with(words, plan):
    return next((note for note in plan.notes if words in note.text), None)


def test_each_distinct_prefix_is_computed_once():
    random = np.random.default_rng(0)
    rows = [random.integers(0, 2, random.integers(1, 9)) * 256 for _ in range(60)]
    step = SharedRows.of(rows)

    assert step.computed == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    for batch in step.split(12, 20):
        assert batch.computed <= 12 and batch.repeated <= 20 and batch.shared[0] == 0
    assert sorted(place for batch in step.split(12, 20) for place in batch.places) == list(range(60))


def test_a_split_keeps_a_pair_together_where_one_more_row_would_fit():
    assert [batch.computed for batch in SharedRows.of(pairs(4)).split(350)] == [240, 240]


@pytest.mark.parametrize(("ranks", "computed"), [(2, [240, 240]), (4, [120] * 4), (9, [110] * 8 + [0])])
def test_ranks_get_whole_pairs_while_there_are_enough(ranks, computed):
    assert [share.computed for share in SharedRows.of(pairs(4)).share_out(ranks)] == computed


def test_the_plan_counts_what_a_system_prompt_saves(tmp_path):
    shared = with_prefix(tmp_path, 560, lora_dropout=0.1)
    plan, apart = make_plan(shared), make_plan(replace(shared, tokens=None))

    assert plan.execution.saved_share == pytest.approx(15 * 560 / (16 * 590))
    assert "dropout mask" in note_with("saves about 89% of the tokens", plan).text
    assert plan.execution.step_seconds < apart.execution.step_seconds / 4
    assert plan.execution.peak_bytes < apart.execution.peak_bytes


def test_fewer_rows_share_at_a_time_where_memory_is_short(tmp_path):
    ample, short = (
        make_plan(with_prefix(tmp_path, 2000, method="qlora", memory_limit_gb=limit)).execution
        for limit in (40, 11)
    )

    assert short.fits
    assert ample.saved_share == pytest.approx(15 * 2000 / (16 * 2030))
    assert short.repeats_per_token < ample.repeats_per_token
    assert 0.4 < short.saved_share < ample.saved_share


def test_rows_with_little_in_common_are_not_shared(tmp_path):
    plan = make_plan(with_prefix(tmp_path, 1))

    assert not plan.execution.shares_prefixes
    assert not note_with("prefixes", plan)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (
            {"shape": replace(LLAMA_8B, family="qwen3_5_text", config={"rope_parameters": {"a": 1}})},
            "recurrent",
        ),
        ({"engine": "stock"}, "only the tuned path"),
    ],
)
def test_a_run_that_cannot_share_its_prefixes_says_why(tmp_path, settings, reason):
    plan = make_plan(with_prefix(tmp_path, 560, **settings))

    assert not plan.execution.shares_prefixes
    assert reason in note_with("89% of the tokens are prefixes", plan).text


def test_fp8_is_offered_and_never_chosen():
    usual, asked = make_plan(work()), make_plan(work(fp8=True))

    assert not usual.execution.fp8
    assert note_with("FP8 would make steps", usual).fix == {"fp8": True}
    assert asked.execution.fp8
    assert asked.execution.memory["FP8 copies"] == 2 * LLAMA_8B.dense_weights
    assert asked.execution.step_seconds < usual.execution.step_seconds / 1.2
    assert not note_with("FP8", make_plan(work("rtx-3060")))


@pytest.mark.parametrize(
    ("card", "settings", "reason"),
    [
        ("t4", {}, "Ada"),
        ("mi300x", {}, "NVIDIA"),
        ("rtx-4090", {}, "do not fit"),
        ("h100", {"method": "qlora"}, "4-bit"),
        ("h100", {"engine": "stock"}, "tuned path"),
        ("h100", {"shape": EXPERTS, "precision": "fp16"}, "bf16"),
    ],
)
def test_a_run_that_cannot_have_fp8_goes_without_and_says_why(card, settings, reason):
    plan, without = (make_plan(work(card, fp8=fp8, **settings)) for fp8 in (True, False))

    assert plan.execution == without.execution
    assert reason in note_with("FP8 is not used", plan).text


@pytest.mark.parametrize(("tokens", "limit"), [(41_000, 15), (80_000, 23)])
def test_a_long_row_fits_in_four_bits_with_tiles_and_ram(tokens, limit):
    plan = make_plan(work(longest=tokens, memory_limit_gb=limit))

    assert (plan.execution.method, plan.execution.tiled, plan.refusal) == ("qlora", True, None)
    assert note_with(f"{plan.execution.offloaded_layers} layers wait in", plan)


def test_no_more_goes_to_ram_than_must_and_nothing_is_tiled_that_fits_without():
    def chosen(limit):
        return make_plan(work(longest=41_000, method="qlora", memory_limit_gb=limit)).execution

    assert not chosen(70).tiled
    assert (chosen(30).tiled, chosen(30).offloaded_layers) == (True, 0)
    assert 0 < chosen(20).offloaded_layers < chosen(16).offloaded_layers


def test_a_long_row_is_refused_where_ram_is_short_too():
    plan = make_plan(replace(work(longest=80_000, memory_limit_gb=23), free_ram=8 * GIB))

    assert "of free RAM to hold activations, and 8" in plan.refusal.text
