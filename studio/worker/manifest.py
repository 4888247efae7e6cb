"""How a result or a checkpoint was made. It holds some of the user's rows, so no export includes it."""

import os
from pathlib import Path

from pydantic import BaseModel

from ..job_folder import JobFolder
from ..prepared import Snapshot
from ..recipe import Method, Precision, Recipe
from ..verdict import Verdict

FILE_NAME = "tuneloft.json"


class Probe(BaseModel):
    """A row, and log-probabilities of a few candidate tokens at each of its last positions."""

    ids: list[int]
    candidates: list[list[int]]
    base: list[list[float]]
    trained: list[list[float]]


class Manifest(BaseModel):
    recipe: Recipe
    base: Snapshot
    method: Method
    precision: Precision
    # Trained in fp16, which this architecture bears only with parts of it in 32 bits.
    overflows_fp16: bool = False
    step: int
    vocabulary_size: int
    # Rows of the embedding and the head that were trained beside the adapter.
    token_ids: list[int]
    # The first ends an answer; others end tool calls.
    stop_token_ids: list[int]
    chat_template: str | None
    # None where the template has no thinking mode.
    thinking: bool | None = None
    data_checksum: str
    # The modules that were held in 4 bits.
    quantised: list[str]
    probes: list[Probe]
    versions: dict[str, str]
    # Only a result has one, and only when rows were held out.
    verdict: Verdict | None = None

    @property
    def plain_precision(self) -> Precision:
        """For loading with plain transformers, which keeps no part in 32 bits."""
        return "bf16" if self.overflows_fp16 else self.precision

    def save(self, folder: Path) -> None:
        write_whole(folder / FILE_NAME, self)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        return cls.model_validate_json((folder / FILE_NAME).read_bytes())


def inherited_adapter(recipe: Recipe, folder: JobFolder) -> Manifest | None:
    """An earlier adapter is a run's first weights. An earlier full run is its base model instead."""
    earlier = Manifest.load(folder.start) if recipe.start_from else None
    return earlier if earlier and earlier.method != "full" else None


def write_whole(path: Path, record: BaseModel) -> None:
    """A kill or a full disk leaves the earlier file, or none."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(record.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
