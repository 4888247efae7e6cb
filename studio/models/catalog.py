"""The short list of models that the wizard offers. Any other Hub id or folder works too."""

import re
from dataclasses import dataclass

from ..hardware.device import Device
from ..units import GIB

HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


@dataclass(frozen=True)
class SuggestedModel:
    id: str
    name: str
    parameters: float
    about: str
    # The Hub asks each user to accept the licence before a download.
    gated: bool = False
    # Of a model that is not published in 16 bits.
    stored_bytes: int | None = None
    # Its chat template has a place for tools, and it has a vision tower.
    takes_tools: bool = True
    takes_images: bool = False

    @property
    def download_bytes(self) -> int:
        return self.stored_bytes or int(2 * self.parameters)


SMALLEST = SuggestedModel(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2 135M",
    135e6,
    "Trains in minutes without a GPU. Learns labels and formats.",
    takes_tools=False,
)
SMALLEST_THAT_SEES = SuggestedModel(
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "SmolVLM 256M",
    256e6,
    "Learns from images without a GPU.",
    takes_tools=False,
    takes_images=True,
)
# Cards before Ampere cannot run Qwen3.5 on the tuned path, and can run these two.
SMALL = SuggestedModel(
    "Qwen/Qwen2.5-1.5B-Instruct", "Qwen2.5 1.5B", 1.54e9, "Quick on a small GPU, however old."
)
MEDIUM = SuggestedModel(
    "Qwen/Qwen3-4B-Instruct-2507", "Qwen3 4B", 4.02e9, "A capable all-rounder that is quick on a T4 too."
)
# By the GiB from which a card trains each comfortably without 4 bits, which Qwen3.5 takes badly.
_QWEN_3_5 = {
    3.5: SuggestedModel(
        "Qwen/Qwen3.5-0.8B",
        "Qwen3.5 0.8B",
        0.853e9,
        "Small enough to run on a phone afterwards.",
        takes_images=True,
    ),
    7.5: SuggestedModel(
        "Qwen/Qwen3.5-2B",
        "Qwen3.5 2B",
        2.21e9,
        "Quick on a small GPU, and knows many languages.",
        takes_images=True,
    ),
    14.5: SuggestedModel(
        "Qwen/Qwen3.5-4B",
        "Qwen3.5 4B",
        4.54e9,
        "A capable all-rounder for a mid-range GPU.",
        takes_images=True,
    ),
    31: SuggestedModel(
        "Qwen/Qwen3.5-9B", "Qwen3.5 9B", 9.41e9, "Knows and reasons more, for a large GPU.", takes_images=True
    ),
}
_OTHERS = (
    SuggestedModel(
        "google/gemma-4-E2B-it",
        "Gemma 4 E2B",
        5.1e9,
        "Writes well in many languages, and computes as little as a 2B model.",
        takes_images=True,
    ),
    SuggestedModel(
        "meta-llama/Meta-Llama-3-8B-Instruct",
        "Llama 3 8B",
        8.03e9,
        "The usual yardstick, supported by nearly every tool.",
        gated=True,
        takes_tools=False,
    ),
    SuggestedModel(
        "openai/gpt-oss-20b",
        "gpt-oss 20B",
        20.9e9,
        "A mixture of experts that reasons before it answers. Needs 16 GB.",
        stored_bytes=13_761_264_768,
    ),
    SuggestedModel(
        "google/gemma-4-26B-A4B-it",
        "Gemma 4 26B-A4B",
        25.8e9,
        "A mixture of experts that uses 4B parameters for each token. Needs 24 GB.",
        takes_images=True,
    ),
)
MODELS = tuple(
    sorted(
        (SMALLEST, SMALLEST_THAT_SEES, SMALL, MEDIUM, *_QWEN_3_5.values(), *_OTHERS),
        key=lambda one: one.parameters,
    )
)


def suggest_model(device: Device) -> SuggestedModel:
    """A model that trains comfortably on the device and needs no Hub account."""
    fitting = [model for gib, model in _QWEN_3_5.items() if device.total_bytes >= gib * GIB]
    if device.kind == "cpu" or not fitting:
        return SMALLEST
    if device.capability and device.capability < (8, 0):
        return MEDIUM if device.total_bytes >= 11 * GIB else SMALL
    return fitting[-1]


def suggest_model_that_sees(device: Device) -> SuggestedModel:
    return usual if (usual := suggest_model(device)).takes_images else SMALLEST_THAT_SEES
