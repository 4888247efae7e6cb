"""A GRPO prompt as it is stored, and what the rewards give the model's answers to it."""

from collections.abc import Collection, Sequence
from typing import Any, Self

from pydantic import BaseModel

from ..data.records import Records
from ..rewards.scorer import Scorer


class Request(BaseModel):
    # In the source file.
    row: int
    messages: list[dict[str, Any]]
    answer: str | None
    columns: dict[str, Any]

    @classmethod
    def read(cls, records: Records, place: int) -> Self:
        [(row, record)] = records.page(place, 1)
        return cls(row=row, **record)


def text_of(tokenizer: Any, ids: Sequence[int], stop_ids: Collection[int] = ()) -> str:
    """Special tokens stay, but for the one that ends it: they may be what the run teaches."""
    written = ids[:-1] if ids and ids[-1] in stop_ids else ids
    return str(tokenizer.backend_tokenizer.decode(written, skip_special_tokens=False)).strip()


def score_answers(
    scorer: Scorer, requests: Sequence[Request], texts: list[str], ids: list[list[int]], seed: int
) -> list[dict[str, float | None]]:
    """For each answer, every reward's score by name."""
    names = dict.fromkeys(name for request in requests for name in request.columns)
    columns = {name: [request.columns.get(name) for request in requests] for name in names}
    columns["answer"] = [request.answer for request in requests]
    scores = scorer.score([request.messages for request in requests], texts, ids, columns, seed)
    return [dict(zip(scores, values, strict=True)) for values in zip(*scores.values(), strict=True)]
