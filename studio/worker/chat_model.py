"""The one model that the chat worker holds. Runs on the same base take turns on it as adapters."""

import gc
import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from ..recipe import Precision
from .engine import DTYPES
from .manifest import Manifest


@dataclass(frozen=True)
class Weights:
    """Whole weights as they are loaded. Runs for which these are equal share them."""

    folder: Path
    precision: Precision
    # The modules to hold in 4 bits: a QLoRA adapter has learnt to go with their rounding.
    quantised: frozenset[str]
    trust_remote_code: bool

    @classmethod
    def of(cls, manifest: Manifest, folder: Path) -> "Weights":
        trust = manifest.recipe.trust_remote_code
        return cls(folder, manifest.plain_precision, frozenset(manifest.quantised), trust)


class ChatModel:
    def __init__(self) -> None:
        self.weights: Weights | None = None
        self.adapter: Path | None = None
        self.model: Any = None

    def load(self, weights: Weights) -> None:
        self.drop()
        self.model = AutoModelForCausalLM.from_pretrained(
            weights.folder,
            dtype=DTYPES[weights.precision],
            device_map=0 if torch.cuda.is_available() else "cpu",
            trust_remote_code=weights.trust_remote_code,
            **_four_bit_options(weights),
        ).eval()
        self.weights = weights

    def drop(self) -> None:
        self.weights = self.adapter = self.model = None
        gc.collect()
        torch.cuda.empty_cache()

    def fit(self, adapter: Path | None, vocabulary_size: int) -> None:
        """Put this adapter on the base, in place of any other, with the rows that its run added."""
        if self.adapter not in (None, adapter):
            self.model, self.adapter = self.model.unload(), None
            # PEFT leaves this behind, and would take it for an adapter that is still there.
            vars(self.model).pop("peft_config", None)
        if self.adapter is None and self.model.get_input_embeddings().num_embeddings != vocabulary_size:
            self.model.resize_token_embeddings(vocabulary_size)
        if adapter != self.adapter and adapter is not None:
            self.model, self.adapter = PeftModel.from_pretrained(self.model, adapter).eval(), adapter

    def tuned(self, wanted: bool) -> AbstractContextManager[object]:
        return nullcontext() if wanted or self.adapter is None else self.model.disable_adapter()


def _four_bit_options(weights: Weights) -> dict[str, Any]:
    stored = json.loads((weights.folder / "config.json").read_bytes())
    if not weights.quantised or "quantization_config" in stored:
        return {}
    trust = weights.trust_remote_code
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(weights.folder, trust_remote_code=trust)
        outline = AutoModelForCausalLM.from_config(config, trust_remote_code=trust)
    left_whole = [
        name
        for name, module in outline.named_modules()
        if isinstance(module, torch.nn.Linear) and f"{name}.weight" not in weights.quantised
    ]
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[weights.precision],
        llm_int8_skip_modules=left_whole,
    )
    return {"quantization_config": four_bits}
