"""Loads a model's tokenizer, as the one that its tokenizer.json describes."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...recipe import Recipe
from .codec import Codec

_SAMPLES = ("Like this: a plum", "def add(a, b):\n\n    return a + b  # 2048", "Café 鶴")


def load_tokenizer(folder: Path, recipe: Recipe) -> Any:
    """Saved again, it names the class that reads it rightly, so trainers, chat and exports need no care."""
    try:
        tokenizer = _load(folder, recipe)
    except Exception as error:
        # A damaged tokenizer.json raises a bare Exception.
        raise InputError(
            f"The tokenizer of {recipe.model} cannot be loaded: {error}\n"
            "Check that the model has its tokenizer files, and that they are whole."
        ) from None
    # Without its files, a tokenizer may load with nothing but its special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{recipe.model} has no usable tokenizer.json. Add it, or choose another model.")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _load(folder: Path, recipe: Recipe) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend
    from transformers.models.auto.tokenization_auto import MODEL_IDS_TO_TOKENIZERS_BACKEND

    # transformers rebuilds a tokenizer from the class that its config names, and some configs name the
    # wrong one. It knows a few of those by their Hub ids, which a folder does not have.
    labelled = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)
    is_listed = any(fnmatch(recipe.model.lower(), pattern) for pattern in MODEL_IDS_TO_TOKENIZERS_BACKEND)
    if not (folder / "tokenizer.json").is_file() or not (is_listed or _samples_changed(labelled)):
        return labelled
    described = TokenizersBackend.from_pretrained(folder)
    return described if is_listed or _samples_changed(described) < _samples_changed(labelled) else labelled


def _samples_changed(tokenizer: Any) -> int:
    if not tokenizer.is_fast:
        return len(_SAMPLES)
    codec = Codec(tokenizer)
    ids = (tokenizer.encode(sample, add_special_tokens=False) for sample in _SAMPLES)
    return sum(bool(codec.alteration(one, [sample])) for one, sample in zip(ids, _SAMPLES, strict=True))
