"""What the verdict's tests do inside a worker's process: sabotage, and measurements to compare with."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import worker_jobs


def _when_generating(action):
    from tuneloft.worker.generate.scheduler import BatchScheduler

    step = BatchScheduler.step

    def sabotaged(self):
        action(self._arrived)
        return step(self)

    BatchScheduler.step = sabotaged


def _send(number, _):
    os.kill(os.getpid(), number)


def _fail(_):
    raise RuntimeError("no kernel for this card")


def _run_out_of_memory(prompts):
    import torch

    if len(prompts) > 3:
        raise torch.OutOfMemoryError("CUDA out of memory.")


fail_in_generation = partial(_when_generating, _fail)
stop_in_generation = partial(_when_generating, partial(_send, signal.SIGTERM))
die_in_generation = partial(_when_generating, partial(_send, signal.SIGKILL))


def lack_memory_for_large_batches():
    from tuneloft.worker.verdict.evaluator import Evaluator

    _when_generating(_run_out_of_memory)
    score = Evaluator.score

    def score_rows_in_pieces(self, who):
        self._scored_tokens = 24
        return score(self, who)

    Evaluator.score = score_rows_in_pieces


def leave_no_time_for_answers():
    from tuneloft.worker.verdict import evaluator, in_training

    in_training.LEAST_ANSWER_SECONDS = in_training.ANSWER_SHARE = 0
    evaluator.CPU_LIMITS = evaluator.GPU_LIMITS = 2**25, 4


def make_the_held_out_loss_rise_after_step_2():
    from tuneloft.worker.train.sft import SftTrainer

    measure = SftTrainer.held_out_figures

    def rising(self):
        return {"loss": measure(self)["loss"] + 10 * max(0, self.state.global_step - 2)}

    SftTrainer.held_out_figures = rising


def track_offline_and_stop_at_step_2():
    track_offline()
    worker_jobs.stop_at_step_2()


def track_offline():
    scratch = Path(os.environ["TUNELOFT_HOME"], "wandb")
    os.environ["WANDB_MODE"] = "offline"
    os.environ.update({f"WANDB_{name}_DIR": str(scratch) for name in ("CACHE", "CONFIG", "DATA")})


def uninstall_wandb():
    sys.modules["wandb"] = None


def generate_three_ways(folder):
    """A padded batch through our generator, each prompt alone through transformers', and seeded samples."""
    import torch
    from transformers import AutoModelForCausalLM

    from tuneloft.worker.generate.generator import Generator, Sampling

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        if weight.ndim > 1:  # Large enough that every token and position matters.
            weight.data.normal_(std=0.5)
    prompts = [[5, 900, 31], [7] * 2 + list(range(100, 120)), [44]]

    def ours(stops=(), *sampling):
        steps = list(Generator(model, torch.float32, stops).stream(prompts, 8, *sampling))
        return [[step[place] for step in steps if place in step] for place in range(len(prompts))]

    generate = getattr(model, "_old_generate", model.generate)
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    alone = [generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]
    model.train()
    state = torch.get_rng_state()
    return {
        "alone": alone,
        "batched": ours(),
        "stopping": ours([alone[0][2]]),
        "sampled": [ours((), Sampling(2.0, 0.95, 50, seed)) for seed in (1, 1, 2)],
        "untouched": model.training and torch.is_grad_enabled() and torch.equal(state, torch.get_rng_state()),
    }
