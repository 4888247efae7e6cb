"""Which rows of a run's tables are trained and held out: its own, the evaluation's and those mixed in."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..protocol.specs import Progress
from ..recipe import Recipe
from .audit.report import MIXED, Source
from .examples.images import NO_IMAGES, ONLY_SUPERVISED
from .examples.mapper import FIX_THE_ROWS, Mapper, nothing_usable
from .mixing import Draw, draw
from .split import Split, Survey


@dataclass(frozen=True)
class RowSelection:
    mappers: dict[Source, Mapper]
    survey: Survey
    split: Split
    held_out_share: float
    draws: dict[Source, Draw]
    has_images: bool
    has_reasoning: bool

    def taken_from(self, source: Source) -> set[int] | None:
        """None for all."""
        if source == "dataset":
            return self.split.taken
        return self.draws[source].rows if source in self.draws else None


def select_rows(
    recipe: Recipe, mappers: dict[Source, Mapper], inherited: Sequence[int], progress: Progress
) -> RowSelection:
    survey = Survey(mappers["dataset"], progress)
    if count := survey.skip_reasons[ONLY_SUPERVISED]:
        raise InputError(
            f"{count:,} of the rows have images, and {mappers['dataset'].task.upper()} cannot learn from "
            f"images. Set `task: sft`, or `image: {NO_IMAGES}` to train on the text alone."
        )
    if not survey.rows:
        raise nothing_usable(survey.skip_reasons, FIX_THE_ROWS)
    share = 0 if "evaluation" in mappers else recipe.holdout
    split = survey.split(recipe.model_copy(update={"holdout": share}), inherited)
    evaluation = Survey(mappers["evaluation"]) if _needs_survey_of_evaluation(mappers) else None
    draws = _draws(recipe, mappers, split, survey, evaluation, progress)
    has_images = bool(survey.images or (evaluation and evaluation.images))
    has_images |= any(one.has_images for one in draws.values())
    has_reasoning = survey.has_reasoning or any(one.has_reasoning for one in draws.values())
    return RowSelection(mappers, survey, split, share, draws, has_images, has_reasoning)


def _needs_survey_of_evaluation(mappers: dict[Source, Mapper]) -> bool:
    evaluation = mappers.get("evaluation")
    return evaluation is not None and (MIXED[0] in mappers or bool(evaluation.table.table.images))


def _draws(
    recipe: Recipe,
    mappers: dict[Source, Mapper],
    split: Split,
    own: Survey,
    evaluation: Survey | None,
    progress: Progress,
) -> dict[Source, Draw]:
    if not (mixed := [source for source in MIXED if source in mappers]):
        return {}
    held_out = set(evaluation.prompts) if evaluation else split.held_out
    images = (evaluation or own).images_with(held_out)
    own_rows = sum(split.prompts[prompt] for prompt in split.trained)
    return {
        source: draw(recipe, place, mappers[source], own_rows, held_out, images, progress)
        for place, source in enumerate(mixed)
    }
