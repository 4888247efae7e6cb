"""How a result or a checkpoint was made. It holds some of the user's rows, so no export includes it."""

import math
from pathlib import Path

from pydantic import BaseModel, field_validator

from ..data.images.marks import ImageSpan
from ..errors import InputError
from ..files import write_whole
from ..recipe import Method, Precision, Recipe
from .job_folder import JobFolder
from .results import Snapshot
from .verdict import Verdict

FILE_NAME = "tuneloft.json"
FORMAT_VERSION = 1
# Where the trained model gives a token this chance, it would write that token.
SURE = math.log(0.6)


class Probe(BaseModel):
    """A row, and log-probabilities of a few candidate tokens at each of its last positions."""

    ids: list[int]
    candidates: list[list[int]]
    base: list[list[float]]
    trained: list[list[float]]


class ImageProbe(Probe):
    # Their files are in `images/`, beside the manifest.
    images: list[ImageSpan]


class CallProbe(BaseModel):
    """A turn of a training row that calls a tool."""

    prompt: list[int]
    reply: list[int]
    # The trained model would write just that.
    is_sure: bool = False


class Manifest(BaseModel):
    # A file without it is of version 1. It comes first, so that it is checked first.
    format_version: int = 1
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
    # The models that wrote its training rows.
    teachers: list[str] = []
    # The parameters that were held in bitsandbytes' 4 bits.
    quantised: list[str]
    # The format of a base that is stored quantised. Older files do not say.
    base_stored_as: str | None = None
    # Where a row has images, these are of its text alone.
    probes: list[Probe]
    image_probes: list[ImageProbe] = []
    # How far rounding alone moves the probes of a mixture of experts, by sending tokens to other experts.
    routing_gap: float = 0.0
    call_probe: CallProbe | None = None
    versions: dict[str, str]
    # Only a result has one, and only when rows were held out.
    verdict: Verdict | None = None

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise InputError(f"A newer Tuneloft wrote this model's {FILE_NAME}. Update this one to use it.")
        return version

    @property
    def plain_precision(self) -> Precision:
        """For loading with plain transformers, which keeps no part in 32 bits."""
        return "bf16" if self.overflows_fp16 else self.precision

    def save(self, folder: Path) -> None:
        write_whole(folder / FILE_NAME, self.model_copy(update={"format_version": FORMAT_VERSION}))

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        return cls.model_validate_json((folder / FILE_NAME).read_bytes())


def inherited_adapter(recipe: Recipe, folder: JobFolder) -> Manifest | None:
    """An earlier adapter is a run's first weights. An earlier full run is its base model instead."""
    earlier = Manifest.load(folder.start) if recipe.start_from else None
    return earlier if earlier and earlier.method != "full" else None
