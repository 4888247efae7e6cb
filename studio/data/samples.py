"""Datasets that ship with the studio. A recipe names one as `dataset: sample:NAME`."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import NotFoundError

PREFIX = "sample:"


@dataclass(frozen=True)
class Sample:
    name: str
    title: str
    description: str
    # For a set of prompts without answers: the built-in rewards to train it with.
    rewards: tuple[str, ...] = ()
    # Then it is a zip, and needs a model that sees.
    has_images: bool = False

    @property
    def address(self) -> str:
        return PREFIX + self.name

    @property
    def path(self) -> Path:
        return Path(__file__).with_name("samples") / f"{self.name}.{'zip' if self.has_images else 'csv'}"


SAMPLES = [
    Sample(
        "support-tickets",
        "Sort support tickets",
        "Short messages to an online shop, each answered with the team that should take it. "
        "A small model learns this in a few minutes without a GPU. Model-written and model-labelled.",
    ),
    Sample(
        "table-bookings",
        "Turn messages into JSON",
        "Messages to a restaurant, each answered with its intent, name, day and guests as JSON. It trains "
        "without a GPU. Five rows are wrong on purpose, for you to find. Model-written and model-labelled.",
    ),
    Sample(
        "play-2048",
        "Write a strategy for 2048",
        "Prompts that ask for a Python function to play the game. Each answer is scored by playing it. "
        "It needs a model that can write code, and a GPU. Model-written.",
        ("play_2048",),
    ),
    Sample(
        "matrix-product",
        "Write a fast matrix product",
        "Prompts that ask for matrix multiplication in pure Python. Each answer is checked and timed. "
        "It needs a model that can write code, and a GPU. Model-written.",
        ("matrix_product",),
    ),
    Sample(
        "parts",
        "Sort pictures of parts",
        "Coloured shapes, each answered with its bin, by a rule that no model knows beforehand. "
        "It trains without a GPU. Drawn and labelled by a script.",
        has_images=True,
    ),
]


def find_sample(address: str) -> Sample | None:
    """The sample that a recipe's `dataset` names, or None if it names something else."""
    if not address.startswith(PREFIX):
        return None
    for sample in SAMPLES:
        if sample.address == address:
            return sample
    raise NotFoundError(f"There is no {address}. Choose from: {', '.join(s.address for s in SAMPLES)}.")
