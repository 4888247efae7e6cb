"""Follows the trainer: reports each step, and decides when to evaluate, save and stop."""

import math
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..errors import TuneloftError
from ..job_folder import JobFolder
from ..planning.advice import Adviser
from ..planning.plan import Note, Plan
from ..recipe import Recipe
from .meter import Meter
from .reporting import announce, tell
from .tracking import Tracking

CHECKPOINT_SECONDS = 300
# fp16's scaler finds its scale by overflowing, and skips those steps. This many in a row is no search.
MOST_SKIPPED_STEPS = 30


class Monitor(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self,
        folder: JobFolder,
        recipe: Recipe,
        plan: Plan,
        meter: Meter,
        adviser: Adviser,
        tracking: Tracking,
        start_engine: Callable[[], object],
        held_out_loss: Callable[[], float | None],
        after_evaluation: Callable[[int, float], bool],
        publish_checkpoint: Callable[[Path, int], None],
    ) -> None:
        """`after_evaluation` follows those between the first step and the last. True ends the training."""
        self._folder, self._recipe, self._plan = folder, recipe, plan
        self._meter, self._adviser, self._tracking = meter, adviser, tracking
        self._start_engine, self._held_out_loss = start_engine, held_out_loss
        self._after_evaluation, self._publish_checkpoint = after_evaluation, publish_checkpoint
        self.stop_requested = self.ended_early = False
        self._skipped_steps = 0
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        announce(self._folder, "Checking the engine on this model")
        self._start_engine()
        if state.global_step == 0:
            self._evaluate(0)
        # From here on there is work to lose, so a stop waits for the step and saves it.
        signal.signal(signal.SIGTERM, self._request_stop)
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
        figures = self._meter.step_done(step)
        learning = {"loss": loss, "learning_rate": logs["learning_rate"], "grad_norm": grad_norm}
        self._folder.emit("metric", step=step, total_steps=total, **learning, **figures)
        self._tracking.log(step, "train", {**learning, **figures})
        for note in self._adviser.after_step(step, loss, figures["tokens_per_second"]):
            tell(self._folder, note)
        if step % self._plan.learning.eval_steps == 0 or step == total:
            self._evaluate(step)

        every = self._recipe.checkpoint_steps
        due = step % every == 0 if every else time.monotonic() > self._next_checkpoint
        control.should_save = step < total and not self.ended_early and (due or self.stop_requested)
        control.should_training_stop |= self.ended_early or (self.stop_requested and control.should_save)
        self._saving_since = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        self._publish_checkpoint(Path(args.output_dir) / f"checkpoint-{step}", step)
        self._folder.emit("checkpoint", step=step)
        now = time.monotonic()
        # Large checkpoints come less often, so that saving stays under a twentieth of the time.
        self._next_checkpoint = now + max(CHECKPOINT_SECONDS, 20 * (now - self._saving_since))
        self._meter.restart()

    def _request_stop(self, *_: object) -> None:
        self.stop_requested = True

    def _evaluate(self, step: int) -> None:
        began = time.perf_counter()
        loss = self._held_out_loss()
        if loss is not None:
            if not math.isfinite(loss):
                raise self._diverged(step, "held-out loss")
            self._folder.emit("evaluation", step=step, loss=loss)
            self._tracking.log(step, "held_out", {"loss": loss})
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
        if self._plan.execution.precision != "fp16" or self._skipped_steps > MOST_SKIPPED_STEPS:
            raise self._diverged(step, "gradient")
        return None

    def _diverged(self, step: int, what: str) -> TuneloftError:
        lower = float(f"{self._plan.learning.learning_rate / 5:.2g}")
        advice = f"A lower learning rate usually cures a {what} that is not finite: try {lower:g}."
        tell(self._folder, Note(text=advice, level="warning", fix={"learning_rate": lower}))
        return TuneloftError(
            f"The {what} was not a finite number at step {step}, so training stopped. Earlier checkpoints "
            "are "
            f"kept. Clone the run with a learning rate of {lower:g}, or use bf16 or fp32 if this is fp16."
        )
