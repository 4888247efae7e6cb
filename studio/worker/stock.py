"""The stock path: padded batches through TRL's own training step and Unsloth's layers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..planning.steps import split_padded
from .engine import IGNORED, Limits, Row, autocast

Batch = dict[str, torch.Tensor]


class StockEngine:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        limits: Limits,
        pad_token_id: int,
        training_step: Callable[[Batch, torch.Tensor], torch.Tensor],
    ) -> None:
        self._model = model
        self._dtype = dtype
        self._budget = limits.token_budget
        self._pad_token_id = pad_token_id
        self._training_step = training_step
        if limits.checkpointed_layers:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
            model.for_training(use_gradient_checkpointing=True)

    def accumulate(self, rows: Sequence[Row], step: int) -> torch.Tensor:
        self._model.zero_grad()
        trained = torch.tensor(sum(row.trained for row in rows), device=self._model.device)
        return torch.stack([self._training_step(batch, trained) for batch in self._batches(rows)]).sum()

    def summed_loss(self, rows: Sequence[Row]) -> float:
        self._model.eval()
        total = 0.0
        with torch.no_grad(), autocast(self._model.device, self._dtype):
            for batch in self._batches(rows):
                trained = (batch["labels"][:, 1:] != IGNORED).sum()
                total += float(self._model(**batch, use_cache=False).loss * trained)
        self._model.train()
        return total

    def _batches(self, rows: Sequence[Row]) -> Iterator[Batch]:
        for group in split_padded([len(row.ids) for row in rows], self._budget):
            ids = [torch.tensor(rows[place].ids.astype("int64")) for place in group]
            labels = [torch.tensor(rows[place].labels) for place in group]
            batch = {
                "input_ids": pad_sequence(ids, batch_first=True, padding_value=self._pad_token_id),
                # By position, not by id: the pad token may be the stop token.
                "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
                "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
            }
            yield {name: tensor.to(self._model.device) for name, tensor in batch.items()}
