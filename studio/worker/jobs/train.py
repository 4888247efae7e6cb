"""The train job: load, train from the newest checkpoint, leave a result, and evaluate it."""

from contextlib import closing
from importlib import import_module
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ..model.loading import load_model, restore_weights, save_weights  # isort: skip (Unsloth is first)

import torch

from ...data.tokens.token_file import TokenFile
from ...errors import TuneloftError
from ...files import write_whole
from ...hardware.device import Device
from ...planning.advice import Adviser
from ...planning.costs import RUNTIME_BYTES, keeps_reference
from ...planning.steps import full_lengths, steps_for
from ...protocol.events import HeldOutEvent, RewindEvent, VerdictEvent
from ...protocol.job_folder import JobFolder
from ...protocol.manifest import Manifest, inherited_adapter
from ...protocol.results import Outcome, Prepared
from ...protocol.specs import TrainSpec
from ...recipe import Recipe
from ...tasks import TASKS
from ...units import GIB
from ..distributed import ranks
from ..distributed.data_parallel import DataParallelEngine
from ..engine.factory import EngineFactory
from ..engine.supervisor import EngineSupervisor
from ..model.keeping import keeper
from ..model.memory import out_of_memory_means
from ..model.precision import DTYPES
from ..reporting import Stopped, announce, inform, warn
from ..train.checkpoints import Best, Checkpoints, move_into_place
from ..train.meter import Meter, peak_memory
from ..train.monitor import Monitor
from ..train.results import describe, first_manifest, save_whole_model
from ..train.suspects import SuspectSearch
from ..train.trackers import Tracking
from ..train.trainer import EngineTrainer, Reference, TrainingInputs, common_arguments
from ..vision.reading import images_in, read_once
from ..vision.source import ImageSource
from .prepare import with_confirmed_base

if TYPE_CHECKING:
    from ..verdict.in_training import RunEvaluation

# Written as soon as the result is safe, before the verdict.
OUTCOME_FILE = "outcome.json"


def run(spec: TrainSpec, folder: JobFolder) -> Outcome:
    prepared = Prepared.model_validate_json(folder.prepared.read_bytes())
    _claim_device(spec.recipe, prepared.plan.device)
    if not ranks.gather((folder.path / OUTCOME_FILE).exists())[0]:
        with images_in(folder.data, spec.recipe, folder) as images:
            training = Training(spec.recipe, with_confirmed_base(folder), folder, images)
            with closing(training.trainer):
                return training.run()
    # The last launch died in the verdict, perhaps for lack of memory, and would only do so again.
    if ranks.is_first():
        Checkpoints(folder, spec.recipe.keep_checkpoints).tidy()
    outcome = Outcome.model_validate_json((folder.path / OUTCOME_FILE).read_bytes())
    outcome.verdict = Manifest.load(folder.result).verdict
    if prepared.audit.held_out_rows and not outcome.verdict:
        text = "The verdict was interrupted, but the result is saved. Score it with `tuneloft eval`."
        warn(folder, text)
    return outcome


def load_ahead(recipe: Recipe, planned: JobFolder) -> None:
    """In a waiting worker: what `run` would do first, for a run that is planned in this folder."""
    prepared = Prepared.model_validate_json(planned.prepared.read_bytes())
    _claim_device(recipe, prepared.plan.device)
    keeper.load_tokenizer(planned.data / "tokenizer", recipe)
    keeper.load(recipe, prepared)
    keeper.warm_up(prepared)
    # After loading, as in `run`: Unsloth has patched more by then.
    resolve_name(TASKS[prepared.audit.task].trainer)
    import_module("..verdict.in_training", __package__)


def _claim_device(recipe: Recipe, device: Device) -> None:
    on_gpu = device.kind != "cpu"
    if on_gpu and not torch.cuda.is_available():
        raise TuneloftError(f"torch cannot use {device.name}. Run `tuneloft doctor` for the fix.")
    if recipe.is_distributed:
        ranks.join(on_gpu)
    if on_gpu and (limit := recipe.memory_limit_gb):
        share = (limit * GIB - RUNTIME_BYTES) / torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)))


