"""A model's shape for the planner, in a process without torch."""

import subprocess
import sys
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import transformers
from pydantic import TypeAdapter
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ...errors import InputError
from ...models.census import Census
from ...models.formats import not_for_writing, read_json
from ...models.shape import ModelShape
from ...planning.plan import Note
from ...protocol.results import Snapshot

# A census is taken again when one of these changes.
_SURVEYORS = [Path(__file__).parents[1] / name for name in ("sizing/survey.py", "model/adapters.py")]


def read_shape(snapshot: Snapshot, trust_remote_code: bool) -> ModelShape:
    """From the config alone, which is quick."""
    try:
        config = transformers.AutoConfig.from_pretrained(snapshot.path, trust_remote_code=trust_remote_code)
    except (ValueError, OSError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{snapshot.name} needs its own Python code. Set trust_remote_code if you trust its "
                "publisher."
            ) from None
        reason = str(error).splitlines()[0]
        raise InputError(
            f"transformers cannot read {snapshot.name}: {reason} Choose another model."
        ) from None
    if getattr(config, "is_encoder_decoder", False):
        raise not_for_writing(snapshot.name, "an encoder with a decoder")
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        raise not_for_writing(snapshot.name, f"a {config.model_type} encoder, which embeds or classifies")
    shape = ModelShape.from_config(config.get_text_config().to_dict())
    if not (shape.layers and shape.vocabulary):
        raise not_for_writing(snapshot.name, f"a {config.model_type} model")
    return shape


def count_weights(
    shape: ModelShape, snapshot: Snapshot, trust_remote_code: bool, cache: Path
) -> tuple[ModelShape, list[Note]]:
    """The shape as the model's own modules and its files have it."""
    stored, notes = read_json(snapshot.path / "config.json"), []
    # A fused family's config says it all, which saves the seconds that torch takes to import.
    if not (shape.fused and stored.get("model_type") == shape.family):
        try:
            shape = shape.with_census(_census(snapshot.path, trust_remote_code, cache))
        except subprocess.CalledProcessError as error:
            print(error.stderr, file=sys.stderr)
            cause = (error.stderr.strip().splitlines() or [f"status {error.returncode}"])[-1][:200]
            text = (
                f"This model could not be outlined to count its weights ({cause}). Its memory and time are "
                "estimated from its config, and may be far off."
            )
            notes.append(Note(text=text, level="warning"))
            shape = replace(shape, other_weights=max(0, snapshot.weight_bytes // 2 - shape.text_weights))
    return shape.as_stored(stored, snapshot.weight_bytes), notes


def census_file(folder: Path, trust_remote_code: bool, cache: Path) -> Path:
    sources = [*_SURVEYORS, folder / "config.json", *sorted(folder.glob("*.py"))]
    versions = f"{transformers.__version__} {trust_remote_code}".encode()
    key = sha256(b"".join([versions, *(path.read_bytes() for path in sources)])).hexdigest()
    return cache / "shapes" / f"{key[:32]}.json"


def _census(folder: Path, trust_remote_code: bool, cache: Path) -> Census:
    kept = census_file(folder, trust_remote_code, cache)
    if not kept.exists():
        command = [sys.executable, "-m", f"{__package__}.survey", str(folder), str(kept)]
        subprocess.run(command + ["--trust"] * trust_remote_code, capture_output=True, text=True, check=True)
    return TypeAdapter(Census).validate_json(kept.read_bytes())
