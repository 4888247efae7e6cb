from dataclasses import replace

import numpy as np
import pytest
from test_planner import LLAMA_8B, work

from tuneloft.errors import InputError
from tuneloft.planning.planner import make_plan
from tuneloft.planning.steps import share_out, steps_for
from tuneloft.recipe import Recipe

LLAMA_70B = replace(LLAMA_8B, layers=80, hidden=8192, intermediate=28672, query_width=8192)


def grpo(has_vllm=False, card="h100", **settings):
    return replace(work(card, rewards=["length"], longest=600, **settings), task="grpo", has_vllm=has_vllm)


@pytest.mark.parametrize(
    ("shape", "method", "parallelism", "engine"),
    [
        (LLAMA_8B, "lora", "ddp", "tuned"),
        (LLAMA_8B, "full", "fsdp", "stock"),
        (LLAMA_70B, "lora", "fsdp", "stock"),
        (LLAMA_70B, "qlora", "ddp", "tuned"),
    ],
)
def test_a_model_is_sharded_only_when_one_card_cannot_hold_it(shape, method, parallelism, engine):
    plan = make_plan(work(shape=shape, method=method, processes=8))

    assert (plan.execution.parallelism, plan.execution.engine, plan.refusal) == (parallelism, engine, None)
    assert "parallelism" in [choice.setting for choice in plan.choices]


def test_more_cards_take_the_same_steps_sooner():
    one, four = (make_plan(work(batch_size=64, compile=True, processes=count)) for count in (1, 4))

    assert one.learning == four.learning
    assert 3 < one.execution.step_seconds / four.execution.step_seconds < 4


def test_ddp_that_cannot_fit_is_refused_with_sharding_as_the_fix():
    assert make_plan(work(method="full", processes=8, parallelism="ddp")).refusal.fix == {
        "parallelism": "auto"
    }


def test_grpo_is_not_sharded():
    assert make_plan(grpo(method="full", processes=8)).refusal.fix == {"method": "lora"}
    with pytest.raises(InputError, match="GRPO needs the whole model"):
        make_plan(grpo(processes=2, parallelism="fsdp"))


@pytest.mark.parametrize(
    ("settings", "size"),
    [({}, 32), ({"batch_size": 20}, 24), ({"batch_size": 20, "num_generations": 6, "processes": 3}, 36)],
)
def test_grpo_s_batch_gives_each_rank_whole_prompts(settings, size):
    plan = make_plan(grpo(**settings))

    assert plan.learning.batch_size == size
    assert str(size) in [choice.value for choice in plan.choices if choice.setting == "batch_size"]


@pytest.mark.parametrize(
    ("has_vllm", "method", "sampler", "reason"),
    [
        (True, "lora", "vllm", "shares"),
        (False, "lora", "builtin", "not installed"),
        (True, "qlora", "builtin", "4-bit"),
    ],
)
def test_vllm_samples_where_it_can_and_the_plan_says_why_not(has_vllm, method, sampler, reason):
    plan = make_plan(grpo(has_vllm, method=method))

    assert plan.execution.sampler == sampler
    assert reason in next(choice.reason for choice in plan.choices if choice.setting == "sampler")
    assert (plan.execution.memory["Sampling"] > 2 * LLAMA_8B.text_weights) == (sampler == "vllm")


def test_pairs_stay_together_and_each_is_met_once_in_an_epoch():
    steps = steps_for(Recipe(model="m", dataset="d"), "dpo", np.arange(10, 30), 4)
    rows = [row for step in range(3) for row in steps.rows(step)]

    assert sorted(rows) == list(range(20))
    assert [row + 1 for row in rows[0::2]] == rows[1::2]
    assert steps.tokens_before(3) == sum(range(10, 30))


def test_few_prompts_still_fill_every_step_and_a_sample_lasts_its_iterations():
    recipe = Recipe(model="m", dataset="d", num_generations=2, num_iterations=2)
    steps = steps_for(recipe, "grpo", np.array([5, 6, 7]), 8)
    rows = [row for step in (0, 2, 4) for row in steps.rows(step)]

    assert steps.rows(0) == steps.rows(1)
    assert rows[0::2] == rows[1::2]
    assert np.bincount(rows).tolist() == [8, 8, 8]


def test_ranks_get_every_row_once_and_about_as_many_tokens():
    lengths = np.random.default_rng(0).integers(20, 500, 64).tolist()
    shares = share_out(lengths, 4)
    totals = [sum(lengths[row] for row in share) for share in shares]

    assert sorted(row for share in shares for row in share) == list(range(64))
    assert max(totals) < 1.02 * min(totals)