class Training:
    def __init__(
        self, recipe: Recipe, prepared: Prepared, folder: JobFolder, images: ImageSource | None = None
    ) -> None:
        self.recipe, self.prepared, self.folder, self.images = recipe, prepared, folder, images
        self.plan, self.task = plan, task = prepared.plan, prepared.audit.task
        self.dtype = DTYPES[plan.execution.precision]
        self.train, self.held_out = TokenFile(folder.data / "train"), TokenFile(folder.data / "held_out")
        lengths = full_lengths(recipe, task, self.train.lengths)
        self.steps = steps_for(recipe, task, lengths, plan.learning.batch_size)
        self.checkpoints = Checkpoints(folder, recipe.keep_checkpoints)
        self.resumed_step = self.checkpoints.go_back_to_whole()
        folder.append(RewindEvent(step=self.resumed_step))
        self.only_finishes = ranks.gather(folder.finish_request.exists())[0]
        if self.only_finishes and not self.resumed_step:
            raise TuneloftError("No checkpoint is whole, so there is nothing to finish with. Resume the run.")

        announce(folder, f"Loading {self.prepared.model.name}")
        self.tokenizer = keeper.take_tokenizer(folder.data / "tokenizer", recipe)
        self.model, self.manifest, self.reference = self._load()
        self.monitor: Monitor | None = None
        self.evaluation = self._plan_the_evaluation()

        inputs = TrainingInputs(folder, recipe, prepared, self.steps, self.train, self.held_out, images)
        kind = resolve_name(inputs.task.trainer)
        arguments = common_arguments(inputs, self.checkpoints.unfinished)
        self.trainer: EngineTrainer = kind(inputs, self.reference, self.model, self.tokenizer, arguments)
        self.factory = factory = EngineFactory(self.trainer)
        sharded = ranks.is_sharded(self.model)
        self.supervisor = EngineSupervisor(
            folder,
            limits=factory.planned,
            floor=factory.floor,
            tuned=factory.tuned if plan.execution.engine == "tuned" else None,
            stock=factory.stock,
            sharded=sharded,
        )
        self.trainer.engine = DataParallelEngine(self.supervisor, sharded, plan.execution.shares_prefixes)

    def run(self) -> Outcome:
        learning, execution = self.plan.learning, self.plan.execution
        self._read_the_images()
        if self.evaluation and execution.method == "full" and not (self.resumed_step or self.reference):
            self.evaluation.keep_the_base(execution.step_seconds)
            self.supervisor.release()
        with Tracking(self.folder, self.recipe, self.resumed_step) as tracking:
            meter = Meter(self.steps, learning.total_steps, learning.eval_steps)
            self.monitor = monitor = self._monitor(meter, tracking)
            step, last_held_out_loss = self._finish(monitor) if self.only_finishes else self._train(monitor)

            announce(self.folder, "Saving the result")
            self.supervisor.release()
            self.trainer.close()
            optimizer: Any = self.trainer.optimizer
            optimizer.state.clear()
            self.model.zero_grad()
            best = self._go_back_to_the_best(last_held_out_loss)
            result_step, last_loss = best.step if best else step, self.trainer.last_loss
            self._save_result(result_step)
            outcome = Outcome(
                method=execution.method,
                step=step,
                result_step=result_step,
                loss=None if last_loss is None else last_loss.item(),
                held_out_loss=best.loss if best else last_held_out_loss,
                step_seconds=meter.whole_run_seconds,
                predicted_step_seconds=execution.step_seconds,
                peak_bytes=max(ranks.gather(peak_memory())),
            )
            if ranks.is_first():
                write_whole(self.folder.path / OUTCOME_FILE, outcome)
                self.checkpoints.tidy()

            seconds = (meter.whole_run_seconds or execution.step_seconds) * step / learning.total_steps
            if self.evaluation and (verdict := self.evaluation.verdict(seconds)):
                outcome.verdict = verdict
                Manifest.load(self.folder.result).model_copy(update={"verdict": verdict}).save(
                    self.folder.result
                )
                self.folder.append(VerdictEvent(verdict=verdict))
                tracking.log(step, "base", verdict.base.figures())
                tracking.log(step, "tuned", verdict.tuned.figures())
        inputs, engine_for = self.trainer.inputs, self.factory.for_scoring
        SuspectSearch(inputs, self.model, self.tokenizer, engine_for, self._stop_requested).run(seconds)
        # torchrun gives the others only minutes once a node has left.
        ranks.gather(None)
        return outcome

    def _read_the_images(self) -> None:
        """Held-out ones first, which are met most often, and then those of the steps that are left."""
        if not self.images or self.recipe.train_vision:
            return
        last = self.resumed_step if self.only_finishes else self.plan.learning.total_steps
        rows: dict[int, None] = {}
        for step in range(self.resumed_step, last):
            if len(rows) == len(self.train):
                break
            rows |= dict.fromkeys(self.steps.rows(step))
        spans = chain(*map(self.held_out.images, range(len(self.held_out))), *map(self.train.images, rows))
        read_once(self.images, self.model, self.dtype, spans, self.folder)

    def _monitor(self, meter: Meter, tracking: Tracking) -> Monitor:
        total, seconds = self.plan.learning.total_steps, self.plan.execution.step_seconds
        return Monitor(
            self.trainer,
            meter,
            Adviser(self.plan, self.steps.tokens_before(total) / seconds),
            tracking,
            start_engine=lambda: self.supervisor.run(lambda _: None),
            after_evaluation=self._after_evaluation,
            publish_checkpoint=self._publish_checkpoint,
        )

    def _train(self, monitor: Monitor) -> tuple[int, float | None]:
        """The last step, and its held-out loss."""
        self.trainer.add_callback(monitor)
        resumed = str(self.checkpoints.path(self.resumed_step)) if self.resumed_step else None
        self.trainer.train(resume_from_checkpoint=resumed)
        step: int = self.trainer.state.global_step
        if step < self.plan.learning.total_steps and not monitor.ended_early:
            raise Stopped
        return step, monitor.held_out_loss

    def _finish(self, monitor: Monitor) -> tuple[int, float | None]:
        """The resumed step, and its held-out loss."""
        step, total = self.resumed_step, self.plan.learning.total_steps
        announce(self.folder, f"Measuring step {step:,}")
        # Engines ask it how much room to leave.
        self.trainer.create_optimizer()
        figures = self.trainer.held_out_figures()
        monitor.defer_stops()
        if "loss" in figures:
            self.folder.append(HeldOutEvent.model_validate({"step": step, **figures}))
        inform(self.folder, f"Finished at step {step:,} of {total:,}, as asked.")
        return step, figures.get("loss")

    def _plan_the_evaluation(self) -> "RunEvaluation | None":
        if not len(self.held_out):
            if self.recipe.keep_best or self.recipe.early_stopping:
                text = "No rows are held out, so no step can be called the best: the result is the last one."
                warn(self.folder, text)
            return None
        if not (ranks.is_first() or ranks.is_sharded(self.model)):
            return None
        from ..verdict.in_training import (
            RunEvaluation,  # Only now: a run without a verdict pays nothing for it.
        )

        as_base = self.reference.in_place if self.reference else getattr(self.model, "disable_adapter", None)
        return RunEvaluation(
            self.folder,
            self.recipe,
            self.model,
            self.tokenizer,
            self.dtype,
            as_base,
            self._stop_requested,
            self.images,
        )

    def _stop_requested(self) -> bool:
        return self.monitor is not None and self.monitor.stop_requested

    def _load(self) -> tuple[Any, Manifest, Reference | None]:
        inherited = inherited_adapter(self.recipe, self.folder)
        token_ids = inherited.token_ids if inherited else list(self.prepared.audit.new_token_ids)
        with out_of_memory_means(
            "The model does not fit in the GPU's free memory. Close other programs that use it "
            "and resume, or clone the run with QLoRA."
        ):
            model = load_model(self.recipe, self.prepared, token_ids, keeper.take(self.recipe, self.prepared))

        resumed = self.checkpoints.path(self.resumed_step) if self.resumed_step else None
        manifest = (
            Manifest.load(resumed)
            if resumed
            else first_manifest(
                self.recipe, self.prepared, model, self.tokenizer, self.train, token_ids, self.images
            )
        )
        if manifest.overflows_fp16 and not resumed:
            text = (
                "This architecture overflows fp16, so parts of it run in 32 bits. The playground, later "
                "evaluations and export checks load it in bf16, which is slow on cards before Ampere."
            )
            inform(self.folder, text)
        if inherited:
            restore_weights(model, self.folder.start)
        reference = (
            Reference(model) if keeps_reference(self.recipe, self.task, self.plan.execution.method) else None
        )
        if resumed:
            restore_weights(model, resumed)
        return model, manifest, reference

    def _after_evaluation(self, step: int, loss: float) -> bool:
        patience = self.recipe.early_stopping
        if patience or self.recipe.keep_best:
            best = self.checkpoints.offer_best(
                Best(step=step, loss=loss), lambda to: save_weights(self.model, to)
            )
            if patience and step - best.step >= patience * self.plan.learning.eval_steps:
                text = f"Stopped early at step {step:,}: the held-out loss was lowest at step {best.step:,}."
                inform(self.folder, text)
                return True
        if self.evaluation:
            self.evaluation.show_samples(step)
        return False

    def _go_back_to_the_best(self, last: float | None) -> Best | None:
        best = self.checkpoints.best()
        if best is None or last is None or last < best.loss:
            return None
        restore_weights(self.model, self.checkpoints.best_path(best))
        text = f"The result is step {best.step:,}, whose held-out loss is {best.loss:.4g} (last: {last:.4g})."
        inform(self.folder, text)
        return best

    def _make_exportable(self, written: Path, step: int) -> None:
        describe(written, self.model, self.manifest, step, self.folder.data / "tokenizer", self.images)
        if self.plan.execution.method == "full":
            save_whole_model(self.model, written)

    def _publish_checkpoint(self, written: Path, step: int) -> None:
        self.supervisor.run(lambda _: self._make_exportable(written, step))
        self.checkpoints.publish(written, step)

    def _save_result(self, step: int) -> None:
        written = self.checkpoints.unfinished / "result"
        written.mkdir(parents=True, exist_ok=True)
        if self.plan.execution.method != "full":
            save_weights(self.model, written)
        self._make_exportable(written, step)
        move_into_place(written, self.folder.result)
