"""The padded engine: padded batches through TRL's own training step and Unsloth's layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ...planning.costs import HEAD_LOGITS
from ...planning.steps import split_padded
from ..distributed import ranks
from ..model.precision import autocast, inference
from ..vision.forward import position_inputs, through_features, through_the_tower
from .interface import IGNORED, MemoryLimits, TokenRow
from .packed.kernels import log_probabilities

Batch = dict[str, Tensor]
FILLER = TokenRow.all_trained(np.zeros(2, np.int64))


class PaddedEngine:
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        limits: MemoryLimits,
        pad_token_id: int = 0,
        temperature: float = 1.0,
        training_step: Callable[[Batch, Tensor], Tensor] | None = None,
        loss_scale: Callable[[], Tensor] | None = None,
        from_pixels: bool = False,
    ) -> None:
        """Without `training_step` and `loss_scale`, it only scores rows."""
        self._model, self._dtype, self._budget = model, dtype, limits.token_budget
        self._pad_token_id, self._temperature = pad_token_id, temperature
        self._training_step, self._loss_scale = training_step, loss_scale
        self.computed_tokens, self._from_pixels = 0, from_pixels
        if limits.checkpointed_layers:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
            # Only a model that Unsloth has loaded has this.
            if hasattr(model, "for_training"):
                model.for_training(use_gradient_checkpointing=True)

    def accumulate(self, rows: Sequence[TokenRow], step: int, divisor: float) -> Tensor:
        assert self._training_step and self._loss_scale
        self._model.zero_grad()
        self._model.train()
        self.computed_tokens = sum(len(row.ids) for row in rows)
        total = torch.zeros((), device=self._model.device)
        for group, batch in self._batches(rows, self._budget):
            if group and rows[group[0]].weights is None:
                with self._seeing(batch["input_ids"], [rows[place] for place in group]) as images:
                    total += self._training_step(batch | images, torch.tensor(divisor, device=total.device))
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

    def log_probabilities(self, rows: Sequence[TokenRow]) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        most_tokens = min(self._budget, 2 * HEAD_LOGITS // self._model.config.get_text_config().vocab_size)
        with inference(self._model, self._dtype):
            for group, batch in self._batches(rows, most_tokens):
                scores = self._scores_in_pieces(batch, most_tokens, [rows[place] for place in group])
                found.update(zip(group, scores.split([rows[n].trained for n in group] or 1), strict=False))
        return [found[place] for place in range(len(rows))]

    @contextmanager
    def _seeing(self, ids: Tensor, rows: Sequence[TokenRow]) -> Iterator[Batch]:
        model, images = self._model, [image for row in rows for image in row.images]
        if self._from_pixels:
            with through_the_tower(model, ids, images) as inputs:
                yield inputs
            return
        with through_features(model, self._dtype, ids, images) as inputs:
            yield inputs | position_inputs(model, ids.shape[1], [row.images for row in rows])

    def _scores_in_pieces(self, batch: Batch, most_tokens: int, rows: Sequence[TokenRow]) -> Tensor:
        """A long row's logits would not fit at once, so it is read on from a cache."""
        count = ceil(batch["input_ids"].shape[1] / most_tokens)
        count = max(ranks.gather(count)) if ranks.is_sharded(self._model) else count
        # Padding comes after each row's tokens, where they cannot see it, so there is no mask.
        ids = pad(batch["input_ids"][:, :-1], (0, count - 1))
        labels = pad(batch["labels"][:, 1:], (0, count - 1), value=IGNORED)
        scores, cache, end = torch.zeros_like(labels, dtype=torch.float32), None, 0
        images = [image for row in rows for image in row.images]
        positions = position_inputs(self._model, ids.shape[1], [row.images for row in rows])
        # The first piece holds every image.
        seen = max((image.span.end for image in images), default=0)
        ends = accumulate(piece.shape[1] for piece in ids.tensor_split(count, 1)[:-1])
        cuts = [cut for cut in ends if cut >= seen]
        for piece, targets in zip(ids.tensor_split(cuts, 1), labels.tensor_split(cuts, 1), strict=True):
            kept = piece.shape[1] - int((targets != IGNORED).any(0).int().argmax())
            with through_features(self._model, self._dtype, piece, () if end else images) as inputs:
                inputs |= {name: axes[..., end : end + piece.shape[1]] for name, axes in positions.items()}
                output = self._model(
                    input_ids=piece, past_key_values=cache, use_cache=count > 1, logits_to_keep=kept, **inputs
                )
            if count > 1 and (cache := output.past_key_values) is None:
                raise NotImplementedError("this model returns no cache of keys and values")
            trained, end = (targets := targets[:, -kept:]) != IGNORED, end + piece.shape[1]
            found = log_probabilities(output.logits[:, -kept:][trained], targets[trained], self._temperature)
            scores[:, end - kept : end][trained] = found
        return scores[labels != IGNORED].cpu()

    def _scores(self, batch: Batch) -> Tensor:
        targets = batch["labels"][:, 1:]
        with autocast(self._model.device, self._dtype):
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            logits = self._model(**inputs, use_cache=False).logits[:, :-1]
        return log_probabilities(logits[targets != IGNORED], targets[targets != IGNORED], self._temperature)

    def _batches(self, rows: Sequence[TokenRow], budget: int) -> Iterator[tuple[list[int], Batch]]:
        """With the places of their rows."""
        groups = split_padded([len(row.ids) for row in rows], budget)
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
