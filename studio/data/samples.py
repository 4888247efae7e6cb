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

    @property
    def address(self) -> str:
        return PREFIX + self.name

    @property
    def path(self) -> Path:
        return Path(__file__).with_name("samples") / f"{self.name}.csv"


SAMPLES = [
    Sample(
        "support-tickets",
        "Sort support tickets",
        "Short messages to an online shop, each answered with the team that should take it. "
        "A small model learns this in a few minutes without a GPU. Model-written and model-labelled.",
    )
]


def find_sample(address: str) -> Sample | None:
    """The sample that a recipe's `dataset` names, or None if it names something else."""
    if not address.startswith(PREFIX):
        return None
    for sample in SAMPLES:
        if sample.address == address:
            return sample
    raise NotFoundError(f"There is no {address}. Choose from: {', '.join(s.address for s in SAMPLES)}.")
