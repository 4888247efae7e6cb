"""DPO and GRPO on tiny models."""

import math
from statistics import fmean

import pytest
import worker_jobs
from worker_jobs import CLOSE, ON_GPU, PAIRS, Job, evaluate, in_process

from tuneloft.protocol.rewards import read_completions

WORDS = """
def words(completions, completion_ids, **columns):
    return [len(answer[0]["content"].split()) / len(ids) for answer, ids in zip(completions, completion_ids)]
"""
KEEP = """
def keep(completion_ids, **columns):
    with open({file!r}, "a") as file:
        print(completion_ids, file=file)
    return [sum(ids) % 7 for ids in completion_ids]
"""
GRPO = {
    "rewards": [{"name": "words", "code": WORDS, "weight": 2}, "length"],
    "num_generations": 4,
    "batch_size": 8,
    "max_completion_length": 8,
}
NAMES = ("loss", "grad_norm")


def assert_same(job, other, *names):
    for name in (*NAMES, *names):
        assert job.curve(name) == pytest.approx(other.curve(name), rel=10 * CLOSE, abs=CLOSE), name


@pytest.mark.slow
def test_dpo_learns_the_preference_on_either_path_and_resumes(tmp_path, tiny_model):
    settings = {"rows": PAIRS, "holdout": 0.25, "learning_rate": 0.002, "token_budget": 160}
    tuned = Job(tmp_path / "tuned", tiny_model, **settings).train(worker_jobs.stop_at_step_2)
    assert tuned.ending == "stopped"
    stock = Job(tmp_path / "stock", tiny_model, engine="stock", **settings).train()

    assert_same(tuned.train(), stock, "reward_margin")
    assert tuned.engine["name"] == "tuned"
    assert tuned.curve()[0] == pytest.approx(math.log(2), rel=CLOSE)
    assert [point["reward_accuracy"] for point in tuned.events("evaluation")] == [0.5, 1.0]
    assert tuned.verdict["sentence"] == "Better: preference accuracy rose from 50.0% to 100.0% on 12 rows."
    assert tuned.export("merged", tmp_path / "merged") == []
    again = evaluate(tuned.folder.result, tmp_path / "tuned/rows.jsonl", tmp_path / "again", answers=2)
    assert again["finished"][0]["result"]["sentence"].endswith("50.0% to 100.0% on 48 rows.")


def test_dpo_s_gradient_is_that_of_the_published_loss(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, rows=PAIRS, method="full", beta=0.3, max_steps=1, holdout=0).train()

    expected = in_process(_dpo_gradient_norm, job.folder, tiny_model)

    assert job.curve("grad_norm") == [pytest.approx(expected, rel=10 * CLOSE)]


@pytest.mark.slow
def test_dpo_after_sft_is_measured_against_the_sft_model(tmp_path, tiny_model):
    first = Job(tmp_path / "sft", tiny_model).train()
    job = Job(tmp_path / "dpo", tiny_model, start=first, rows=PAIRS, holdout=0.25, learning_rate=0).train()

    assert job.curve() == pytest.approx([math.log(2)] * 4, rel=CLOSE)
    assert job.verdict["conclusion"] == "no_clear_difference"
    assert job.verdict["base"]["loss"] < first.verdict["base"]["loss"] - 0.5


@pytest.mark.slow
def test_grpo_after_sft_raises_its_reward_and_keeps_each_step_s_answers(tmp_path, tiny_model):
    rows = [{"prompt": f"Is {n} lucky?", "completion": "no" if n % 4 else "yes"} for n in range(48)]
    first = Job(tmp_path / "sft", tiny_model, rows=rows, method="full", max_steps=30, holdout=0).train()
    settings = {"batch_size": 32, "num_generations": 16, "max_steps": 12, "learning_rate": 0.005}
    settings |= {"rewards": [{"name": "regex", "pattern": "^yes$", "weight": 2}, "length"], "holdout": 0.25}
    job = Job(tmp_path / "grpo", tiny_model, start=first, rows=rows, **GRPO | settings, verdict_answers=12)
    job.train()

    rewards = job.curve("reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.5
    assert (job.verdict["measure"], job.verdict["conclusion"]) == ("reward", "better")
    assert job.verdict["tuned"]["exact_match"] < job.verdict["base"]["exact_match"]
    assert job.verdict["tuned"]["loss"] is None
    groups = read_completions(job.folder.path, 12).groups
    answers = [answer for group in groups for answer in group.completions]
    assert [len(group.completions) for group in groups] == [16, 16]
    assert fmean(answer.reward for answer in answers) == pytest.approx(rewards[-1])
    assert all(one.reward == 2 * one.rewards["regex"] + one.rewards["length"] for one in answers)
    early = read_completions(job.folder.path, 1).groups[0].completions
    assert max(early, key=lambda answer: answer.reward).advantage > 0
    assert job.export("adapter", tmp_path / "adapter") == []
    again = evaluate(job.folder.result, tmp_path / "grpo/rows.jsonl", tmp_path / "again")
    assert again["finished"][0]["result"]["tuned"]["reward"] > 2.5


@pytest.mark.slow
def test_grpo_with_a_kl_term_and_reused_samples_is_the_same_on_either_path_and_resumed(tmp_path, tiny_model):
    settings = {**GRPO, "beta": 0.1, "num_iterations": 2, "temperature": 0.7, "learning_rate": 0.001}
    stock = Job(tmp_path / "stock", tiny_model, engine="stock", checkpointed_layers=2, **settings).train()
    tuned = Job(tmp_path / "tuned", tiny_model, **settings).train(worker_jobs.stop_at_step_1)
    assert tuned.folder.kept_steps() == [2]
    tuned.train()

    assert tuned.curve("kl")[0] < 1e-6 < tuned.curve("kl")[1]
    # The later sample is drawn from trained weights, at the recipe's temperature.
    assert max(tuned.curve("sampler_gap") + stock.curve("sampler_gap")) < (0.1 if ON_GPU else 1e-4)
    assert tuned.curve("reward")[0] == tuned.curve("reward")[1] != tuned.curve("reward")[2]
    if not ON_GPU:  # In 16 bits, the two paths soon write different answers.
        assert_same(tuned, stock, "kl", "reward")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe", {"rows": PAIRS, "method": "qlora"}),
        ("gemma4", {"rows": PAIRS}),
        ("qwen3_5", GRPO),
        ("gpt_oss", GRPO),
    ],
    ids=["dpo-qwen3_5_moe", "dpo-gemma4", "grpo-qwen3_5", "grpo-gpt_oss"],
)
def test_today_s_families_learn_from_pairs_and_rewards_on_either_path(
    tmp_path, small_tokenizer, family, settings
):
    settings = {**settings, "max_steps": 2, "learning_rate": 0.001, "holdout": 0}
    tuned = Job(tmp_path / "tuned", small_tokenizer, family, **settings).train()

    assert (tuned.ending, tuned.engine["name"]) == ("finished", "tuned"), tuned.engine
    assert "Tuned decoding is not used" not in tuned.notes
    assert min(tuned.curve("grad_norm")) > 0
    if not ON_GPU:  # In 16 bits, the two paths soon write different answers.
        assert_same(tuned, Job(tmp_path / "stock", tuned.model, engine="stock", **settings).train())


