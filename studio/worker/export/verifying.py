"""Loads an export as its user would, with plain transformers and PEFT, and compares it with the run."""

import json
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError
from transformers import AutoTokenizer, GenerationConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ...errors import TuneloftError
from ...hardware.detect import cpu
from ...planning.costs import RUNTIME_BYTES
from ...protocol.manifest import Manifest
from ...protocol.results import UNCHECKED_STATUS, Check, Checked
from ...units import GIB, size
from ..model import probes
from ..model.call_probe import write_greedily
from ..model.memory import current_device, free_memory
from ..model.precision import DTYPES
from ..model.weights import Weights, grow_vocabulary, load_as_trained, load_plainly
from ..reporting import write_output_to
from .call_check import check_call
from .comparison import LogProbabilities, compare
from .image_checks import check_images

# Beside the weights: for one of them being unpacked, and for a short row's pass.
WORKING_BYTES = GIB
# Of the free RAM, for weights that spill.
RAM_SHARE = 0.8
# A CPU runs the rows through this many weights in about a minute.
MOST_WEIGHTS_BESIDE_A_JOB = 2 * 10**9


class CannotCheck(TuneloftError):
    """Says nothing against the export."""


@dataclass(frozen=True)
class _Way:
    load: Callable[[], Any]
    description: str
    # Spilling is fragile, so that its failure is not held against the export.
    spills: bool = False


def verify(source: Path, base: Path | None, export: Path, beside_a_job: bool = False) -> list[Check]:
    """`beside_a_job` is for a check that has no turn on the device, and must be brief."""
    manifest = Manifest.load(source)
    try:
        of_files = check_files(source, export)
        (exported, of_kinds), description = _measure(manifest, source, base, export, beside_a_job)
    except CannotCheck:
        raise
    except Exception as error:  # Whatever the cause, it would meet the user too.
        traceback.print_exc()
        return [Check(name="Loads", passed=False, detail=f"{type(error).__name__}: {error}")]
    trained = np.concatenate([probe.trained for probe in manifest.probes])
    untrained = np.concatenate([probe.base for probe in manifest.probes])
    loads = Check(name="Loads", passed=True, detail=description)
    compared = compare(exported, trained, untrained, routing_gap=manifest.routing_gap)
    return [loads, *compared, *of_files, *of_kinds]


def check_files(source: Path, export: Path) -> list[Check]:
    """Those checks that load no weights."""
    manifest = Manifest.load(source)
    trained, tokenizer = (
        AutoTokenizer.from_pretrained(folder, trust_remote_code=manifest.recipe.trust_remote_code)
        for folder in (source, export)
    )
    stops = None if _is_adapter(export) else GenerationConfig.from_pretrained(export).eos_token_id
    return [
        _check_tokenizer(manifest, tokenizer, trained),
        _check_template(manifest, tokenizer),
        _check_stop_token(manifest, tokenizer, stops),
    ]


def _is_adapter(export: Path) -> bool:
    return (export / "adapter_config.json").exists()


def _measure(
    manifest: Manifest, source: Path, base: Path | None, export: Path, beside_a_job: bool
) -> tuple[tuple[LogProbabilities, list[Check]], str]:
    """The export's outputs and how it was loaded, by the first way that has room."""
    if adapter := export if base and _is_adapter(export) else None:
        assert base
        weights = Weights.of(manifest, base, adapter)
    else:
        weights = Weights(export, manifest.plain_precision, frozenset(), manifest.recipe.trust_remote_code)
    if beside_a_job and weights.outline()[1].num_parameters() > MOST_WEIGHTS_BESIDE_A_JOB:
        raise CannotCheck(
            "Another job has the device, and this model is too large to run beside it. "
            "Export again once that job has ended."
        )
    with tempfile.TemporaryDirectory(dir=export.parent) as offload:
        for way in _ways(weights, _room(manifest), adapter is not None, offload):
            try:
                return _outputs(way.load(), manifest, source, adapter, export), way.description
            except (torch.OutOfMemoryError, MemoryError):
                traceback.print_exc()
            except Exception as error:
                if not way.spills or isinstance(error, TuneloftError | SafetensorError):
                    raise
                traceback.print_exc()
            free_memory()
    where = "the GPU" if torch.cuda.is_available() else "this machine"
    raise CannotCheck(
        f"Its weights take {size(weights.bytes_needed(plainly=False))}, and could not be run in the "
        f"{size(_room(manifest))} free on {where}. Free some memory and export again, or try it elsewhere."
    )


