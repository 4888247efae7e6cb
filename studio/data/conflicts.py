"""Finds rows of a prepared folder that ask the same and teach different things."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..protocol.suspects import Conflict, GivenAnswer
from ..tasks.base import Task
from .tokens.origins import Origins

MOST_CONFLICTS, MOST_ANSWERS, MOST_ROWS = 200, 10, 10


def find_conflicts(data: Path, task: Task) -> tuple[int, list[Conflict]]:
    """How many there are, and those with the most rows."""
    if not task.has_prompts:
        return 0, []
    train, held_out = Origins(data / "train"), Origins(data / "held_out")
    table = np.concatenate([train.table, held_out.table])
    places = np.flatnonzero(table["own"])[:: task.rows_per_example]
    asked, taught = _lessons(table, places, task)
    lessons = np.unique(np.stack([asked, taught], axis=1), axis=0)
    keys, variants = np.unique(lessons[:, 0], return_counts=True)
    is_disputed = np.isin(asked, keys[variants > 1])
    places, asked, taught = places[is_disputed], asked[is_disputed], taught[is_disputed]
    keys, firsts, sizes = np.unique(asked, return_index=True, return_counts=True)

    def excerpts(place: int) -> tuple[str, str]:
        split = len(train.table)
        return train.excerpts(place) if place < split else held_out.excerpts(place - split)

    conflicts = []
    for key in keys[np.lexsort((table["row"][places[firsts]], -sizes))[:MOST_CONFLICTS]]:
        members, answers = places[asked == key], taught[asked == key]
        kinds, starts, counts = np.unique(answers, return_index=True, return_counts=True)
        given = [
            GivenAnswer(
                text=excerpts(members[starts[kind]])[1],
                good=table["good"][members[starts[kind]]] if task.example_kind == "feedback" else None,
                count=counts[kind],
                rows=table["row"][members[answers == kinds[kind]][:MOST_ROWS]].tolist(),
            )
            for kind in np.lexsort((starts, -counts))[:MOST_ANSWERS]
        ]
        conflicts.append(Conflict(prompt=excerpts(members[0])[0], count=len(kinds), answers=given))
    return len(keys), conflicts


def _lessons(table: NDArray[Any], places: NDArray[Any], task: Task) -> tuple[NDArray[Any], NDArray[Any]]:
    """Keys for what each example asks, and for what it teaches of that."""
    prompt, answer = table["prompt"][places], table["answer"][places]
    # Thumbs and pairs often judge several answers to one prompt. Only opposite judgements conflict.
    if task.example_kind == "feedback":
        return prompt + answer, table["good"][places].astype(np.uint64)
    if task.example_kind == "preference":
        return prompt + answer + table["answer"][places + 1], answer
    return prompt, answer
