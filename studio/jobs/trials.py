"""Rewards at work: tried on a few texts before a run, and as they scored each step of one."""

from collections.abc import Sequence
from typing import Self

from ..completions import StepCompletions, read_completions
from ..errors import InputError, NotFoundError
from ..recipe import Recipe
from ..rewards.catalog import check_recipe
from ..store.database import Store
from ..store.tables import JobState, Trial
from ..trial import TrialReport
from . import records
from .runs import enqueue_with_datasets, fill_folder, get_run, resolve

MAX_TEXTS = 64


class TrialView(JobState):
    report: TrialReport | None

    @classmethod
    def of(cls, trial: Trial) -> Self:
        return cls.model_validate(trial)


def start_trial(store: Store, recipe: Recipe, texts: Sequence[str] = (), position: int = 0) -> Trial:
    """Score texts as answers to the usable row at `position`. Without any, the model writes them."""
    if len(texts) > MAX_TEXTS:
        raise InputError(f"Give at most {MAX_TEXTS} texts at a time.")
    recipe = recipe.model_copy(update={"task": recipe.task or "grpo"})
    if recipe.task != "grpo":
        raise InputError("Only GRPO has rewards to try. Set `task: grpo`, and list some under `rewards`.")
    check_recipe(recipe)
    recipe, dataset, _ = resolve(store, recipe.model_copy(update={"eval_dataset": None}))
    # A file name or a terminal can bring bytes that are not text.
    texts = [text.encode(errors="replace").decode() for text in texts]
    trial = Trial(recipe=recipe, dataset_id=dataset.id, texts=texts, position=position)
    if not texts:
        fill_folder(store, recipe, store.folder(trial))
    with store.write() as session:
        enqueue_with_datasets(session, trial)
    records.prune(store, Trial)
    return trial


def get_trial(store: Store, id: str) -> Trial:
    return records.get(store, Trial, id)


def stop_trial(store: Store, id: str) -> Trial:
    return records.stop(store, Trial, id)


def completions_of(store: Store, run_id_or_name: str, step: int | None = None) -> StepCompletions:
    """The newest step's by default."""
    run = get_run(store, run_id_or_name)
    if run.recipe.task != "grpo":
        raise NotFoundError(f"{run.name} is not a GRPO run, so it writes no completions.")
    if not run.step:
        raise NotFoundError(f"{run.name} has not made a step yet. Ask again when it has.")
    # A resumed run leaves the files of the steps that it went back over.
    if step is not None and not 1 <= step <= run.step:
        raise NotFoundError(f"{run.name} has no step {step}. Choose one from 1 to {run.step:,}.")
    return read_completions(store.folder(run).path, step or run.step)