def _room(manifest: Manifest) -> int:
    if not torch.cuda.is_available():
        return cpu().free_bytes
    free, limit = torch.cuda.mem_get_info()[0], manifest.recipe.memory_limit_gb
    return int(min(free, limit * GIB - RUNTIME_BYTES) if limit else free)


def _ways(weights: Weights, room: int, is_adapter: bool, offload: str) -> Iterator[_Way]:
    device, plain_bytes = current_device(), weights.bytes_needed(plainly=True)
    plainly = f"Loaded with plain transformers{' and PEFT' if is_adapter else ''} in a new process."
    # Widening a stack of experts takes several times its size for a moment.
    widens = weights.has_packed_experts or weights.stored_as == "fp8"
    if weights.suits_transformers and plain_bytes * (1.25 if widens else 1) + WORKING_BYTES <= room:
        yield _Way(partial(load_plainly, weights, device_map=device), plainly)
    if widens and weights.bytes_needed(plainly=False) + WORKING_BYTES <= room:
        description = (
            "Loaded in a new process with the base quantised as in training. "
            f"Plain transformers would need {size(plain_bytes)} for it."
            if weights.suits_transformers
            else "Loaded in a new process. Plain transformers cannot read this base's 4-bit experts."
        )
        yield _Way(partial(load_as_trained, weights, device), description)
    if not (weights.quantised or weights.stored_as):
        places: dict[int | str, int] = {"cpu": int(RAM_SHARE * cpu().free_bytes)}
        if device != "cpu":
            places[0] = max(0, room - 2 * WORKING_BYTES)
        # An adapter's download should not wait for a disk.
        disk = 0 if is_adapter else shutil.disk_usage(offload).free
        if plain_bytes + WORKING_BYTES <= sum(places.values()) + disk:
            load = partial(
                load_plainly, weights, device_map="auto", max_memory=places, offload_folder=offload
            )
            yield _Way(load, plainly, spills=True)


def _outputs(
    model: Any, manifest: Manifest, source: Path, adapter: Path | None, export: Path
) -> tuple[LogProbabilities, list[Check]]:
    if adapter:
        from ..model.inference import with_adapter  # Imports PEFT, which a merged model does without.

        grow_vocabulary(model, manifest.vocabulary_size)
        model = with_adapter(model, adapter)
    dtype = DTYPES[manifest.plain_precision]
    outputs = np.concatenate([probes.measure(model, dtype, probe) for probe in manifest.probes])
    checks = check_images(model, dtype, manifest, source, export)
    if manifest.call_probe is None:
        return outputs, checks
    tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=manifest.recipe.trust_remote_code)
    write = partial(write_greedily, model, dtype, manifest.stop_token_ids)
    return outputs, [*checks, check_call(manifest.call_probe, manifest, tokenizer, write)]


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


def check(source: Path, base: Path | None, export: Path, beside_a_job: bool) -> Checked:
    try:
        return Checked(checks=verify(source, base, export, beside_a_job))
    except CannotCheck as reason:
        return Checked(checks=check_files(source, export), unchecked=str(reason))


if __name__ == "__main__":
    if not (arguments := sys.argv[1:]):
        # Started ahead of its export. Nothing comes if the worker that started it has gone.
        get_checkpoint_conversion_mapping("llama")
        import_module("..model.inference", __package__)
        log, *arguments = json.loads(sys.stdin.read() or os._exit(0))
        write_output_to(Path(log))
    source, base, export, report, *beside_a_job = arguments
    checked = check(Path(source), Path(base) if base else None, Path(export), bool(beside_a_job))
    reason = [Check(name="Loads", passed=False, detail=checked.unchecked)] if checked.unchecked else []
    Path(report).write_bytes(TypeAdapter(list[Check]).dump_json([*reason, *checked.checks]))
    os._exit(UNCHECKED_STATUS if reason else 0)
