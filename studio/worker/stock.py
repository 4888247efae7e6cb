"""The stock path: padded batches through TRL's own training step and Unsloth's layers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..planning.steps import split_padded
from . import ranks
from .engine import IGNORED, Limits, Row, autocast
from .tuned.kernels import log_probabilities

Batch = dict[str, Tensor]
FILLER = Row(np.zeros(2, np.int64), np.ones(2, bool))


class StockEngine:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        limits: Limits,
        pad_token_id: int,
        temperature: float,
        training_step: Callable[[Batch, Tensor], Tensor],
        loss_scale: Callable[[], Tensor],
    ) -> None:
        self._model, self._dtype, self._budget = model, dtype, limits.token_budget
        self._pad_token_id, self._temperature = pad_token_id, temperature
        self._training_step, self._loss_scale = training_step, loss_scale
        if limits.checkpointed_layers:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
            model.for_training(use_gradient_checkpointing=True)

    def accumulate(self, rows: Sequence[Row], step: int, divisor: float) -> Tensor:
        self._model.zero_grad()
        self._model.train()
        total = torch.zeros((), device=self._model.device)
        for group, batch in self._batches(rows):
            if group and rows[group[0]].weights is None:
                total += self._training_step(batch, torch.tensor(divisor, device=total.device))
                continue
            weights = np.concatenate([rows[place].weights for place in group]) if group else np.zeros(1)
            loss = -(self._scores(batch) * total.new_tensor(weights)).sum() / divisor
            loss.backward(self._loss_scale())
            total += loss.detach()
        if not (rows or ranks.is_sharded(self._model)):
            # Zeros, so that the optimizer steps as it does on the tuned path.
            self.gradients()
        return total

    def gradients(self) -> list[Tensor]:
        """Zeros for a weight that no row of this rank has reached."""
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        return [weight.grad for weight in weights]

    @torch.no_grad()
    def summed_loss(self, rows: Sequence[Row]) -> float:
        self._model.eval()
        total = 0.0
        with autocast(self._model.device, self._dtype):
            for group, batch in self._batches(rows):
                trained = sum(rows[place].trained for place in group)
                total += float(self._model(**batch, use_cache=False).loss) * trained
        self._model.train()
        ranks.reshard(self._model)
        return total

    @torch.no_grad()
    def log_probabilities(self, rows: Sequence[Row]) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for group, batch in self._batches(rows):
            scores = self._scores(batch).cpu().split([rows[place].trained for place in group])
            found.update(zip(group, scores, strict=True))
        return [found[place] for place in range(len(rows))]

    def _scores(self, batch: Batch) -> Tensor:
        targets = batch["labels"][:, 1:]
        with autocast(self._model.device, self._dtype):
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            logits = self._model(**inputs, use_cache=False).logits[:, :-1]
        return log_probabilities(logits[targets != IGNORED], targets[targets != IGNORED], self._temperature)

    def _batches(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Batch]]:
        """With the places of their rows."""
        groups = split_padded([len(row.ids) for row in rows], self._budget)
        if ranks.is_sharded(self._model):
            # Every pass takes every rank, so one with fewer batches makes up the number.
            groups += [[]] * (max(ranks.gather(len(groups))) - len(groups))
        for group in groups:
            chosen = [rows[place] for place in group] or [FILLER]
            ids = [torch.tensor(row.ids.astype("int64")) for row in chosen]
            labels = [torch.tensor(row.labels) for row in chosen]
            batch = {
                "input_ids": pad_sequence(ids, batch_first=True, padding_value=self._pad_token_id),
                # By position, not by id: the pad token may be the stop token.
                "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
                "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
            }
            yield group, {name: tensor.to(self._model.device) for name, tensor in batch.items()}
