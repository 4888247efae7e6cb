"""A GRPO prompt as it is stored, and what the rewards give the model's answers to it."""

from collections.abc import Sequence
from typing import Any, Self

from ...data.records import Records
from ...grading.graders import GradedPrompt, score_texts
from ...grading.scorer import Scorer
from ...protocol.rewards import SourcePrompt


class StoredPrompt(SourcePrompt):
    columns: dict[str, Any]

    @classmethod
    def read(cls, records: Records, place: int) -> Self:
        [(row, record)] = records.page(place, 1)
        return cls(row=row, **record)


def score_answers(
    scorer: Scorer, requests: Sequence[StoredPrompt], texts: list[str], ids: list[list[int]], seed: int
) -> list[dict[str, float | None]]:
    """For each answer, every reward's score by name."""
    prompts = [GradedPrompt(one.row, one.messages, one.answer or "", columns=one.columns) for one in requests]
    scored = score_texts(scorer, prompts, texts, ids, seed)
    return [{name: score.value for name, score in scores.items()} for scores in scored]
