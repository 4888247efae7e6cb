"""Follows the trainer: times and reports each step, and decides when to evaluate, save and stop."""

import math
import resource
import signal
import time
from collections import deque
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TrainerCallback

from ...errors import TuneloftError
from ...planning.advice import Adviser
from ...planning.plan import Note
from ...planning.steps import Steps
from ...protocol.events import CheckpointEvent, HeldOutEvent, MetricEvent
from ..distributed import ranks
from ..reporting import STOP_SIGNALS, announce, inform, tell
from .trackers import Tracking
from .trainer import EngineTrainer

RECENT_STEPS = 200
CHECKPOINT_SECONDS = 300
# fp16's scaler finds its scale by overflowing, and skips those steps. This many in a row is no search.
MOST_SKIPPED_STEPS = 30


class Meter:
    def __init__(self, steps: Steps, total_steps: int, eval_steps: int) -> None:
        self._steps, self._total_steps, self._eval_steps = steps, total_steps, eval_steps
        self._total_tokens = steps.tokens_before(total_steps)
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_STEPS)
        self._timed_tokens, self._timed_seconds = 0, 0.0
        self._steps_timed = 0
        self._last = time.perf_counter()
        self.evaluation_seconds = 0.0

    def restart(self) -> None:
        """After work that is not a step's: evaluating or saving."""
        self._last = time.perf_counter()

    def step_done(self, step: int, written: int | None = None) -> dict[str, float]:
        """The figures for a step, counted from 1. `written` is GRPO's tokens, which the plan only guesses."""
        now = time.perf_counter()
        seconds, self._last = now - self._last, now
        tokens = sum(self._steps.row_lengths(step - 1))
        self._steps_timed += 1
        if self._steps_timed == 2:  # The first step also set up the optimizer.
            self._recent.clear()
            self._timed_tokens, self._timed_seconds = 0, 0.0
        self._recent.append((tokens, seconds))
        self._timed_tokens += tokens
        self._timed_seconds += seconds

        # By tokens and not by steps, because steps differ several times over in size.
        recent_tokens, recent_seconds = map(sum, zip(*self._recent, strict=True))
        training_left = (
            (self._total_tokens - self._steps.tokens_before(step)) * recent_seconds / recent_tokens
        )
        evaluations_left = ceil((self._total_steps - step) / self._eval_steps)
        return {
            "tokens": written or tokens,
            "seconds": seconds,
            "tokens_per_second": (written or tokens) / seconds,
            "seconds_left": training_left + evaluations_left * self.evaluation_seconds,
            "memory_bytes": memory_in_use(),
        }

    @property
    def whole_run_seconds(self) -> float | None:
        """The time of all the run's steps, at the pace of those that this process took."""
        return self._total_tokens * self._timed_seconds / self._timed_tokens if self._timed_tokens else None


def memory_in_use() -> int:
    """What torch holds of the GPU's memory, or the process of RAM."""
    return torch.cuda.memory_reserved() if torch.cuda.is_initialized() else psutil.Process().memory_info().rss


