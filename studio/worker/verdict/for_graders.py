"""What is done for the graders before training, while the table is at hand and a mistake is still cheap."""

import json
from pathlib import Path
from typing import Any

from ...data.records import Records
from ...data.table import TableFolder
from ...grading.graders import GradedPrompt, grade_answers
from ...planning.plan import Note
from ...protocol.verdict import Answer
from ...recipe import Recipe

# In a job's prepared folder.
COLUMNS = "held_out_columns.json"


def held_out_columns(recipe: Recipe, data: Path, table: Path) -> dict[int, dict[str, Any]]:
    """By row, for the user's functions. Every row has every column."""
    if not any(grader.code for grader in recipe.graders):
        return {}
    source = TableFolder(table)
    with (data / "held_out.jsonl").open("rb") as lines:
        rows = dict.fromkeys(json.loads(line)["row"] for line in lines)
    return {row: dict.fromkeys(source.table.columns) | (source.cells(row) or {}) for row in rows}


def kept_columns(data: Path) -> dict[int, dict[str, Any]]:
    file = data / COLUMNS
    return {int(row): cells for row, cells in json.loads(file.read_bytes()).items()} if file.exists() else {}


def prepare_graders(recipe: Recipe, data: Path, table: Path) -> list[Note]:
    """`table` has the held-out rows. Each grader is tried on a reference, so that a broken one shows now."""
    if columns := held_out_columns(recipe, data, table):
        (data / COLUMNS).write_text(json.dumps(columns), encoding="ascii")
    tried = [grader for grader in recipe.graders if not grader.is_built_in]
    if not tried or (question := _first_question(data, columns)) is None:
        return []
    answer = Answer(text=question.reference, stopped=True, score=0, loss=None)
    said = {one.name: grade_answers([question], [answer], [one], [[]]) for one in tried if question.reference}
    advice = "Training goes on, and the verdict will try again. Stop the run if you want to mend it first."
    return [
        Note(text=f"In a try on row {question.row:,}: {warnings[0]}\n{advice}", level="warning")
        for name, warnings in said.items()
        if name not in answer.graders
    ]


def _first_question(data: Path, columns: dict[int, dict[str, Any]]) -> GradedPrompt | None:
    if requests := Records(data / "held_out" / "requests").page(0, 1):
        return GradedPrompt.of_example(*requests[0], {})
    with (data / "held_out.jsonl").open("rb") as lines:
        for example in map(json.loads, lines):
            return GradedPrompt.of_example(example["row"], example, columns.get(example["row"], {}))
    return None