def test_grpo_s_gradient_over_two_ranks_is_that_of_the_published_loss(tmp_path, tiny_model):
    ranks = {"parallelism": "ddp", "processes": 1 if ON_GPU else 2}
    code = KEEP.format(file=str(tmp_path / "ids"))
    settings = {**GRPO, "rewards": [{"name": "keep", "code": code}], "temperature": 0.8}
    job = Job(tmp_path, tiny_model, **settings, **ranks, method="full", max_steps=1, holdout=0).train()

    expected = in_process(_grpo_gradient_norm, job.folder, tiny_model, tmp_path / "ids")

    assert job.curve("grad_norm") == [pytest.approx(expected, rel=10 * CLOSE)]


def test_answers_that_all_score_alike_raise_a_warning(tmp_path, tiny_model):
    job = Job(tmp_path, tiny_model, **{**GRPO, "rewards": ["strict_format"]}, max_steps=5).train()

    assert job.curve("no_spread_share") == [1.0] * 5
    assert job.curve("grad_norm") == [0.0] * 5
    assert "all answers scored the same" in job.notes
    assert "cut off at 8 tokens" in job.notes
    assert job.verdict["conclusion"] == "too_few_rows"


def test_a_mistake_in_a_reward_ends_the_run_with_its_line(tmp_path, tiny_model):
    broken = [{"name": "broken", "code": "def broken(completions, **_):\n    return 1 / 0"}]

    assert (
        "line 2: ZeroDivisionError" in Job(tmp_path, tiny_model, **{**GRPO, "rewards": broken}).train().ending
    )


def _first_step(folder, model):
    from transformers import AutoModelForCausalLM

    from tuneloft.data.tokens.token_file import TokenFile
    from tuneloft.planning.steps import steps_for
    from tuneloft.protocol.results import Prepared

    prepared, tokens = (
        Prepared.model_validate_json(folder.prepared.read_bytes()),
        TokenFile(folder.data / "train"),
    )
    recipe, size = folder.read_spec().recipe, prepared.plan.learning.batch_size
    steps = steps_for(recipe, prepared.audit.task, tokens.lengths, size)
    return AutoModelForCausalLM.from_pretrained(model, dtype="float32"), [
        tokens[row] for row in steps.rows(0)
    ]


def _log_probabilities(model, ids, temperature=1.0):
    import torch

    ids = torch.tensor(ids)
    return (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def _gradient_norm(model, loss):
    loss.backward()
    return math.hypot(*(weight.grad.norm().item() for weight in model.parameters()))


def _dpo_gradient_norm(folder, model):
    import torch

    model, rows = _first_step(folder, model)
    scores = torch.stack([_log_probabilities(model, ids)[mask[1:]].sum() for ids, mask in rows])
    gains = scores - scores.detach()
    return _gradient_norm(model, -torch.nn.functional.logsigmoid(0.3 * (gains[0::2] - gains[1::2])).mean())


def _grpo_gradient_norm(folder, model, kept_ids):
    import json

    import torch
    from transformers import AutoTokenizer

    decode = AutoTokenizer.from_pretrained(model).backend_tokenizer.decode
    by_text = {decode(ids).strip(): ids for line in kept_ids.open() for ids in json.loads(line)}
    answers = [
        by_text[one.text] for group in read_completions(folder.path, 1).groups for one in group.completions
    ]
    model, prompts = _first_step(folder, model)
    rewards = torch.tensor([float(sum(ids) % 7) for ids in answers]).view(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    total = sum(
        advantage * _log_probabilities(model, [*prompt.tolist(), *answer], 0.8)[-len(answer) :].sum()
        for (prompt, _), answer, advantage in zip(prompts, answers, advantages.flatten(), strict=True)
    )
    return _gradient_norm(model, -total / sum(map(len, answers)))
