"""Rewards tried on a few texts before any training."""

from typing import Any

from pydantic import BaseModel


class ScoredText(BaseModel):
    text: str
    # Before weighting. None where a function had no opinion.
    rewards: dict[str, float | None]
    reward: float
    # Why a reward gave what it did, where it says.
    reasons: dict[str, str] = {}


class TrialReport(BaseModel):
    # The source row whose prompt and columns the texts were scored against.
    row: int
    messages: list[dict[str, Any]]
    answer: str | None
    texts: list[ScoredText]
    # Such as that all samples scored the same.
    notes: list[str] = []
