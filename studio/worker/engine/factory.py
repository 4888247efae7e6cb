"""Builds each engine for a run and tries its largest batch, so that a lack of memory shows before step 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ...planning.costs import optimizer_bytes
from ...planning.steps import full_lengths, share_out
from ..distributed import ranks
from ..model.precision import DTYPES
from ..train.trainer import EngineTrainer
from . import check
from .interface import Engine, MemoryLimits, TokenRow
from .packed.engine import PackedEngine, Workload
from .padded import PaddedEngine

# Graphs are captured for the sizes of this many steps; later ones are padded to those.
EXPECTED_STEPS = 1000
# GRPO's sizes are not known beforehand, so it gets this many, evenly spaced.
SPACED_SIZES = 12


class EngineFactory:
    def __init__(self, trainer: EngineTrainer) -> None:
        inputs = trainer.inputs
        self._trainer, self._recipe, self._steps = trainer, inputs.recipe, inputs.steps
        self._model: Any = trainer.model
        self._plan, self._task, self._train = inputs.prepared.plan, inputs.task, inputs.train
        self._dtype = DTYPES[self._plan.execution.precision]
        self._temperature = self._recipe.temperature if self._task.writes_answers else 1.0
        self._lengths = full_lengths(self._recipe, self._task.name, inputs.train.lengths)
        self.longest_row = int(max(self._lengths.max(), inputs.held_out.lengths.max(initial=0)))

    def tuned(self, limits: MemoryLimits) -> tuple[Engine, str]:
        model, dtype, execution = self._model, self._dtype, self._plan.execution
        rows = check.check_rows(
            [TokenRow(*self._train[row]) for row in self._steps.rows(0)], limits.token_budget
        )
        has_dropout = execution.method != "full" and not self._task.weighs_tokens
        workload = Workload(
            expected=self._expected_lengths(limits),
            longest_row=self.longest_row,
            most_rows=max(self._steps.most_rows, check.ROWS),
            dropout=self._recipe.lora_dropout if has_dropout else 0.0,
            temperature=self._temperature,
            seed=self._recipe.seed + ranks.own(),
            compile=execution.compile,
        )
        engine, agreement = check.checked_engine(
            model,
            dtype,
            rows,
            lambda: PackedEngine(model, dtype, limits, workload, self._trainer.loss_scale),
            self._filled_row(int(self._lengths.argmax())),
        )
        self._rehearse(engine, limits)
        how = "Rows run end to end" + (", replayed from CUDA graphs" if model.device.type == "cuda" else "")
        return engine, (
            f"{how}. Checked on this model: rows stay apart, and the loss is within "
            f"{agreement.loss_error:.2%} and the gradients within {agreement.gradient_error:.2%} of the "
            "plain forward pass."
        )

    def stock(self, limits: MemoryLimits) -> tuple[Engine, str]:
        trainer: Any = self._trainer
        engine = PaddedEngine(
            self._model,
            self._dtype,
            limits,
            trainer.processing_class.pad_token_id,
            self._temperature,
            trainer.stock_training_step,
            trainer.loss_scale,
        )
        self._rehearse(engine, limits)
        reasons = (choice.reason for choice in self._plan.choices if choice.setting == "engine")
        return engine, next(reasons, "The recipe asks for Unsloth's stock path.")

    def _expected_lengths(self, limits: MemoryLimits) -> list[list[int]]:
        if self._task.writes_answers:
            return [[max(1, limits.token_budget * n // SPACED_SIZES)] for n in range(1, SPACED_SIZES)]
        sample = self._steps.sample(self._plan.learning.total_steps, EXPECTED_STEPS)
        return [[rows[row] for row in share_out(rows, ranks.count())[ranks.own()]] for rows in sample]

    def _rehearse(self, engine: Engine, limits: MemoryLimits) -> None:
        # A CPU has no failed allocation to catch, and a sharded run cannot go on after one.
        if self._model.device.type == "cpu" or ranks.is_sharded(self._model):
            return
        count = max(1, min(self._steps.most_rows, limits.token_budget // self.longest_row))
        rows = [self._filled_row(int(place)) for place in np.argsort(self._lengths)[-count:]]
        with torch.random.fork_rng([self._model.device]), self._room_for_the_optimizer():
            engine.accumulate(rows, 0, sum(row.trained for row in rows))

    def _filled_row(self, place: int) -> TokenRow:
        """At its full length, which for a prompt includes the longest answer."""
        length = int(self._lengths[place])
        weights = np.zeros(length - 1, np.float32) if self._task.weighs_tokens else None
        return TokenRow(np.resize(self._train[place][0], length), np.ones(length, bool), weights)

    @contextmanager
    def _room_for_the_optimizer(self) -> Iterator[None]:
        """Its state is allocated in the first update, too late to ask for less."""
        optimizer: Any = self._trainer.optimizer
        weights = [] if optimizer.state else [w for w in self._model.parameters() if w.requires_grad]
        ballast = [
            torch.empty(optimizer_bytes(self._recipe, w.numel()), dtype=torch.uint8, device=w.device)
            for w in weights
        ]
        yield
        del ballast
