"""The rows that `mix` adds to training. They are never held out, and never repeated to fill a share."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..protocol.specs import Progress
from ..recipe import Recipe
from .audit.report import MIXED, Source
from .examples.mapper import FIX_THE_ROWS, Mapper, nothing_usable
from .examples.mapping import Mapping
from .split import Survey, random_rank
from .table import TableFolder


@dataclass(frozen=True)
class Draw:
    rows: set[int]
    note: str
    has_reasoning: bool
    has_images: bool = False


def mixed_mappers(recipe: Recipe, tables: Sequence[Path], task: str) -> dict[Source, Mapper]:
    mappers = {}
    for place, (entry, table) in enumerate(zip(recipe.mix, tables, strict=False)):
        templates = entry.model_dump(include={"system", "prompt", "answer", "image"})
        mapping = Mapping.model_validate({**templates, "task": task, "train_on": recipe.train_on})
        try:
            mappers[MIXED[place]] = Mapper(TableFolder(table), mapping)
        except InputError as error:
            raise InputError(f"In mixed dataset {place + 1}: {error}") from None
    return mappers


def draw(
    recipe: Recipe,
    place: int,
    mapper: Mapper,
    own_rows: int,
    held_out: Container[int],
    held_out_images: Iterable[str],
    progress: Progress,
) -> Draw:
    """For one entry. `own_rows` counts the main dataset's training rows."""
    survey, name = Survey(mapper, progress), f"Mixed dataset {place + 1}"
    if not survey.rows:
        raise InputError(f"In {name.lower()}: {nothing_usable(survey.skip_reasons, FIX_THE_ROWS)}")
    share = recipe.mix[place].share
    wanted = max(1, round(own_rows * share / (1 - sum(entry.share for entry in recipe.mix))))
    showing = survey.showing(held_out_images)
    free = [row for row, prompt in survey if prompt not in held_out and prompt not in showing]
    rows = set(sorted(free, key=lambda row: random_rank(recipe.seed, row))[:wanted])

    note = f"{name} adds {len(rows):,} of its {len(survey.rows):,} usable rows to {own_rows:,} of your own."
    if len(rows) < wanted:
        note += f" A share of {share:g} would take {wanted:,}, and no row is repeated."
    if leaking := len(survey.rows) - len(free):
        note += (
            f" It has {leaking:,} with a held-out prompt{' or image' * bool(showing)}, which are left out."
        )
    return Draw(rows, note, survey.has_reasoning, bool(survey.images))
