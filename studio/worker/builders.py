"""Builds each engine for a run and tries its largest batch, so that a lack of memory shows before step 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ..data.token_file import TokenFile
from ..planning.costs import optimizer_bytes
from ..planning.plan import Plan
from ..planning.steps import Steps
from ..recipe import Recipe
from .engine import DTYPES, Engine, Limits, Row
from .stock import StockEngine
from .trainer import StepTrainer
from .tuned import check
from .tuned.engine import TunedEngine, Workload

# Graphs are captured for the sizes of this many steps; later ones are padded to those.
EXPECTED_STEPS = 1000


@dataclass(frozen=True)
class Builders:
    recipe: Recipe
    plan: Plan
    trainer: StepTrainer
    steps: Steps
    train: TokenFile
    held_out: TokenFile

    @property
    def longest_row(self) -> int:
        return int(max(self.train.lengths.max(), self.held_out.lengths.max(initial=0)))

    def held_out_batches(self) -> list[range]:
        size, count = self.steps.batch_size, len(self.held_out)
        return [range(start, min(count, start + size)) for start in range(0, count, size)]

    def tuned(self, limits: Limits) -> tuple[Engine, str]:
        model, execution = self.trainer.model, self.plan.execution
        dtype = DTYPES[execution.precision]
        rows = check.check_rows([Row(*self.train[row]) for row in self.steps.rows(0)], limits.token_budget)
        workload = Workload(
            expected=self.steps.sample(self.plan.learning.total_steps, EXPECTED_STEPS),
            longest_row=self.longest_row,
            most_rows=max(self.steps.batch_size, check.ROWS),
            dropout=self.recipe.lora_dropout if execution.method != "full" else 0.0,
            seed=self.recipe.seed,
            compile=execution.compile,
        )
        engine, agreement = check.checked_engine(
            model, dtype, rows, lambda: TunedEngine(model, dtype, limits, workload, self.trainer.loss_scale)
        )
        self._rehearse(engine, limits)
        how = "Rows run end to end" + (", replayed from CUDA graphs" if model.device.type == "cuda" else "")
        return engine, (
            f"{how}. Checked on this model: rows stay apart, and the loss is within "
            f"{agreement.loss_error:.2%} "
            f"and the gradients within {agreement.gradient_error:.2%} of the plain forward pass."
        )

    def stock(self, limits: Limits) -> tuple[Engine, str]:
        trainer, dtype = self.trainer, DTYPES[self.plan.execution.precision]
        engine = StockEngine(
            trainer.model, dtype, limits, trainer.processing_class.pad_token_id, trainer.stock_training_step
        )
        self._rehearse(engine, limits)
        reasons = (choice.reason for choice in self.plan.choices if choice.setting == "engine")
        return engine, next(reasons, "The recipe asks for Unsloth's stock path.")

    def _rehearse(self, engine: Engine, limits: Limits) -> None:
        # A CPU has no failed allocation to catch: the system kills the process instead.
        if self.trainer.model.device.type == "cpu":
            return
        count = max(1, min(self.steps.batch_size, limits.token_budget // self.longest_row))
        longest = [Row(*self.train[int(row)]) for row in np.argsort(self.train.lengths)[-count:]]
        with torch.random.fork_rng(), self._room_for_the_optimizer():
            engine.accumulate([Row(row.ids, np.ones_like(row.mask)) for row in longest], step=0)

    @contextmanager
    def _room_for_the_optimizer(self) -> Iterator[None]:
        """Its state is allocated in the first update, too late to ask for less."""
        model = self.trainer.model
        weights = [] if self.trainer.optimizer.state else [w for w in model.parameters() if w.requires_grad]
        ballast = [
            torch.empty(optimizer_bytes(self.recipe, weight.numel()), dtype=torch.uint8, device=model.device)
            for weight in weights
        ]
        yield
        del ballast
