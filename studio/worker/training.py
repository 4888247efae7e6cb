"""The train job: load, train from the newest checkpoint, leave a result, and judge it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from .loading import load_model, restore_weights, save_weights  # isort: skip (Unsloth is first)

import torch
from pydantic import BaseModel
from transformers import AutoTokenizer

from ..data.token_file import TokenFile
from ..errors import TuneloftError
from ..job_folder import JobFolder, TrainSpec
from ..planning.advice import Adviser
from ..planning.cards import GIB
from ..planning.costs import RUNTIME_BYTES
from ..planning.plan import Note
from ..planning.steps import Steps
from ..prepared import Prepared
from ..recipe import Method, Recipe
from ..verdict import Verdict
from .builders import Builders
from .checkpoints import Best, Checkpoints, move_into_place
from .engine import DTYPES, Limits, Row
from .manifest import Manifest, write_whole
from .meter import Meter, peak_memory
from .monitor import Monitor
from .reporting import Stopped, announce, tell
from .results import describe, first_manifest, save_whole_model
from .runner import Runner
from .tracking import Tracking
from .trainer import StepTrainer, training_arguments

if TYPE_CHECKING:
    from .judging.in_training import Judge

# Written as soon as the result is safe, before the verdict.
OUTCOME_FILE = "outcome.json"


class Outcome(BaseModel):
    method: Method
    # The last step trained, and the one whose weights are the result.
    step: int
    result_step: int
    loss: float | None
    held_out_loss: float | None
    step_seconds: float | None
    predicted_step_seconds: float
    peak_bytes: int
    verdict: Verdict | None = None


def run(spec: TrainSpec, folder: JobFolder) -> Outcome:
    if not (folder.path / OUTCOME_FILE).exists():
        return Training(spec.recipe, folder).run()
    # The last launch died in the verdict, perhaps for lack of memory, and would only do so again.
    Checkpoints(folder, spec.recipe.keep_checkpoints).tidy()
    outcome = Outcome.model_validate_json((folder.path / OUTCOME_FILE).read_bytes())
    outcome.verdict = Manifest.load(folder.result).verdict
    if outcome.held_out_loss is not None and not outcome.verdict:
        text = "The verdict was interrupted, but the result is saved. Score it with `tuneloft eval`."
        tell(folder, Note(text=text, level="warning"))
    return outcome


class Training:
    def __init__(self, recipe: Recipe, folder: JobFolder) -> None:
        self.recipe, self.folder = recipe, folder
        self.prepared = Prepared.model_validate_json(folder.prepared.read_bytes())
        self.plan = plan = self.prepared.plan
        self.dtype = DTYPES[plan.execution.precision]
        self.train, self.held_out = TokenFile(folder.data / "train"), TokenFile(folder.data / "held_out")
        self.steps = Steps(self.train.lengths, plan.learning.batch_size, recipe.seed)
        self.checkpoints = Checkpoints(folder, recipe.keep_checkpoints)
        self.resumed_step = max(self.checkpoints.steps(), default=0)
        folder.emit("rewind", step=self.resumed_step)
        self.last_loss: torch.Tensor | None = None
        self.last_held_out_loss: float | None = None

        announce(folder, f"Loading {self.prepared.model.name}")
        self._claim_device()
        self.tokenizer = AutoTokenizer.from_pretrained(
            folder.data / "tokenizer", trust_remote_code=recipe.trust_remote_code
        )
        self.model, self.manifest = self._load()
        self.monitor: Monitor | None = None
        self.judge = self._find_a_judge()

        arguments = training_arguments(recipe, plan, self.checkpoints.unfinished)
        self.trainer = StepTrainer(self.model, self.tokenizer, arguments, self._take_step)
        self.builders = Builders(recipe, plan, self.trainer, self.steps, self.train, self.held_out)
        self.runner = Runner(
            folder,
            limits=Limits(plan.execution.token_budget, plan.execution.checkpointed_layers),
            floor=Limits(self.builders.longest_row, self.model.config.get_text_config().num_hidden_layers),
            tuned=self.builders.tuned if plan.execution.engine == "tuned" else None,
            stock=self.builders.stock,
        )

    def run(self) -> Outcome:
        learning, execution = self.plan.learning, self.plan.execution
        if self.judge and execution.method == "full" and not self.resumed_step:
            self.judge.keep_the_base(execution.step_seconds)
            self.runner.release()
        with Tracking(self.folder, self.recipe, self.resumed_step) as tracking:
            meter = Meter(self.steps, learning.total_steps, learning.eval_steps)
            step = self._train(meter, tracking)

            announce(self.folder, "Saving the result")
            self.runner.release()
            self.trainer.optimizer.state.clear()
            self.model.zero_grad()
            result_step = self._go_back_to_the_best() or step
            self._save_result(result_step)
            outcome = Outcome(
                method=execution.method,
                step=step,
                result_step=result_step,
                loss=None if self.last_loss is None else self.last_loss.item(),
                held_out_loss=self.last_held_out_loss,
                step_seconds=meter.whole_run_seconds,
                predicted_step_seconds=execution.step_seconds,
                peak_bytes=peak_memory(),
            )
            write_whole(self.folder.path / OUTCOME_FILE, outcome)
            self.checkpoints.tidy()

            seconds = (meter.whole_run_seconds or execution.step_seconds) * step / learning.total_steps
            if self.judge and (verdict := self.judge.verdict(seconds)):
                outcome.verdict = verdict
                Manifest.load(self.folder.result).model_copy(update={"verdict": verdict}).save(
                    self.folder.result
                )
                tracking.log(step, "base", verdict.base.model_dump())
                tracking.log(step, "tuned", verdict.tuned.model_dump())
        return outcome

    def _train(self, meter: Meter, tracking: Tracking) -> int:
        total, seconds = self.plan.learning.total_steps, self.plan.execution.step_seconds
        self.monitor = Monitor(
            self.folder,
            self.recipe,
            self.plan,
            meter,
            Adviser(self.plan, self.steps.tokens_before(total) / seconds),
            tracking,
            start_engine=lambda: self.runner.run(lambda _: None),
            held_out_loss=self._held_out_loss,
            after_evaluation=self._after_evaluation,
            publish_checkpoint=self._publish_checkpoint,
        )
        self.trainer.add_callback(self.monitor)
        resumed = str(self.checkpoints.path(self.resumed_step)) if self.resumed_step else None
        self.trainer.train(resume_from_checkpoint=resumed)
        step: int = self.trainer.state.global_step
        if step < total and not self.monitor.ended_early:
            raise Stopped
        return step

    def _find_a_judge(self) -> "Judge | None":
        if not len(self.held_out):
            if self.recipe.keep_best or self.recipe.early_stopping:
                text = "No rows are held out, so no step can be called the best: the result is the last one."
                tell(self.folder, Note(text=text, level="warning"))
            return None
        from .judging.in_training import Judge  # Only now: a run without a verdict pays nothing for it.

        def stop_requested() -> bool:
            return self.monitor is not None and self.monitor.stop_requested

        return Judge(self.folder, self.recipe, self.model, self.tokenizer, self.dtype, stop_requested)

    def _claim_device(self) -> None:
        if self.plan.device.kind == "cpu":
            return
        if not torch.cuda.is_available():
            raise TuneloftError(
                f"torch cannot use {self.plan.device.name}. Run `tuneloft doctor` for the fix."
            )
        if limit := self.recipe.memory_limit_gb:
            share = (limit * GIB - RUNTIME_BYTES) / torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)))

    def _load(self) -> tuple[Any, Manifest]:
        earlier = Manifest.load(self.folder.start) if self.recipe.start_from else None
        # An earlier full run is this one's base model; an earlier adapter is its first weights.
        inherited = earlier if earlier and earlier.method != "full" else None
        token_ids = inherited.token_ids if inherited else list(self.prepared.audit.new_token_ids)
        try:
            model = load_model(self.recipe, self.prepared, token_ids)
        except torch.OutOfMemoryError:
            raise TuneloftError(
                "The model does not fit in the GPU's free memory. Close other programs that use it "
                "and resume, or clone the run with QLoRA."
            ) from None

        if self.resumed_step:
            restore_weights(model, self.checkpoints.path(self.resumed_step))
            return model, Manifest.load(self.checkpoints.path(self.resumed_step))
        manifest = first_manifest(self.recipe, self.prepared, model, self.tokenizer, self.train, token_ids)
        if inherited:
            restore_weights(model, self.folder.start)
        return model, manifest

    def _take_step(self, step: int) -> torch.Tensor:
        rows = [Row(*self.train[row]) for row in self.steps.rows(step)]
        self.last_loss = self.runner.run(lambda engine: engine.accumulate(rows, step))
        return self.last_loss

    def _held_out_loss(self) -> float | None:
        if len(self.held_out):
            batches = self.builders.held_out_batches()
            total = self.runner.run(
                lambda engine: sum(
                    engine.summed_loss([Row(*self.held_out[row]) for row in rows]) for rows in batches
                )
            )
            self.last_held_out_loss = total / int(self.held_out.trained.sum())
        return self.last_held_out_loss

    def _after_evaluation(self, step: int, loss: float) -> bool:
        patience = self.recipe.early_stopping
        if patience or self.recipe.keep_best:
            best = self.checkpoints.offer_best(
                Best(step=step, loss=loss), lambda to: save_weights(self.model, to)
            )
            if patience and step - best.step >= patience * self.plan.learning.eval_steps:
                text = f"Stopped early at step {step:,}: the held-out loss was lowest at step {best.step:,}."
                tell(self.folder, Note(text=text))
                return True
        if self.judge:
            self.judge.show_samples(step)
        return False

    def _go_back_to_the_best(self) -> int | None:
        best, last = self.checkpoints.best(), self.last_held_out_loss
        if best is None or last is None or last < best.loss:
            return None
        restore_weights(self.model, self.checkpoints.best_path(best))
        self.last_held_out_loss = best.loss
        text = f"The result is step {best.step:,}, whose held-out loss is {best.loss:.4g} (last: {last:.4g})."
        tell(self.folder, Note(text=text))
        return best.step

    def _make_exportable(self, written: Path, step: int) -> None:
        describe(written, self.model, self.manifest, step, self.folder.data / "tokenizer")
        if self.plan.execution.method == "full":
            save_whole_model(self.model, written)

    def _publish_checkpoint(self, written: Path, step: int) -> None:
        self.runner.run(lambda _: self._make_exportable(written, step))
        self.checkpoints.publish(written, step)

    def _save_result(self, step: int) -> None:
        written = self.checkpoints.unfinished / "result"
        written.mkdir(parents=True)
        if self.plan.execution.method != "full":
            save_weights(self.model, written)
        self._make_exportable(written, step)
        move_into_place(written, self.folder.result)
