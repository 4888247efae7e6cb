"""Makes a folder into something that can be exported: weights, the tokenizer and a manifest."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..model.loading import gathered, overflows_fp16, quantised_modules  # isort: skip (Unsloth is first)

import numpy as np
import torch

from ... import __version__
from ...data.tokens.token_file import TokenFile
from ...protocol.manifest import Manifest
from ...protocol.results import Prepared
from ...recipe import Recipe
from ...tasks import TASKS
from ..distributed import ranks
from ..engine.interface import TokenRow
from ..model import image_probes, probes
from ..model.call_probe import find_call_probe, measured_call
from ..model.precision import DTYPES
from ..model.stored import stored_as
from ..vision.source import ImageSource

LIBRARIES = ("torch", "transformers", "peft", "trl", "unsloth")


def first_manifest(
    recipe: Recipe,
    prepared: Prepared,
    model: Any,
    tokenizer: Any,
    train: TokenFile,
    token_ids: list[int],
    images: ImageSource | None = None,
) -> Manifest:
    """From the model before any training."""
    audit, execution = prepared.audit, prepared.plan.execution
    # Rows of middling length: the shortest say little, and the longest cost most.
    by_length = np.argsort(train.lengths, kind="stable")
    places = by_length[len(by_length) // 4 :][: probes.ROWS].tolist()
    rows = [TokenRow.read(train, place, images).without_images() for place in places]
    recorded = probes.make_probes(model, dtype := DTYPES[execution.precision], rows)
    return Manifest(
        recipe=recipe,
        base=prepared.model,
        method=execution.method,
        precision=execution.precision,
        overflows_fp16=overflows_fp16(model),
        step=0,
        vocabulary_size=model.config.get_text_config().vocab_size,
        token_ids=token_ids,
        stop_token_ids=list(dict.fromkeys([audit.stop_token_id, *audit.stop_token_ids])),
        chat_template=tokenizer.chat_template,
        thinking=audit.thinking,
        data_checksum=audit.checksum,
        teachers=audit.teachers,
        quantised=quantised_modules(model),
        base_stored_as=stored_as(prepared.model.path),
        probes=recorded,
        image_probes=image_probes.make_image_probes(model, dtype, train, images) if images else [],
        routing_gap=probes.routing_gap(model, dtype, recorded),
        call_probe=find_call_probe(tokenizer, train, TASKS[audit.task].rows_per_example),
        versions={"tuneloft": __version__, **{name: version(name) for name in LIBRARIES}},
    )


def describe(
    written: Path,
    model: Any,
    manifest: Manifest,
    step: int,
    tokenizer: Path,
    images: ImageSource | None = None,
) -> None:
    """Add what an export needs beside the weights: the tokenizer, and this model's own outputs."""
    measured = [
        probe.model_copy(update={"trained": probes.measure(model, DTYPES[manifest.precision], probe)})
        for probe in manifest.probes
    ]
    call = manifest.call_probe and measured_call(model, DTYPES[manifest.precision], manifest.call_probe)
    if images:
        seen = [
            probe.model_copy(
                update={"trained": image_probes.measure(model, DTYPES[manifest.precision], probe, images)}
            )
            for probe in manifest.image_probes
        ]
        manifest = manifest.model_copy(update={"image_probes": seen})
    if ranks.is_first():
        image_probes.keep_images(manifest.image_probes, tokenizer.parent, written)
        manifest.model_copy(update={"step": step, "probes": measured, "call_probe": call}).save(written)
        shutil.copytree(tokenizer, written, dirs_exist_ok=True, copy_function=shutil.copyfile)


def save_whole_model(model: Any, written: Path) -> None:
    with gathered(model, trainable_only=False) as writes:
        if writes:
            _save_narrowed(model, written)


def _save_narrowed(model: Any, written: Path) -> None:
    """In bf16, from a copy: the model itself goes on training, or is judged."""
    weights = model.state_dict(keep_vars=True)
    # One copy of tied weights, so that they are saved as tied.
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for weight in weights.values():
        if weight not in copies:
            copies[weight] = weight.detach().to("cpu", torch.bfloat16 if weight.is_floating_point() else None)
    model.save_pretrained(
        written, state_dict={name: copies[weight] for name, weight in weights.items()}, max_shard_size="5GB"
    )
