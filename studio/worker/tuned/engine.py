"""The tuned engine: embeds a batch, runs the packed decoder, and scores only the trained tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...planning.costs import HEAD_LOGITS
from ...planning.steps import round_up, split_packed
from ..engine import Limits, Row, autocast
from . import kernels
from .decoder import Decoder
from .gradients import Gradients
from .packing import Packed, pack
from .passes import Passes, ReplayedPasses, to_device


@dataclass(frozen=True)
class Workload:
    """What the engine must be ready for."""

    # Row lengths of the calls to expect. Others still work, with more padding.
    expected: Sequence[Sequence[int]]
    longest_row: int
    most_rows: int
    dropout: float
    seed: int
    compile: bool


class TunedEngine:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        limits: Limits,
        workload: Workload,
        loss_scale: Callable[[], Tensor],
    ) -> None:
        self._device, self._dtype, self._budget = model.device, dtype, limits.token_budget
        self._workload, self._loss_scale = workload, loss_scale
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._trains_embedding = any(weight.requires_grad for weight in self._embedding.parameters())
        config = model.config.get_text_config()
        self._head_tokens = max(2, HEAD_LOGITS // config.vocab_size)
        self._run = kernels.Kernels(workload.compile)
        self._gradients = Gradients(model, dtype)

        longest, largest = round_up(workload.longest_row), round_up(self._budget)
        dropout = torch.Generator().manual_seed(workload.seed) if workload.dropout else None
        decoder = Decoder(model, self._gradients, self._run, longest, limits.checkpointed_layers, dropout)
        blank = torch.zeros(largest, config.hidden_size, dtype=dtype, device=self._device)
        kind = ReplayedPasses if self._device.type == "cuda" else Passes
        self._passes = kind(decoder, self._gradients, blank, workload.most_rows, longest)

        if isinstance(self._passes, ReplayedPasses):
            sizes = {largest} | {
                round_up(sum(lengths[row] for row in group))
                for lengths in workload.expected
                for group in split_packed(lengths, self._budget)
            }
            filler = [Row(np.zeros(1, np.int64), np.zeros(1, bool))]
            self._gradients.reset()
            self._passes.capture(
                pack(filler, [np.zeros(1, np.int32)], size, longest) for size in sorted(sizes, reverse=True)
            )

    def accumulate(self, rows: Sequence[Row], step: int) -> Tensor:
        return self.differentiate(rows, self._loss_scale(), self._workload.dropout, step)

    def differentiate(
        self, rows: Sequence[Row], loss_scale: Tensor, dropout: float = 0.0, step: int = 0
    ) -> Tensor:
        self._gradients.refresh_copies()
        total = torch.zeros((), device=self._device)
        # Every batch is weighted by the whole step's count, so the split cannot change the gradient.
        trained = sum(row.trained for row in rows)
        for order, batch in enumerate(self._batches(rows, step if dropout else None)):
            embedded, hidden = self._forward(batch, dropout)
            if order == 0:
                # Only now, so that the GPU is already at work.
                self._gradients.reset()
            positions = to_device(batch.predicting, self._device)
            hidden_gradients = []
            for piece, targets in self._pieces(hidden[positions], batch):
                loss = self._score(piece.requires_grad_(), targets)
                loss.backward(loss_scale / trained)
                total += loss.detach()
                assert piece.grad is not None
                hidden_gradients.append(piece.grad)
            gradient = self._passes.backward(positions, torch.cat(hidden_gradients))
            if self._trains_embedding:
                embedded.backward(gradient.to(embedded.dtype))
        return total / trained

    @torch.no_grad()
    def summed_loss(self, rows: Sequence[Row]) -> float:
        self._gradients.refresh_copies()
        total = torch.zeros((), device=self._device)
        for batch in self._batches(rows):
            _, hidden = self._forward(batch)
            for piece, targets in self._pieces(hidden[to_device(batch.predicting, self._device)], batch):
                total += self._score(piece, targets)
        return total.item()

    @torch.no_grad()
    def hidden_states(self, rows: Sequence[Row]) -> list[Tensor]:
        """Each row's final hidden states, from one batch of them all."""
        self._gradients.refresh_copies()
        batch = self._pack(rows, [np.zeros(len(row.ids), np.int32) for row in rows])
        lengths = [len(row.ids) for row in rows]
        return list(self._forward(batch)[1][: sum(lengths)].clone().split(lengths))

    def _batches(self, rows: Sequence[Row], dropout_step: int | None = None) -> Iterator[Packed]:
        lengths = [len(row.ids) for row in rows]
        keys = np.zeros(sum(lengths), np.int32)
        if dropout_step is not None:
            random = np.random.default_rng([self._workload.seed, dropout_step, 1])
            keys = random.integers(-(2**31), 2**31, len(keys), dtype=np.int32)
        row_keys = np.split(keys, np.cumsum(lengths)[:-1])
        for group in split_packed(lengths, self._budget):
            yield self._pack([rows[place] for place in group], [row_keys[place] for place in group])

    def _pack(self, rows: Sequence[Row], keys: Sequence[Any]) -> Packed:
        return pack(
            rows, keys, self._passes.size_for(sum(len(row.ids) for row in rows)), self._passes.longest
        )

    def _forward(self, batch: Packed, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
        embedded = self._embedding(to_device(batch.ids, self._device))
        return embedded, self._passes.forward(batch, embedded, dropout)

    def _pieces(self, hidden: Tensor, batch: Packed) -> Iterator[tuple[Tensor, Tensor]]:
        count = ceil(len(hidden) / self._head_tokens)
        targets = to_device(batch.targets, self._device)
        for piece, piece_targets in zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True):
            yield piece.detach(), piece_targets.clone()

    def _score(self, hidden: Tensor, targets: Tensor) -> Tensor:
        with autocast(self._device, self._dtype):
            logits = self._head(hidden)
        loss: Tensor = self._run(kernels.cross_entropy, logits, targets)
        return loss
