"""Which of the rows that a run is scored on it has been trained on."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...data.examples.mapper import Example, Mapper
from ...data.examples.mapping import Mapping
from ...data.split import prompt_key, trained_prompts
from ...data.table import TableFolder
from ...errors import InputError
from ...protocol.specs import TrainedRows
from ...recipe import Recipe


def seen_warning(count: int, total: int | None = None) -> str:
    rows = f"{count:,} of these {total:,} rows" if total else f"{count:,} of these rows"
    return (
        f"The run was trained on the prompts of {rows}, so the scores flatter it. "
        "Use rows that it has not seen."
    )


def doubts_about(table: Path, recipe: Recipe, trained_on: Sequence[TrainedRows]) -> list[str]:
    scored, trained = _prompts(table, recipe), list(map(_trained_prompts, trained_on))
    if seen := {key for key in scored if any(key in prompts for prompts in trained if prompts)}:
        return [seen_warning(sum(scored[key] for key in seen), scored.total())]
    if None in trained:
        return [
            "A dataset or an earlier run behind this one has been deleted or cannot be read, so these rows "
            "were not checked against it. If they were trained on, the scores flatter the run."
        ]
    return []


def _trained_prompts(rows: TrainedRows) -> set[int] | None:
    if rows.table is None:
        return None
    try:
        return trained_prompts(rows, TableFolder(rows.table))
    except InputError:
        return None


def _prompts(table: Path, recipe: Recipe) -> Counter[int]:
    mapper = Mapper(TableFolder(table), Mapping.from_recipe(recipe))
    return Counter(prompt_key(item) for item in mapper if isinstance(item, Example))
