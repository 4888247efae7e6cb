"""Chooses the engine, and keeps it running: out of memory, it asks for less and tries the same work again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch

from ...errors import TuneloftError
from ...planning.plan import Note
from ...protocol.events import EngineEvent
from ...protocol.job_folder import JobFolder
from ..model.memory import Result, free_memory, out_of_memory_means, retry_with_less
from ..reporting import inform, tell, warn
from .interface import Engine, MemoryLimits, why_unsuitable

# Builds an engine within limits, tries its largest batch, and says what it found.
Builder = Callable[[MemoryLimits], tuple[Engine, str]]


class EngineSupervisor:
    def __init__(
        self,
        folder: JobFolder,
        limits: MemoryLimits,
        floor: MemoryLimits,
        tuned: Builder | None,
        stock: Builder,
        sharded: bool,
    ) -> None:
        """`floor` is the least memory that can be asked for: the longest row, every layer recomputed,
        and as much tiled and moved to RAM as this model and this machine allow.
        """
        self._folder, self._limits, self._floor = folder, limits, floor
        self._tuned, self._stock, self._sharded = tuned, stock, sharded
        self._refusal = self.description = ""
        self._engine: Engine | None = None

    def run(self, work: Callable[[Engine], Result]) -> Result:
        def attempt() -> Result:
            self._engine = self._engine or self._start()
            return work(self._engine)

        with out_of_memory_means(
            f"Out of memory even with one row of {self._floor.token_budget:,} tokens and every layer "
            "recomputed. Close other programs that use the GPU and resume, or clone the run with QLoRA or a "
            "lower max_length."
        ):
            return retry_with_less(attempt, self._ask_for_less)

    def release(self) -> None:
        self._engine = None
        free_memory()

    def _start(self) -> Engine:
        if self._tuned:
            try:
                return self._announce("tuned", *self._tuned(self._limits))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                reason = why_unsuitable(error)
            self._tuned, self._refusal = None, f"The tuned path is not used: {reason}."
            warn(self._folder, f"{self._refusal} Unsloth's slower stock path is.")
            self.release()
        engine, reason = self._stock(self._limits)
        return self._announce("stock", engine, self._refusal or reason)

    def _announce(self, name: Literal["tuned", "stock"], engine: Engine, reason: str) -> Engine:
        budget, layers = self._limits.token_budget, self._limits.checkpointed_layers
        self.description = f"{name} path, {budget:,} tokens at a time, {layers} layers recomputed"
        print(f"Engine: {self.description}. {reason}", flush=True)
        self._folder.append(
            EngineEvent(name=name, reason=reason, token_budget=budget, checkpointed_layers=layers)
        )
        return engine

    def _ask_for_less(self) -> bool:
        limits, floor, self._engine = self._limits, self._floor, None
        if self._sharded:
            less = {"token_budget": floor.token_budget, "checkpointed_layers": floor.checkpointed_layers}
            tell(self._folder, Note(text="These settings need the least memory.", level="warning", fix=less))
            raise TuneloftError(
                "Out of memory. The other GPUs are in the middle of the same pass, so it cannot be tried "
                f"again. Clone the run with token_budget: {floor.token_budget}, or with more GPUs."
            )
        if limits.token_budget > floor.token_budget:
            self._limits = replace(limits, token_budget=max(floor.token_budget, limits.token_budget * 2 // 3))
            change = f"{self._limits.token_budget:,} tokens at a time"
        elif limits.checkpointed_layers < floor.checkpointed_layers:
            layers = floor.checkpointed_layers
            more = min(layers, limits.checkpointed_layers + max(1, layers // 4)) if self._tuned else layers
            self._limits = replace(limits, checkpointed_layers=more)
            change = f"{more} of {layers} layers recomputed"
        elif self._tuned and limits.repeats_per_token > floor.repeats_per_token:
            self._limits = replace(limits, repeats_per_token=floor.repeats_per_token)
            change = "fewer rows sharing a prefix at a time"
        elif self._tuned and floor.tiled and not limits.tiled:
            self._limits, change = replace(limits, tiled=True), "the MLP in tiles"
        elif self._tuned and limits.offloaded_layers < floor.offloaded_layers:
            more = min(
                floor.offloaded_layers, limits.offloaded_layers + max(1, floor.checkpointed_layers // 4)
            )
            self._limits, change = replace(limits, offloaded_layers=more), f"{more} layers' inputs in RAM"
        else:
            return False
        inform(self._folder, f"Out of memory: going on with {change}. The result is the same.")
        return True
