"""Gradients at fixed addresses, which a replayed graph needs, and adapters in the working precision."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _on_a_projection(name: str) -> bool:
    """Adapters on stacked experts are read where they lie, and get their gradients through autograd."""
    return ".lora_" in name and not re.search(r"\.experts\.(base_layer\.)*lora_", name)


class AdapterCopies:
    """All that passes without gradients need."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def working_copy(self, matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        stack = torch.cat(list(matrices)).to(self.dtype)
        return stack, stack.new_empty(0)


class Gradients(AdapterCopies):
    """Every gradient is a view of one buffer, so clearing and summing them take one kernel each."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        others = [weight for name, weight in trainable.items() if not _on_a_projection(name)]
        adapter_size = sum(weight.numel() for name, weight in trainable.items() if _on_a_projection(name))
        self._all = torch.zeros(sum(weight.numel() for weight in trainable.values()), device=model.device)
        self._views: dict[Tensor, Tensor] = {}

        # Adapters take the front of the buffer, in the order in which `working_copy` is asked for them.
        self._working = torch.zeros(adapter_size, dtype=dtype, device=model.device)
        self._fresh = torch.zeros_like(self._working)
        self._copies: dict[Tensor, Tensor] = {}
        self._used = 0

        start = adapter_size
        for weight in others:
            self._views[weight] = self._all[start : start + weight.numel()].view_as(weight)
            start += weight.numel()

    def working_copy(self, matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """These adapter matrices stacked, and a place for one batch's gradient of the stack."""
        start = self._used
        for matrix in matrices:
            place = slice(self._used, self._used + matrix.numel())
            self._views[matrix] = self._all[place].view_as(matrix)
            self._copies[matrix] = self._working[place].view_as(matrix)
            self._used = place.stop
        width = matrices[0].shape[1]
        return self._working[start : self._used].view(-1, width), self._fresh[start : self._used].view(
            -1, width
        )

    @property
    def covers_every_adapter(self) -> bool:
        return self._used == len(self._working)

    @property
    def whole(self) -> Tensor:
        return self._all

    def of(self, weight: Tensor) -> Tensor:
        return self._views[weight]

    def refresh_copies(self) -> None:
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies.values()), list(self._copies))

    def reset(self) -> None:
        self._all.zero_()
        # The trainer sets `.grad` to None after each step.
        for weight, view in self._views.items():
            weight.grad = view

    def keep(self, fresh: Tensor) -> None:
        """Add one stack's gradient to the step's now, before another pass in this batch writes over it."""
        start = int(fresh.storage_offset())
        self._all[start : start + fresh.numel()].add_(fresh.flatten())
        fresh.zero_()

    def add_batch(self) -> None:
        """Add the adapters' gradients from the last backward pass to the step's."""
        self._all[: len(self._fresh)].add_(self._fresh)
