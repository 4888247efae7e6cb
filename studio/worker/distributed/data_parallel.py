"""Shares a step's rows among the ranks, by tokens. Each passes all the rows and gets the whole answer."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from ...planning.steps import share_out
from ..engine.interface import TokenRow, what_is_shared
from ..engine.supervisor import EngineSupervisor
from . import ranks


class DataParallelEngine:
    def __init__(self, runner: EngineSupervisor, sharded: bool, shares_prefixes: bool = False) -> None:
        """With `shares_prefixes`, rows that start alike go to one rank."""
        self._supervisor, self._sharded, self._shares_prefixes = runner, sharded, shares_prefixes
        # This rank's part of the last step.
        self.tokens, self.computed_tokens, self.seconds = 0, 0, 0.0

    @property
    def description(self) -> str:
        """How this rank works. Each recovers from a lack of memory by itself."""
        return self._supervisor.description

    def accumulate(self, rows: Sequence[TokenRow], step: int, divisor: float) -> Tensor:
        """As `Engine.accumulate`. Gradients are summed once a step, outside the engine and its graphs."""
        began, own = time.perf_counter(), [rows[place] for place in self._own_places(rows)]
        # FSDP has averaged the gradients by the end of the backward pass.
        averaged = ranks.count() if self._sharded else 1
        loss = self._supervisor.run(lambda engine: engine.accumulate(own, step, divisor / averaged))
        self.computed_tokens = self._supervisor.run(lambda engine: engine.computed_tokens)
        if not torch.distributed.is_initialized():
            return loss
        loss = loss / averaged
        if loss.is_cuda:
            torch.cuda.synchronize()
        self.tokens, self.seconds = sum(len(row.ids) for row in own), time.perf_counter() - began
        ranks.add_up([loss, *([] if self._sharded else self.gradients())])
        return loss

    def gradients(self) -> list[Tensor]:
        return self._supervisor.run(lambda engine: engine.gradients())

    def log_probabilities(self, rows: Sequence[TokenRow]) -> list[Tensor]:
        places = self._own_places(rows)
        found = self._supervisor.run(
            lambda engine: engine.log_probabilities([rows[place] for place in places])
        )
        # As arrays: a pickled view of a tensor takes its whole storage along.
        shares = ranks.gather({place: scores.numpy() for place, scores in zip(places, found, strict=True)})
        by_place = {place: scores for share in shares for place, scores in share.items()}
        return [torch.from_numpy(by_place[place]) for place in range(len(rows))]

    def _own_places(self, rows: Sequence[TokenRow]) -> list[int]:
        if self._shares_prefixes and ranks.count() > 1:
            return what_is_shared(rows).share_out(ranks.count())[ranks.own()].places
        return share_out([len(row.ids) for row in rows], ranks.count())[ranks.own()]
