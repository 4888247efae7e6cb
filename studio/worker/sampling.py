"""GRPO's own sampler: the model in training writes a step's answers, as many at a time as fit."""

import gc
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..errors import TuneloftError
from ..planning.costs import SAMPLING_TOKENS
from ..planning.plan import Note
from .engine import DTYPES
from .generation import Generator, Sampling
from .reporting import tell

if TYPE_CHECKING:
    from .trainers.stepwise import Course

# From prompts and a seed to the answers' ids and, if another copy of the model wrote them, its scores.
Sampler = Callable[[list[list[int]], int], tuple[list[list[int]], list[list[float]]]]


def builtin_sampler(course: "Course", model: Any, stop_ids: Collection[int]) -> Sampler:
    recipe, say = course.recipe, partial(tell, course.folder)
    dtype = DTYPES[course.prepared.plan.execution.precision]
    generator = Generator(model, dtype, stop_ids, tell=lambda text: say(Note(text=text)))
    most_rows = max(1, SAMPLING_TOKENS // (int(course.steps.lengths.max())))

    def sample(prompts: list[list[int]], seed: int) -> tuple[list[list[int]], list[list[float]]]:
        nonlocal most_rows
        answers: list[list[int]] = []
        while batch := prompts[len(answers) :][:most_rows]:
            sampling = Sampling(recipe.temperature, seed=seed + len(answers))
            try:
                answers += generator.write(batch, recipe.max_completion_length, sampling)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise TuneloftError(
                        "Out of memory while writing one answer. Clone the run with a lower "
                        "max_completion_length or token_budget, or with QLoRA."
                    ) from None
            most_rows = len(batch) // 2
            gc.collect()
            torch.cuda.empty_cache()
            say(Note(text=f"Out of memory: going on with {most_rows} answers at a time."))
        return answers, []

    return sample
