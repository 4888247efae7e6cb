"""On a GPU, a step is reported once the next has been queued. Here a CPU is made to do the same."""

from functools import partial

import pytest
import worker_jobs
from worker_jobs import CLOSE, Job

STEPS = {"max_steps": 7, "eval_steps": 3, "checkpoint_steps": 5}


def run_ahead(sabotage=None):
    from tuneloft.worker.reporting import inform
    from tuneloft.worker.train.monitor import Monitor
    from tuneloft.worker.train.trainer import EngineTrainer

    Monitor._runs_ahead = lambda _: True
    take_step = EngineTrainer.training_step

    def announced(trainer, *arguments):
        inform(trainer.inputs.folder, f"{trainer.state.global_step + 1}")
        return take_step(trainer, *arguments)

    EngineTrainer.training_step = announced
    if sabotage:
        sabotage()


def test_a_step_keeps_its_figures_and_comes_before_its_evaluation_or_checkpoint(tmp_path, tiny_model):
    plain = Job(tmp_path / "plain", tiny_model, **STEPS).train()
    ahead = Job(tmp_path / "ahead", tiny_model, **STEPS).train(run_ahead)

    for figure in ("loss", "grad_norm", "learning_rate", "tokens", "computed_tokens"):
        assert ahead.curve(figure) == pytest.approx(plain.curve(figure), rel=CLOSE), figure
    order = [
        f"start {event.text}" if event.kind == "note" else f"{event.kind} {event.step}"
        for event, _ in ahead.folder.read()
        if event.kind in ("metric", "evaluation", "checkpoint") or getattr(event, "text", "").isdigit()
    ]
    assert ", ".join(order) == (
        "evaluation 0, start 1, start 2, metric 1, start 3, metric 2, metric 3, evaluation 3, "
        "start 4, start 5, metric 4, metric 5, checkpoint 5, start 6, metric 6, evaluation 6, "
        "start 7, metric 7, evaluation 7"
    )


@pytest.mark.parametrize("checkpoint_steps", [3, 4])
def test_no_checkpoint_is_made_after_a_loss_that_is_not_finite(tmp_path, tiny_model, checkpoint_steps):
    job = Job(tmp_path, tiny_model, max_steps=7, checkpoint_steps=checkpoint_steps)

    job.train(partial(run_ahead, worker_jobs.diverge_at_step_3))

    assert "not a finite number at step 3" in job.ending
    assert ([metric["step"] for metric in job.events("metric")], job.events("checkpoint")) == ([1, 2], [])