def peak_memory() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Monitor(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self,
        trainer: EngineTrainer,
        meter: Meter,
        adviser: Adviser,
        tracking: Tracking,
        start_engine: Callable[[], object],
        after_evaluation: Callable[[int, float], bool],
        publish_checkpoint: Callable[[Path, int], None],
    ) -> None:
        """`after_evaluation` follows those between the first step and the last. True ends the training."""
        self._trainer, self._folder, self._recipe = trainer, trainer.inputs.folder, trainer.inputs.recipe
        self._plan, self._task = trainer.inputs.prepared.plan, trainer.inputs.task
        self._meter, self._adviser, self._tracking = meter, adviser, tracking
        self._start_engine = start_engine
        self._after_evaluation, self._publish_checkpoint = after_evaluation, publish_checkpoint
        self._signalled = self._save_wanted = self.ended_early = False
        self.held_out_loss: float | None = None
        self._skipped_steps = 0
        self._ways: dict[int, str] = {}
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    @property
    def stop_requested(self) -> bool:
        return self._signalled or self._folder.stop_request.exists()

    def defer_stops(self) -> None:
        """From here on there is work to lose, so a stop waits until that is saved."""
        for request in STOP_SIGNALS:
            signal.signal(request, self._request_stop)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        compiling = ". Compiling its kernels can take minutes" if self._plan.execution.compile else ""
        announce(self._folder, f"Checking the engine on this model{compiling}")
        self._start_engine()
        if state.global_step == 0:
            self._evaluate(0)
        self.defer_stops()
        announce(self._folder, "Training")
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        self._meter.restart()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        # Metrics are in the event log; the trainer's copy would grow in every checkpoint.
        state.log_history.clear()
        step, total, loss = state.global_step, state.max_steps, logs["loss"]
        grad_norm = self._checked_grad_norm(step, loss, logs["grad_norm"])
        own = self._trainer.figures
        figures: dict[str, Any] = {**own, **self._meter.step_done(step, own.get("tokens"))}
        figures["computed_tokens"] = sum(ranks.gather(self._trainer.engine.computed_tokens))
        learning = {"loss": loss, "learning_rate": logs["learning_rate"], "grad_norm": grad_norm}
        if self._recipe.is_distributed:
            figures["ranks"] = self._ask_the_ranks(figures["memory_bytes"])
            figures["memory_bytes"] = max(rank["memory_bytes"] for rank in figures["ranks"])
        self._folder.append(
            MetricEvent.model_validate({"step": step, "total_steps": total} | learning | figures)
        )
        numbers = {name: x for name, x in {**learning, **figures}.items() if isinstance(x, int | float)}
        self._tracking.log(step, "train", numbers)
        self._tracking.log(step, "rewards", figures.get("rewards", {}))
        for note in (
            self._adviser.after_sampling(figures["no_spread_share"], figures["cut_off_share"], self._recipe)
            if self._task.writes_answers
            else self._adviser.after_step(step, loss, figures["tokens_per_second"])
        ):
            tell(self._folder, note)
        if step % self._plan.learning.eval_steps == 0 or step == total:
            self._evaluate(step)

        every = self._recipe.checkpoint_steps
        due = step % every == 0 if every else time.monotonic() > self._next_checkpoint
        # Ranks have their own clocks and signals, and must act as one.
        due, stop = map(any, zip(*ranks.gather((due, self.stop_requested)), strict=True))
        self._save_wanted |= due or stop
        may_save = self._trainer.can_save_after(step)
        control.should_save = step < total and not self.ended_early and self._save_wanted and may_save
        control.should_training_stop |= self.ended_early or (stop and control.should_save)
        self._saving_since = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        self._publish_checkpoint(Path(args.output_dir) / f"checkpoint-{step}", step)
        self._folder.append(CheckpointEvent(step=step))
        now, self._save_wanted = time.monotonic(), False
        # Large checkpoints come less often, so that saving stays under a twentieth of the time.
        self._next_checkpoint = now + max(CHECKPOINT_SECONDS, 20 * (now - self._saving_since))
        self._meter.restart()

    def _ask_the_ranks(self, memory_bytes: int) -> list[dict[str, float]]:
        engine = self._trainer.engine
        own = {"tokens": engine.tokens, "seconds": engine.seconds, "memory_bytes": memory_bytes}
        answers = ranks.gather((own, engine.description))
        for rank, (_, way) in enumerate(answers):
            if way not in (engine.description, self._ways.get(rank)):
                inform(self._folder, f"Rank {rank} goes on differently: {way}. The log says why.")
            self._ways[rank] = way
        return [figures for figures, _ in answers]

    def _request_stop(self, *_: object) -> None:
        self._signalled = True

    def _evaluate(self, step: int) -> None:
        began = time.perf_counter()
        figures = self._trainer.held_out_figures()
        loss = self.held_out_loss = figures.get("loss")
        if loss is not None:
            if not math.isfinite(loss):
                raise self._diverged(step, "held-out loss")
            self._folder.append(HeldOutEvent.model_validate({"step": step, **figures}))
            self._tracking.log(step, "held_out", figures)
            print(f"Step {step}: held-out loss {loss:.4f}", flush=True)
            for note in self._adviser.after_evaluation(step, loss):
                tell(self._folder, note)
        self._meter.evaluation_seconds = time.perf_counter() - began
        if loss is not None and 0 < step < self._plan.learning.total_steps:
            self.ended_early = self._after_evaluation(step, loss)
        self._meter.restart()

    def _checked_grad_norm(self, step: int, loss: float, grad_norm: float) -> float | None:
        if not math.isfinite(loss):
            raise self._diverged(step, "loss")
        if math.isfinite(grad_norm):
            self._skipped_steps = 0
            return grad_norm
        self._skipped_steps += 1
        if self._trainer.accelerator.scaler is None or self._skipped_steps > MOST_SKIPPED_STEPS:
            raise self._diverged(step, "gradient")
        return None

    def _diverged(self, step: int, what: str) -> TuneloftError:
        lower = float(f"{self._plan.learning.learning_rate / 5:.2g}")
        advice = f"A lower learning rate usually cures a {what} that is not finite: try {lower:g}."
        tell(self._folder, Note(text=advice, level="warning", fix={"learning_rate": lower}))
        return TuneloftError(
            f"The {what} was not a finite number at step {step}, so training stopped. Earlier checkpoints "
            f"are kept. Clone the run with a learning rate of {lower:g}, or use bf16 or fp32 if this is fp16."
        )
