"""The tuned engine: embeds a batch, runs the packed decoder, and scores only the trained tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....planning.costs import HEAD_LOGITS
from ....planning.prefixes import SharedRows, room_for_repeats
from ....planning.steps import round_up, split_packed
from ..interface import MemoryLimits, TokenRow, UnsuitableError, what_is_shared
from . import kernels
from .decoder import decoder_for
from .gradients import Gradients
from .head import Head
from .images import PackedImages
from .packing import Packed, pack
from .passes import Passes, ReplayedPasses
from .transfers import to_device


@dataclass(frozen=True)
class Workload:
    """What the engine must be ready for."""

    # Row lengths of the calls to expect. Others still work, with more padding.
    expected: Sequence[Sequence[int]]
    longest_row: int
    most_rows: int
    dropout: float
    temperature: float
    seed: int
    compile: bool
    # To compute shared prefixes once: some steps, as this rank will meet them.
    sharing: Sequence[SharedRows] = ()
    fp8: bool = False
    # Our own kernels, in place of compiling.
    triton: bool = False
    # In one batch. 0 for a run without any.
    most_images: int = 0
    # Graphs repay their capture only where many steps follow.
    graphs: bool = True


def kernels_for(compiled: bool, triton: bool, fp8: bool = False) -> kernels.Kernels:
    if not triton:
        return kernels.Kernels(compiled, fp8)
    # Triton is not installed everywhere that a CPU trains.
    from .layer_kernels import LayerKernels

    return LayerKernels(fp8)


class PackedEngine:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        limits: MemoryLimits,
        workload: Workload,
        loss_scale: Callable[[], Tensor],
    ) -> None:
        self._device, self._dtype, self._budget = model.device, dtype, limits.token_budget
        self._workload, self._loss_scale = workload, loss_scale
        self._embedding = model.get_input_embeddings()
        self._trains_embedding = any(weight.requires_grad for weight in self._embedding.parameters())
        config = model.config.get_text_config()
        self._head_tokens = max(2, HEAD_LOGITS // config.vocab_size)
        run = kernels_for(workload.compile, workload.triton, workload.fp8)
        self._head = Head(model, dtype, run)
        self._gradients = Gradients(model, dtype)

        longest, largest = round_up(workload.longest_row), round_up(self._budget)
        dropout = torch.Generator().manual_seed(workload.seed) if workload.dropout else None
        decoder = decoder_for(
            *(model, dtype, self._gradients, run, longest, limits.checkpointed_layers, dropout),
            tiled=limits.tiled,
            offloaded_layers=limits.offloaded_layers,
        )
        if not self._gradients.covers_every_adapter:
            raise UnsuitableError("some adapters sit outside the attention and MLP projections")
        blank = torch.zeros(largest, config.hidden_size, dtype=dtype, device=self._device)
        # Graphs hold on to their memory, and a long row keeps the GPU busy without them.
        replays = self._device.type == "cuda" and workload.graphs and not limits.tiled
        kind = ReplayedPasses if replays else Passes
        self._most_repeated = 0
        if workload.sharing:
            self._most_repeated = room_for_repeats(workload.sharing, self._budget, limits.repeats_per_token)
        self._images = PackedImages(model, blank, workload.most_images) if workload.most_images else None
        self._passes = kind(
            decoder, self._gradients, blank, workload.most_rows, longest, self._most_repeated, self._images
        )
        self.computed_tokens = 0

        if isinstance(self._passes, ReplayedPasses):
            groups = [group for lengths in workload.expected for group in self._split_apart(lengths)]
            groups += [group for step in workload.sharing for group in self._split_shared(step)]
            sizes = {largest} | {round_up(group.computed) for group in groups}
            filler = [TokenRow(np.zeros(1, np.int64), np.zeros(1, bool))]
            self._gradients.reset()
            self._passes.capture(
                pack(filler, [np.zeros(1, np.int32)], size, longest, [0], self._most_repeated)
                for size in sorted(sizes, reverse=True)
            )

    @property
    def shares_prefixes(self) -> bool:
        return bool(self._most_repeated)

    def accumulate(self, rows: Sequence[TokenRow], step: int, divisor: float) -> Tensor:
        return self.differentiate(rows, divisor, self._loss_scale(), self._workload.dropout, step)

    def gradients(self) -> list[Tensor]:
        return [self._gradients.whole]

    def differentiate(
        self,
        rows: Sequence[TokenRow],
        divisor: float,
        loss_scale: Tensor,
        dropout: float = 0.0,
        step: int = 0,
    ) -> Tensor:
        self._gradients.refresh_copies()
        total, self.computed_tokens = torch.zeros((), device=self._device), 0
        if not rows:
            self._gradients.reset()
        for order, (group, batch) in enumerate(self._batches(rows, step if dropout else None)):
            embedded, hidden = self._forward(batch, dropout)
            if order == 0:
                # Only now, so that the GPU is already at work.
                self._gradients.reset()
            positions = to_device(batch.predicting, self._device)
            gradient = self._through_the_head(hidden[positions], batch, loss_scale / divisor, total)
            gradient = self._passes.backward(positions, gradient)
            if self._trains_embedding:
                embedded.backward(gradient.to(embedded.dtype))
            self.computed_tokens += group.computed
        return total / divisor

    @torch.no_grad()
    def log_probabilities(self, rows: Sequence[TokenRow]) -> list[Tensor]:
        self._gradients.refresh_copies()
        found: dict[int, Tensor] = {}
        for group, batch in self._batches(rows):
            pieces = self._pieces(self._predicting_states(batch), batch)
            scores = torch.cat([self._scores(piece, targets) for piece, targets, _ in pieces]).cpu()
            counts = [rows[place].trained for place in group.places]
            found.update(zip(group.places, scores.split(counts), strict=True))
        return [found[place] for place in range(len(rows))]

    @torch.no_grad()
    def hidden_states(self, rows: Sequence[TokenRow]) -> list[Tensor]:
        """Each row's final hidden states, from one batch of them all in which none shares anything."""
        self._gradients.refresh_copies()
        lengths = [len(row.ids) for row in rows]
        keys = [np.zeros(length, np.int32) for length in lengths]
        batch = self._pack(SharedRows.apart(range(len(rows)), lengths), rows, keys)
        return list(self._forward(batch)[1][: sum(lengths)].clone().split(lengths))

    def _batches(
        self, rows: Sequence[TokenRow], dropout_step: int | None = None
    ) -> Iterator[tuple[SharedRows, Packed]]:
        lengths = [len(row.ids) for row in rows]
        keys = np.zeros(sum(lengths), np.int32)
        if dropout_step is not None:
            random = np.random.default_rng([self._workload.seed, dropout_step, 1])
            keys = random.integers(-(2**31), 2**31, len(keys), dtype=np.int32)
        row_keys = np.split(keys, np.cumsum(lengths)[:-1])
        if self.shares_prefixes:
            step = what_is_shared(rows)
            # A prefix has one dropout mask in the whole step, so that the split does not change it.
            for before, place, count in zip(step.places, step.places[1:], step.shared[1:], strict=False):
                row_keys[place][:count] = row_keys[before][:count]
        for group in self._split_shared(step) if self.shares_prefixes else self._split_apart(lengths):
            yield group, self._pack(group, rows, row_keys)

    def _split_shared(self, step: SharedRows) -> list[SharedRows]:
        return step.split(self._budget, self._most_repeated)

    def _split_apart(self, lengths: Sequence[int]) -> list[SharedRows]:
        return [SharedRows.apart(group, lengths) for group in split_packed(lengths, self._budget)]

    def _pack(self, group: SharedRows, rows: Sequence[TokenRow], keys: Sequence[Any]) -> Packed:
        rows, keys = [rows[place] for place in group.places], [keys[place] for place in group.places]
        size = self._passes.size_for(group.computed)
        return pack(rows, keys, size, self._passes.longest, group.shared, self._most_repeated)

    def _through_the_head(self, hidden: Tensor, batch: Packed, slope: Tensor, total: Tensor) -> Tensor:
        """Adds the loss to `total`, and gives the gradient of these predicting states."""
        gradients = []
        for piece, targets, weights in self._pieces(hidden, batch):
            piece.requires_grad_()
            loss = (
                self._head.cross_entropy(piece, targets)
                if weights is None
                else -self._scores(piece, targets) @ weights
            )
            loss.backward(slope)
            total += loss.detach()
            assert piece.grad is not None
            gradients.append(piece.grad)
        return torch.cat(gradients)

    def _forward(self, batch: Packed, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
        seen = self._images.load(batch.rows, batch.shared, batch.ids) if self._images else None
        embedded = self._embedding(to_device(batch.ids, self._device))
        if seen:
            embedded = embedded.index_copy(0, seen[0], seen[1].to(embedded.dtype))
        return embedded, self._passes.forward(batch, embedded, dropout)

    def _predicting_states(self, batch: Packed) -> Tensor:
        return self._forward(batch)[1][to_device(batch.predicting, self._device)]

    def _pieces(self, hidden: Tensor, batch: Packed) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Hidden states, targets and weights, few enough at a time for their logits to fit."""
        count = ceil(len(hidden) / self._head_tokens)
        targets = to_device(batch.targets, self._device).tensor_split(count)
        weights = (
            None if batch.weights is None else to_device(batch.weights, self._device).tensor_split(count)
        )
        for n, piece in enumerate(hidden.tensor_split(count)):
            yield piece.detach(), targets[n].clone(), weights[n] if weights else None

    def _scores(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._head.log_probabilities(hidden, targets, self._workload.temperature)
