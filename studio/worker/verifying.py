"""Loads an export as its user would, with plain transformers and PEFT, and compares it with the run."""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from ..prepared import Check
from . import probes
from .engine import DTYPES
from .manifest import Manifest

# Gaps are mean differences in log-probability. Rounding to 16 bits explains this much,
ROUNDING_GAP = 0.15
# or this share of what training changed.
SHARE_OF_CHANGE = 0.25


def verify(source: Path, base: Path | None, export: Path) -> list[Check]:
    manifest = Manifest.load(source)
    trust, dtype = manifest.recipe.trust_remote_code, DTYPES[manifest.plain_precision]
    is_adapter = (export / "adapter_config.json").exists()
    with tempfile.TemporaryDirectory(dir=export.parent) as offload:
        try:
            tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=trust)
            model = _load(manifest, base if is_adapter else None, export, offload)
            outputs = [probes.measure(model, dtype, probe) for probe in manifest.probes]
        except Exception as error:  # Whatever the cause, it would meet the user too.
            traceback.print_exc()
            return [Check(name="Loads", passed=False, detail=f"{type(error).__name__}: {error}")]
    library = "transformers and PEFT" if is_adapter else "transformers"
    trained_tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust)
    return [
        Check(name="Loads", passed=True, detail=f"Loaded with plain {library} in a new process."),
        *_compare_outputs(manifest, outputs),
        _check_tokenizer(manifest, tokenizer, trained_tokenizer),
        _check_template(manifest, tokenizer),
        _check_stop_token(manifest, tokenizer, None if is_adapter else model.generation_config.eos_token_id),
    ]


def _load(manifest: Manifest, base: Path | None, export: Path, offload: str) -> Any:
    dtype = DTYPES[manifest.plain_precision]
    options = {
        "dtype": dtype,
        "trust_remote_code": manifest.recipe.trust_remote_code,
        "output_loading_info": True,
    }
    if base is None:
        # A merged QLoRA model may be too large for the card that trained it.
        model, found = AutoModelForCausalLM.from_pretrained(
            export, device_map="auto", offload_folder=offload, **options
        )
        if found["missing_keys"]:
            raise ValueError(f"the files lack {sorted(found['missing_keys'])[0]}")
        return model

    from peft import PeftModel

    if manifest.quantised and "quantization_config" not in json.loads((base / "config.json").read_bytes()):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    model, _ = AutoModelForCausalLM.from_pretrained(
        base, device_map=0 if torch.cuda.is_available() else "cpu", **options
    )
    if model.get_input_embeddings().num_embeddings < manifest.vocabulary_size:
        model.resize_token_embeddings(manifest.vocabulary_size)
    return PeftModel.from_pretrained(model, export)


def _compare_outputs(manifest: Manifest, outputs: list[list[list[float]]]) -> list[Check]:
    def joined(rows: list[list[list[float]]]) -> torch.Tensor:
        return torch.cat([torch.tensor(row) for row in rows])

    exported = joined(outputs)
    trained, base = joined([p.trained for p in manifest.probes]), joined([p.base for p in manifest.probes])
    from_trained, from_base, change = (
        (a - b).abs().mean().item() for a, b in ((exported, trained), (exported, base), (trained, base))
    )
    allowed = max(ROUNDING_GAP, SHARE_OF_CHANGE * change)
    visible = change > ROUNDING_GAP
    return [
        Check(
            name="Matches the trained model",
            passed=from_trained <= allowed,
            detail=f"Log-probabilities differ by {from_trained:.3f} on average; the limit is {allowed:.3f}.",
        ),
        Check(
            name="Differs from the base model",
            passed=from_base > from_trained or not visible,
            detail=f"Log-probabilities differ by {from_base:.3f}; training moved them by {change:.3f}"
            + ("." if visible else ", too little to tell the two models apart."),
        ),
    ]


def _check_tokenizer(manifest: Manifest, tokenizer: Any, trained: Any) -> Check:
    texts = [*trained.batch_decode([probe.ids for probe in manifest.probes]), *manifest.recipe.special_tokens]
    same = len(tokenizer) == len(trained) and all(
        tokenizer.encode(text) == trained.encode(text) for text in texts
    )
    detail = (
        "Rows and added tokens get the ids they had in training."
        if same
        else "Text gets other ids than it did."
    )
    return Check(name="Tokenizer", passed=same, detail=detail)


def _check_template(manifest: Manifest, tokenizer: Any) -> Check:
    same = tokenizer.chat_template == manifest.chat_template
    detail = (
        "It is the one used in training." if manifest.chat_template else "The model has none, as in training."
    )
    return Check(
        name="Chat template", passed=same, detail=detail if same else "It is not the one used in training."
    )


def _check_stop_token(manifest: Manifest, tokenizer: Any, generation_stops: int | list[int] | None) -> Check:
    """An adapter has no generation settings of its own, so there the tokenizer must name the token."""
    stop = manifest.stop_token_ids[0]
    stops = generation_stops if isinstance(generation_stops, list) else [generation_stops]
    passed = tokenizer.eos_token_id == stop and (generation_stops is None or stop in stops)
    token = tokenizer.convert_ids_to_tokens(stop)
    detail = (
        f"Generation {'stops' if passed else 'would not stop'} at {token}, which ends each trained answer."
    )
    return Check(name="Stop token", passed=passed, detail=detail)


if __name__ == "__main__":
    source, base, export, report = sys.argv[1:]
    checks = verify(Path(source), Path(base) if base else None, Path(export))
    Path(report).write_bytes(TypeAdapter(list[Check]).dump_json(checks))
    os._exit(0)
