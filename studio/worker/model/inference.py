"""The one model that a worker holds to answer with. Runs on the same base take turns on it as adapters."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from ...errors import TuneloftError
from ...units import size
from .adapters import adapted_layers
from .four_bits import adding_adapters
from .memory import current_device, free_memory
from .weights import Weights, grow_vocabulary, load_as_trained


class InferenceModel:
    def __init__(self) -> None:
        self.weights: Weights | None = None
        self.adapter: Path | None = None
        self.model: Any = None

    def load(self, weights: Weights) -> None:
        self.drop()
        if torch.cuda.is_available():
            _refuse_if_larger_than(torch.cuda.get_device_properties().total_memory, weights)
        self.model = load_as_trained(weights, current_device())
        self.weights = weights

    def drop(self) -> None:
        self.weights = self.adapter = self.model = None
        free_memory()

    def fit(self, adapter: Path | None, vocabulary_size: int) -> None:
        """Put this adapter on the base, in place of any other, with the rows that its run added."""
        if self.adapter not in (None, adapter):
            self.model, self.adapter = self.model.unload(), None
            # PEFT leaves this behind, and would take it for an adapter that is still there.
            vars(self.model).pop("peft_config", None)
        if self.adapter is None:
            if adapter:
                self._take_the_class_of(adapter)
            grow_vocabulary(self.model, vocabulary_size)
        if adapter != self.adapter and adapter is not None:
            self.model, self.adapter = with_adapter(self.model, adapter), adapter

    def _take_the_class_of(self, adapter: Path) -> None:
        """For a base that was loaded before its adapter was known."""
        layers = adapted_layers(adapter)
        if self.weights and not self.weights.layers and layers not in dict(self.model.named_modules()):
            self.load(replace(self.weights, layers=layers))

    def tuned(self, wanted: bool) -> AbstractContextManager[object]:
        return nullcontext() if wanted or self.adapter is None else self.model.disable_adapter()


def with_adapter(model: Any, adapter: Path) -> Any:
    with adding_adapters(model):
        # Read to the CPU, or the device would hold it twice.
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu").eval()


def _refuse_if_larger_than(card_bytes: int, weights: Weights) -> None:
    if (needed := weights.bytes_needed(plainly=False)) > card_bytes:
        raise TuneloftError(
            f"This model's weights take {size(needed)}, and chatting and scoring use one GPU, of "
            f"{size(card_bytes)}. Export the run, and serve it on several with vLLM's --tensor-parallel-size."
        )
