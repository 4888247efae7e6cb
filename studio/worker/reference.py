"""The model as it was at the start, which DPO and GRPO measure against."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Reference:
    """A copy of the trainable weights. They are exchanged in place, because graphs hold their addresses."""

    def __init__(self, model: Any) -> None:
        self._others = {weight: weight.data.clone() for weight in model.parameters() if weight.requires_grad}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        for weight, other in self._others.items():
            self._others[weight] = weight.data.clone()
            weight.data.copy_(other)
