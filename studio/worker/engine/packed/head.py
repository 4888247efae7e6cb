"""The language-model head, with what a family does to its logits."""

from typing import Any

import torch
from torch import Tensor

from ...model.precision import autocast
from . import kernels


class Head:
    def __init__(self, model: Any, dtype: torch.dtype, run: kernels.Kernels) -> None:
        self._linear, self._dtype, self._run = model.get_output_embeddings(), dtype, run
        config = model.config.get_text_config()
        # Cohere multiplies its logits, Granite divides them, and Gemma caps them.
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        self._shaping = scale, getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor) -> Tensor:
        return kernels.shape_logits(self._products(hidden), *self._shaping)

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = self._run(kernels.cross_entropy, self._products(hidden), targets, *self._shaping)
        return loss

    def log_probabilities(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        products = self._products(hidden)
        scores: Tensor = self._run(kernels.log_probabilities, products, targets, temperature, *self._shaping)
        return scores

    def _products(self, hidden: Tensor) -> Tensor:
        with autocast(hidden.device, self._dtype):
            products: Tensor = self._linear(hidden)
        return products
