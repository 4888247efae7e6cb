"""Answers with their rewards: those of each step of a GRPO run, and those of a trial before training."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..errors import NotFoundError


class Completion(BaseModel):
    text: str
    tokens: int
    # False when it was cut off at the length limit.
    stopped: bool
    # Before weighting. None where a function had no opinion.
    rewards: dict[str, float | None]
    reward: float
    advantage: float


class SourcePrompt(BaseModel):
    # In the source file.
    row: int
    messages: list[dict[str, Any]]
    answer: str | None


class Group(SourcePrompt):
    completions: list[Completion]


class StepCompletions(BaseModel):
    step: int
    groups: list[Group]


def completions_file(job_folder: Path, step: int) -> Path:
    return job_folder / "completions" / f"{step}.json"


def read_completions(job_folder: Path, step: int) -> StepCompletions:
    """Every step up to the run's own has them. They are written before the step's metric."""
    try:
        return StepCompletions.model_validate_json(completions_file(job_folder, step).read_bytes())
    except FileNotFoundError:
        raise NotFoundError(f"No completions are kept for step {step}. Choose another step.") from None


class ScoredText(BaseModel):
    text: str
    # Before weighting. None where a function had no opinion.
    rewards: dict[str, float | None]
    reward: float
    # Why a reward gave what it did, where it says.
    reasons: dict[str, str] = {}


class TrialReport(SourcePrompt):
    texts: list[ScoredText]
    # Such as that all samples scored the same.
    notes: list[str] = []
    # The start of what the user's own rewards printed.
    printed: str = ""
