"""The train job: load, train from the newest checkpoint, and leave a result."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .loading import load_model, quantised_modules, restore_weights, save_weights  # isort: skip (Unsloth is first)

import numpy as np
import torch
from pydantic import BaseModel
from transformers import AutoTokenizer

from .. import __version__
from ..data.token_file import TokenFile
from ..errors import TuneloftError
from ..job_folder import JobFolder, TrainSpec
from ..planning.advice import Adviser
from ..planning.cards import GIB
from ..planning.costs import RUNTIME_BYTES
from ..planning.steps import Steps
from ..prepared import Prepared
from ..recipe import Method, Recipe
from . import probes
from .builders import Builders
from .checkpoints import Checkpoints, move_into_place
from .engine import DTYPES, Limits, Row
from .manifest import Manifest
from .meter import Meter, peak_memory
from .monitor import Monitor
from .reporting import Stopped, announce
from .runner import Runner
from .trainer import StepTrainer, training_arguments

LIBRARIES = ("torch", "transformers", "peft", "trl", "unsloth")


class Outcome(BaseModel):
    method: Method
    step: int
    loss: float | None
    held_out_loss: float | None
    step_seconds: float | None
    predicted_step_seconds: float
    peak_bytes: int


def run(spec: TrainSpec, folder: JobFolder) -> Outcome:
    return Training(spec.recipe, folder).run()


class Training:
    def __init__(self, recipe: Recipe, folder: JobFolder) -> None:
        self.recipe, self.folder = recipe, folder
        self.prepared = Prepared.model_validate_json(folder.prepared.read_bytes())
        self.plan = plan = self.prepared.plan
        self.dtype = DTYPES[plan.execution.precision]
        self.train, self.held_out = TokenFile(folder.data / "train"), TokenFile(folder.data / "held_out")
        self.steps = Steps(self.train.lengths, plan.learning.batch_size, recipe.seed)
        self.checkpoints = Checkpoints(folder.checkpoints)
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
        meter = Meter(self.steps, learning.total_steps, learning.eval_steps)
        adviser = Adviser(self.plan, self.steps.tokens_before(learning.total_steps) / execution.step_seconds)
        self.trainer.add_callback(
            Monitor(
                self.folder,
                self.recipe,
                self.plan,
                meter,
                adviser,
                start_engine=lambda: self.runner.run(lambda _: None),
                held_out_loss=self._held_out_loss,
                publish_checkpoint=self._publish_checkpoint,
            )
        )
        resumed = str(self.checkpoints.path(self.resumed_step)) if self.resumed_step else None
        self.trainer.train(resume_from_checkpoint=resumed)
        if self.trainer.state.global_step < learning.total_steps:
            raise Stopped

        announce(self.folder, "Saving the result")
        self._save_result()
        self.checkpoints.clear()
        return Outcome(
            method=execution.method,
            step=learning.total_steps,
            loss=None if self.last_loss is None else self.last_loss.item(),
            held_out_loss=self.last_held_out_loss,
            step_seconds=meter.whole_run_seconds,
            predicted_step_seconds=execution.step_seconds,
            peak_bytes=peak_memory(),
        )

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
        audit, execution = self.prepared.audit, self.plan.execution
        earlier = Manifest.load(self.folder.start) if self.recipe.start_from else None
        # An earlier full run is this one's base model; an earlier adapter is its first weights.
        inherited = earlier if earlier and earlier.method != "full" else None
        token_ids = inherited.token_ids if inherited else list(audit.new_token_ids)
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
        # Rows of middling length: the shortest say little, and the longest cost most.
        by_length = np.argsort(self.train.lengths, kind="stable")
        rows = [Row(*self.train[int(row)]) for row in by_length[len(by_length) // 4 :][: probes.ROWS]]
        manifest = Manifest(
            recipe=self.recipe,
            base=self.prepared.model,
            method=execution.method,
            precision=execution.precision,
            step=0,
            vocabulary_size=model.config.get_text_config().vocab_size,
            token_ids=token_ids,
            stop_token_ids=list(dict.fromkeys([audit.stop_token_id, *audit.stop_token_ids])),
            chat_template=self.tokenizer.chat_template,
            data_checksum=audit.checksum,
            quantised=quantised_modules(model),
            probes=probes.make_probes(model, self.dtype, rows),
            versions={"tuneloft": __version__, **{name: version(name) for name in LIBRARIES}},
        )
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

    def _describe(self, written: Path) -> None:
        """Add what an export needs beside the weights: the tokenizer, and this model's own outputs."""
        measured = [
            probe.model_copy(update={"trained": probes.measure(self.model, self.dtype, probe)})
            for probe in self.manifest.probes
        ]
        self.manifest.model_copy(update={"step": self.trainer.state.global_step, "probes": measured}).save(
            written
        )
        shutil.copytree(
            self.folder.data / "tokenizer", written, dirs_exist_ok=True, copy_function=shutil.copyfile
        )

    def _publish_checkpoint(self, written: Path, step: int) -> None:
        self.runner.run(lambda _: self._describe(written))
        self.checkpoints.publish(written, step)

    def _save_result(self) -> None:
        self.runner.release()
        written = self.checkpoints.unfinished / "result"
        written.mkdir(parents=True)
        self._describe(written)
        if self.plan.execution.method == "full":
            self.trainer.optimizer.state.clear()
            self.model.to(torch.bfloat16).save_pretrained(written, max_shard_size="5GB")
        else:
            save_weights(self.model, written)
        move_into_place(written, self.folder.result)
