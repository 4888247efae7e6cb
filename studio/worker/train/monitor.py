"""Follows the trainer: reports each step, and decides when to evaluate, save and stop."""

import math
import signal
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import torch
from transformers import TrainerCallback

from ...errors import TuneloftError
from ...planning.advice import Adviser
from ...planning.plan import Note
from ...protocol.events import CheckpointEvent, HeldOutEvent, MetricEvent
from ..distributed import ranks
from ..reporting import STOP_SIGNALS, announce, inform, tell
from .meter import Meter, Moment
from .trackers import Tracking
from .trainer import EngineTrainer

# After a longer step, the GPU's wait for the host is too small a share to put the report off for.
SHORT_STEP_SECONDS = 0.5
CHECKPOINT_SECONDS = 300
# fp16's scaler finds its scale by overflowing, and skips those steps. This many in a row is no search.
MOST_SKIPPED_STEPS = 30


class QueuedStep(NamedTuple):
    """Its loss and its gradient's norm can be read once `end` has come."""

    number: int
    loss: SupportsFloat
    grad_norm: SupportsFloat
    learning_rate: float
    figures: dict[str, Any]
    computed_tokens: int
    end: Moment

    @classmethod
    def of(cls, trainer: EngineTrainer, logs: dict[str, Any], copies: bool) -> "QueuedStep":
        """With `copies`, reading it will not wait for the steps that are queued after it."""
        loss, grad_norm = (
            torch.as_tensor(logs[name]).to("cpu", non_blocking=True) if copies else logs[name]
            for name in ("loss", "grad_norm")
        )
        own = dict(trainer.figures), trainer.engine.computed_tokens
        return cls(trainer.state.global_step, loss, grad_norm, logs["learning_rate"], *own, Moment())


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
        self._unreported: deque[QueuedStep] = deque()
        self._last_step_seconds = math.inf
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

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """After each step, which the GPU may still be working on."""
        if "loss" not in logs:
            return
        step, total, runs_ahead = state.global_step, state.max_steps, self._runs_ahead()
        self._unreported.append(QueuedStep.of(self._trainer, logs, copies=runs_ahead))
        evaluates = step % self._plan.learning.eval_steps == 0 or step == total
        self._report_steps(but_the_last=runs_ahead and not evaluates)
        if evaluates:
            self._evaluate(step)

        every = self._recipe.checkpoint_steps
        due = step % every == 0 if every else time.monotonic() > self._next_checkpoint
        # Ranks have their own clocks and signals, and must act as one.
        due, stop = map(any, zip(*ranks.gather((due, self.stop_requested)), strict=True))
        self._save_wanted |= due or stop
        if self._save_wanted:
            # No checkpoint is made of a step whose loss has not been seen to be finite.
            self._report_steps()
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

    def _runs_ahead(self) -> bool:
        """Whether to queue the next step before this one is reported, so that the GPU never waits."""
        alone_on_a_gpu = self._plan.device.kind != "cpu" and not self._recipe.is_distributed
        return alone_on_a_gpu and self._last_step_seconds < SHORT_STEP_SECONDS

    def _report_steps(self, but_the_last: bool = False) -> None:
        while len(self._unreported) > but_the_last:
            self._report(self._unreported.popleft())

    def _report(self, queued: QueuedStep) -> None:
        step, total = queued.number, self._plan.learning.total_steps
        timing = self._meter.step_done(step, queued.figures.get("tokens"), queued.end)
        self._last_step_seconds, loss = timing["seconds"], float(queued.loss)
        grad_norm = self._checked_grad_norm(step, loss, float(queued.grad_norm))
        figures: dict[str, Any] = {**queued.figures, **timing}
        figures["computed_tokens"] = sum(ranks.gather(queued.computed_tokens))
        learning = {"loss": loss, "learning_rate": queued.learning_rate, "grad_norm": grad_norm}
        if self._recipe.is_distributed:
            figures["ranks"] = self._ask_the_ranks(figures["memory_bytes"])
            figures["memory_bytes"] = max(rank["memory_bytes"] for rank in figures["ranks"])
        self._folder.append(
            MetricEvent.model_validate({"step": step, "total_steps": total} | learning | figures)
        )
        numbers = {name: x for name, x in {**learning, **figures}.items() if isinstance(x, int | float)}
        self._tracking.log(step, "train", numbers)
        self._tracking.log(step, "rewards", figures.get("rewards", {}))
        if self._task.writes_answers:
            notes = self._adviser.after_sampling(
                figures["no_spread_share"], figures["cut_off_share"], self._recipe
            )
            notes += self._adviser.after_rewards(
                figures["completion_length"], figures["rewards"], self._recipe
            )
        else:
            notes = self._adviser.after_step(step, loss, figures["tokens_per_second"])
        for note in notes:
            tell(self._folder, note)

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
