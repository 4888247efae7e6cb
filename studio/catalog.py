"""The short list of models that the wizard offers. Any other Hub id or folder works too."""

import re
from dataclasses import dataclass

from .hardware.device import Device
from .units import GIB

HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


@dataclass(frozen=True)
class Model:
    id: str
    name: str
    parameters: float
    about: str
    # The Hub asks each user to accept the licence before a download.
    gated: bool = False

    @property
    def download_bytes(self) -> int:
        """Every model here is published in 16 bits."""
        return int(2 * self.parameters)


SMALLEST = Model(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2 135M",
    135e6,
    "Trains in minutes without a GPU. Learns labels and formats.",
)
SMALL = Model(
    "Qwen/Qwen2.5-1.5B-Instruct", "Qwen2.5 1.5B", 1.54e9, "Quick on a small GPU, and knows many languages."
)
MEDIUM = Model(
    "Qwen/Qwen3-4B-Instruct-2507", "Qwen3 4B", 4.02e9, "A capable all-rounder for a mid-range GPU."
)

MODELS = (
    SMALLEST,
    Model(
        "meta-llama/Llama-3.2-1B-Instruct",
        "Llama 3.2 1B",
        1.24e9,
        "Small enough to run on a phone afterwards.",
        gated=True,
    ),
    SMALL,
    MEDIUM,
    Model("google/gemma-3-4b-it", "Gemma 3 4B", 4.3e9, "Writes well in many languages.", gated=True),
    Model(
        "meta-llama/Meta-Llama-3-8B-Instruct",
        "Llama 3 8B",
        8.03e9,
        "The usual yardstick, supported by nearly every tool.",
        gated=True,
    ),
    Model(
        "google/gemma-4-26B-A4B-it",
        "Gemma 4 26B-A4B",
        26e9,
        "A mixture of experts that uses 4B parameters for each token. Needs a large GPU.",
    ),
)


def suggest_model(device: Device) -> Model:
    """A model that trains comfortably on the device and needs no Hub account."""
    if device.kind == "cpu" or device.total_bytes < 3.5 * GIB:
        return SMALLEST
    return MEDIUM if device.total_bytes >= 11 * GIB else SMALL
