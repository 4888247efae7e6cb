"""Builds each engine for a run and tries its largest batch, so that a lack of memory shows before step 1."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
import torch

from ...hardware.processor import cpu
from ...models.packing import FUSED_FAMILIES
from ...models.towers import two_way_layers
from ...planning.costs import is_long, layers_that_ram_holds, optimizer_bytes
from ...planning.prefixes import FEWEST_REPEATS, SharedRows
from ...planning.steps import full_lengths, share_out
from ..distributed import ranks
from ..model.memory import Result, free_memory
from ..model.precision import DTYPES
from ..reporting import tell, warn
from ..train.trainer import EngineTrainer
from . import check, image_check, shortcut_checks
from .interface import Engine, MemoryLimits, TokenRow, why_unsuitable
from .packed.engine import PackedEngine, Workload, kernels_for
from .padded import PaddedEngine

# Graphs are captured for the sizes of this many steps; later ones are padded to those.
EXPECTED_STEPS = 1000
# Finding what rows share means reading them, so no more than this many are.
EXPECTED_ROWS = 2**14
# GRPO's sizes are not known beforehand, so it gets this many, evenly spaced.
SPACED_SIZES = 12


class EngineFactory:
    def __init__(self, trainer: EngineTrainer) -> None:
        inputs = trainer.inputs
        self._trainer, self._recipe, self._steps = trainer, inputs.recipe, inputs.steps
        self._model: Any = trainer.model
        self._folder, self._images = inputs.folder, inputs.images
        self._plan, self._task, self._train = inputs.prepared.plan, inputs.task, inputs.train
        self._dtype = DTYPES[self._plan.execution.precision]
        self._temperature = self._recipe.temperature if self._task.writes_answers else 1.0
        self._lengths = full_lengths(self._recipe, self._task.name, inputs.train.lengths)
        self.longest_row = int(max(self._lengths.max(), inputs.held_out.lengths.max(initial=0)))
        execution = self._plan.execution
        self._shares_prefixes, self._in_fp8 = execution.shares_prefixes, execution.fp8
        self._is_fused = self._model.config.get_text_config().model_type in FUSED_FAMILIES
        # Those of the tuned engine that was built last, while that is the one in use.
        self._tuned_limits: MemoryLimits | None = None
        self._in_triton = self._is_fused and self._plan.device.kind != "cpu" and not execution.compile
        self._why_unshared: str | None = None
        self._image_error, self._from_pixels = 0.0, self._recipe.train_vision
        # The plan has said so, but a run that is started from the command line shows no plan.
        for note in self._plan.notes:
            if note.fix == {"fp8": False}:
                tell(inputs.folder, note)

    @property
    def planned(self) -> MemoryLimits:
        chosen = self._plan.execution
        return MemoryLimits(
            *(chosen.token_budget, chosen.checkpointed_layers, chosen.tiled, chosen.offloaded_layers),
            repeats_per_token=chosen.repeats_per_token,
        )

    @property
    def floor(self) -> MemoryLimits:
        """The least memory that can be asked for."""
        config, device = self._model.config.get_text_config(), self._plan.device
        layers, offloaded = config.num_hidden_layers, self._plan.execution.offloaded_layers
        tiled = self._is_fused and is_long(self.longest_row)
        if tiled:
            each = self.longest_row * config.hidden_size * self._dtype.itemsize * self._recipe.processes
            offloaded = max(offloaded, layers_that_ram_holds(device, cpu().free_bytes, each, layers))
        return MemoryLimits(self.longest_row, layers, tiled, offloaded, FEWEST_REPEATS)

    def tuned(self, limits: MemoryLimits) -> tuple[Engine, str]:
        """A shortcut that fails its check is left out for the rest of the run, which is told why."""
        if self._in_triton and (failure := _attempt(self._check_triton_kernels)[1]):
            self._in_triton = False
            warn(self._folder, f"Our Triton kernels are not used, and torch's slower ones are: {failure}.")
        engine, agreement = self._checked_with_or_without_sharing(limits)
        said = self._describe(limits, agreement)
        if self._in_fp8:
            expected = shortcut_checks.outcome_of(engine, self._model, self._check_rows(limits))
            del engine
            free_memory()
            rounded, failure = _attempt(lambda: self._checked_in_fp8(limits, expected))
            if rounded is None:
                self._in_fp8 = False
                warn(self._folder, f"FP8 is not used, and the run goes on in 16 bits: {failure}.")
                return self.tuned(limits)
            engine, moved = rounded
            said += f" Frozen weights are then multiplied in FP8, which moves that loss by {moved:.2%}."
        self._rehearse(engine, limits)
        self._tuned_limits = limits
        return engine, said

    def stock(self, limits: MemoryLimits) -> tuple[Engine, str]:
        trainer: Any = self._trainer
        self._tuned_limits = None
        if self._images and not self._from_pixels:
            row = self._shortest_row_with_images()
            if failure := _attempt(lambda: image_check.check_features(self._model, self._dtype, row))[1]:
                self._from_pixels = True
                warn(
                    self._folder,
                    f"Training reads each image again at every use. With its kept features, {failure}.",
                )
        engine = PaddedEngine(
            self._model,
            self._dtype,
            limits,
            trainer.processing_class.pad_token_id,
            self._temperature,
            trainer.stock_training_step,
            trainer.loss_scale,
            self._from_pixels,
        )
        self._rehearse(engine, limits)
        reasons = (choice.reason for choice in self._plan.choices if choice.setting == "engine")
        return engine, next(reasons, "The recipe asks for Unsloth's stock path.")

    def for_scoring(self, token_budget: int, most_rows: int) -> Engine:
        """After training. Only the fused layers take any number of tokens without compiling again."""
        if not (self._tuned_limits and self._is_fused):
            return PaddedEngine(self._model, self._dtype, MemoryLimits(token_budget, 0))
        limits = replace(self._tuned_limits, token_budget=max(token_budget, self.longest_row))
        workload = replace(
            self._workload(limits),
            most_rows=most_rows,
            most_images=self._most_images * most_rows,
            dropout=0.0,
            compile=False,
            graphs=False,
        )
        return PackedEngine(self._model, self._dtype, limits, workload, self._trainer.loss_scale)

    def _describe(self, limits: MemoryLimits, agreement: check.Agreement) -> str:
        ways = {
            "replayed from CUDA graphs": self._model.device.type == "cuda" and not limits.tiled,
            "with shared prefixes computed once": self._shares_prefixes,
            "through the MLP in tiles": limits.tiled,
            f"with {limits.offloaded_layers} layers' inputs in RAM": limits.offloaded_layers,
        }
        how = ", ".join(["Rows run end to end", *(way for way, is_used in ways.items() if is_used)])
        seen = f" On a row with an image, its states are within {self._image_error:.2%}."
        return (
            f"{how}. Checked on this model: rows stay apart, and the loss is within "
            f"{agreement.loss_error:.2%} and the gradients within {agreement.gradient_error:.2%} of the "
            f"plain forward pass.{seen if self._images else ''}"
        )

    def _check_triton_kernels(self) -> None:
        config, run = self._model.config.get_text_config(), kernels_for(compiled=False, triton=True)
        shortcut_checks.check_kernels(config, self._model.device, self._dtype, run)

    def _checked_with_or_without_sharing(self, limits: MemoryLimits) -> tuple[PackedEngine, check.Agreement]:
        built = None
        if self._shares_prefixes:
            built, self._why_unshared = _attempt(lambda: self._checked(limits))
            self._shares_prefixes = built is not None
        built = built or self._checked(limits)
        # Only now is it known that sharing was to blame.
        if why := self._why_unshared:
            warn(self._folder, f"Shared prefixes are computed for each row, which is slower: {why}.")
            self._why_unshared = None
        return built

    def _checked(self, limits: MemoryLimits) -> tuple[PackedEngine, check.Agreement]:
        # Before FP8 this engine is only checked, so it needs no graph for each size.
        workload = self._workload(limits, one_size=self._in_fp8)
        if self._shares_prefixes:
            shortcut_checks.check_shared_attention(self._model, self._dtype)
        if self._images and two_way_layers(self._model.config.to_dict()):
            image_check.check_image_attention(self._model, self._dtype, self._shares_prefixes)
        engine, agreement = check.checked_engine(
            self._model,
            self._dtype,
            self._check_rows(limits),
            lambda: PackedEngine(self._model, self._dtype, limits, workload, self._trainer.loss_scale),
            self._filled_row(int(self._lengths.argmax())),
        )
        if self._images:
            row, budget = self._shortest_row_with_images(), limits.token_budget
            self._image_error = image_check.check_images(engine, self._model, self._dtype, row, budget)
        return engine, agreement

    def _shortest_row_with_images(self) -> TokenRow:
        return next(
            TokenRow.read(tokens, place, self._images)
            for tokens in (self._train, self._trainer.inputs.held_out)
            for place in np.argsort(tokens.lengths, kind="stable").tolist()
            if tokens.images(place)
        )

    def _checked_in_fp8(
        self, limits: MemoryLimits, expected: shortcut_checks.LossAndGradients
    ) -> tuple[PackedEngine, float]:
        shortcut_checks.check_fp8_products(
            self._model.device, self._dtype, kernels_for(False, self._in_triton)
        )
        workload = replace(self._workload(limits), fp8=True)
        engine = PackedEngine(self._model, self._dtype, limits, workload, self._trainer.loss_scale)
        return engine, shortcut_checks.check_fp8(engine, self._model, self._check_rows(limits), expected)

    def _check_rows(self, limits: MemoryLimits) -> list[TokenRow]:
        real = [self._trainer.inputs.train_row(row).without_images() for row in self._steps.rows(0)]
        rows = check.check_rows(real, limits.token_budget)
        return shortcut_checks.with_shared_prefixes(rows) if self._shares_prefixes else rows

    def _workload(self, limits: MemoryLimits, one_size: bool = False) -> Workload:
        execution, sharing = self._plan.execution, self._expected_sharing if self._shares_prefixes else []
        has_dropout = execution.method != "full" and not self._task.weighs_tokens
        needs_lengths = not one_size and (self._task.writes_answers or not sharing)
        return Workload(
            expected=self._expected_lengths(limits) if needs_lengths else [],
            longest_row=self.longest_row,
            most_rows=max(self._steps.most_rows, check.ROWS),
            dropout=self._recipe.lora_dropout if has_dropout else 0.0,
            temperature=self._temperature,
            seed=self._recipe.seed + ranks.own(),
            compile=execution.compile,
            sharing=sharing[:1] if one_size else sharing,
            triton=self._in_triton,
            most_images=self._most_images * self._steps.most_rows,
        )

    @cached_property
    def _most_images(self) -> int:
        """In one row."""
        files = (self._train, self._trainer.inputs.held_out) if self._images else ()
        return max((len(tokens.images(place)) for tokens in files for place in range(len(tokens))), default=0)

    @cached_property
    def _expected_sharing(self) -> list[SharedRows]:
        count = min(
            self._plan.learning.total_steps, EXPECTED_STEPS, ceil(EXPECTED_ROWS / self._steps.most_rows)
        )
        steps = (SharedRows.of_step(self._steps, self._train, step) for step in range(count))
        return [step.share_out(ranks.count())[ranks.own()] for step in steps]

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
        row = self._trainer.inputs.train_row(place)
        return TokenRow(np.resize(row.ids, length), np.ones(length, bool), weights, row.images)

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


def _attempt(build: Callable[[], Result]) -> tuple[Result | None, str | None]:
    """What was built, or why nothing was."""
    try:
        return build(), None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = why_unsuitable(error)
    free_memory()
    return None, reason
