"""KTO on tiny models, against the installed TRL's own trainer."""

import json
import math

import pytest
import worker_jobs
from worker_jobs import CLOSE, COUNTING, ON_GPU, Job, evaluate, in_process

from tuneloft.protocol.suspects import SUSPECTS, Suspects
from tuneloft.protocol.verdict import answered_rows

# Two thumbs up for each down. With a long prompt beside a long answer, a mismatch outgrows every row.
THUMBS = [
    row | {"label": True}
    if n % 3
    else {"prompt": f"{row['prompt']} {'Go on. ' * (n % 9)}", "completion": "No, thanks.", "label": False}
    for n, row in enumerate(COUNTING)
]
GRADIENTS = "gradients.pt"


def keep_the_gradients():
    """Each step's, with the weights that it began from."""
    import torch

    from tuneloft.worker.train.kto import KtoTrainer

    take_step = KtoTrainer.take_step

    def keeping(self, step):
        loss = take_step(self, step)
        kept = {name: (w.data.cpu(), w.grad.cpu()) for name, w in self.model.named_parameters()}
        torch.save(kept, self.inputs.folder.path / GRADIENTS)
        return loss

    KtoTrainer.take_step = keeping


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "name"), [("auto", "tuned"), ("stock", "stock")])
def test_the_loss_and_every_gradient_are_trl_s(tmp_path, tiny_model, engine, name):
    settings = {"task": "kto", "method": "full", "beta": 0.05, "batch_size": 8, "holdout": 0, "warmup": 0}
    settings |= {"max_steps": 3, "learning_rate": 0.001, "token_budget": 160, "engine": engine}
    job = Job(tmp_path, tiny_model, rows=THUMBS, **settings).train(keep_the_gradients)

    trl = in_process(_last_step_by_trl, job.folder, tiny_model)

    assert job.engine["name"] == name
    assert "32 thumbs up, each weighing 1, and 16 down, each 2." in job.notes
    # The model has left its reference, so that the KL estimate is part of the loss.
    assert trl["kl"] > 0.1
    ours = {"loss": "loss", "kl": "kl", "rewards/margins": "reward_margin"}
    ours |= {"rewards/chosen": "desirable_reward", "rewards/rejected": "undesirable_reward"}
    for theirs, own in ours.items():
        assert job.curve(own)[-1] == pytest.approx(trl[theirs], rel=10 * CLOSE), own
    assert trl["worst_gradient_error"] < 10 * CLOSE


@pytest.mark.slow
def test_it_learns_resumes_is_judged_and_exports(tmp_path, tiny_model):
    settings = {"rows": THUMBS, "task": "kto", "holdout": 0.5, "learning_rate": 0.002, "batch_size": 8}
    job = Job(tmp_path / "tuned", tiny_model, verdict_answers=100, **settings)
    assert job.train(worker_jobs.stop_at_step_2).ending == "stopped"
    unbroken = Job(tmp_path / "stock", tiny_model, engine="stock", **settings).train()
    job.train()

    for name in ("loss", "grad_norm", "kl"):
        assert job.curve(name) == pytest.approx(unbroken.curve(name), rel=10 * CLOSE, abs=10 * CLOSE), name
    assert [point["reward_accuracy"] for point in job.events("evaluation")] == [0.5, 1.0]
    assert "preference accuracy rose from 50.0% to 100.0% on 24 rows" in job.verdict["sentence"].lower()
    assert job.verdict["conclusion"] == "better"
    answered = answered_rows(job.folder.path, 0, 100)
    assert answered
    assert all(THUMBS[one.row - 1]["label"] for one in answered)
    suspects = Suspects.model_validate_json((job.folder.path / SUSPECTS).read_bytes())
    assert suspects.scored == 32 - len(answered)
    assert all(THUMBS[one.row - 1]["label"] for one in suspects.unlikely)
    assert job.export("merged", tmp_path / "merged") == []

    (tmp_path / "bad.jsonl").write_text("\n".join(json.dumps(row) for row in THUMBS if not row["label"]))
    again = evaluate(job.folder.result, tmp_path / "bad.jsonl", tmp_path / "again")["finished"][0]["result"]
    assert (again["tuned"]["preference_accuracy"], again["tuned"]["loss"], again["answered"]) == (1, None, 0)
    assert any("Every row here has a thumbs-down" in warning for warning in again["warnings"])


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(tmp_path, tiny_model):
    settings = {"rows": THUMBS, "task": "kto", "max_steps": 2, "learning_rate": 0.002, "holdout": 0}
    alone = Job(tmp_path / "alone", tiny_model, **settings).train()
    ranks = {"parallelism": "ddp", "processes": 1 if ON_GPU else 2}
    shared = Job(tmp_path / "shared", tiny_model, **settings, **ranks).train()

    for name in ("loss", "grad_norm", "kl"):
        assert shared.curve(name) == pytest.approx(alone.curve(name), rel=10 * CLOSE, abs=10 * CLOSE), name
    assert (shared.folder.path / SUSPECTS).exists()


def test_one_sided_data_trains_with_a_warning(tmp_path, tiny_model):
    rows = [row | {"label": False} for row in COUNTING]
    job = Job(
        tmp_path, tiny_model, rows=rows, task="kto", max_steps=2, sample_answers=1, eval_steps=1
    ).train()

    assert "one-sided, with 0 thumbs up" in job.notes
    assert job.curve("undesirable_reward")[1] < 0
    assert "reward_margin" not in job.events("metric")[-1]
    assert job.verdict["answered"] == 0
    assert "failed" not in job.notes


def _last_step_by_trl(folder, model):
    """TRL's trainer as it is installed: its own tokens, mismatches, collator, forward passes and loss."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.trainer.utils import add_fused_lm_head

    from tuneloft.data.tokens.token_file import TokenFile
    from tuneloft.planning.steps import Steps
    from tuneloft.worker.train.trainer import as_trl_wrote_it

    recipe, tokens = folder.read_spec().recipe, TokenFile(folder.data / "train")
    places = Steps(tokens.lengths, recipe.batch_size, recipe.seed).rows(recipe.max_steps - 1)
    tokenizer = AutoTokenizer.from_pretrained(folder.data / "tokenizer")
    rows = []
    for row in (THUMBS[place] for place in places):
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        rows.append(row | {"prompt": prompt})

    policy, reference = (AutoModelForCausalLM.from_pretrained(model, dtype="float32") for _ in range(2))
    kept = torch.load(folder.path / GRADIENTS)
    for name, weight in policy.named_parameters():
        weight.data.copy_(kept[name][0])
    arguments = as_trl_wrote_it("kto_config").KTOConfig(
        str(folder.path / "trl"),
        beta=recipe.beta,
        undesirable_weight=2.0,
        per_device_train_batch_size=len(rows),
        max_length=int(tokens.lengths.max()),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    module = as_trl_wrote_it("kto_trainer")
    module.add_fused_lm_head = add_fused_lm_head
    trainer = module.KTOTrainer(
        policy, reference, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    errors = [
        ((w.grad - kept[name][1]).norm() / w.grad.norm()).item() for name, w in policy.named_parameters()
    ]
    assert all(map(math.isfinite, errors))
    figures = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    return figures | {"loss": loss.item(), "worst_gradient_error": max(errors)}
