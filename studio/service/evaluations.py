"""Grading a model's answers: a run's own, on another dataset, in each step of GRPO, and in a trial."""

import shutil
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from ..errors import InputError, NotFoundError
from ..files import as_text
from ..grading.catalog import check_recipe
from ..protocol.rewards import StepCompletions, read_completions
from ..protocol.verdict import AnsweredRow, answered_rows
from ..queue import kinds
from ..recipe import Recipe
from ..store import history
from ..store.adapters import check_has_weights
from ..store.database import Store
from ..store.tables import Evaluation, Trial
from ..tasks import REWARDED_TASK, task_named
from . import records
from .datasets import add_dataset
from .removals import Removals
from .runs import enqueue_with_datasets, fill_folder, find_run, get_run, resolve

MAX_TEXTS = 64


def samples_of(store: Store, run_id_or_name: str) -> list[dict[str, Any]]:
    """The newest sample answers, each with the step at which it was written."""
    with store.read() as session:
        events = history.events_of(session, find_run(session, run_id_or_name), "samples")
    return [{"step": event["step"], **sample} for event in events for sample in event["samples"]]


class AnswerPage(BaseModel):
    total: int
    answers: list[AnsweredRow]


def answers_of(store: Store, run_or_scoring_id: str, offset: int = 0, limit: int = 50) -> AnswerPage:
    """Base and tuned on each row, regressions first."""
    with store.read() as session:
        job = session.get(Evaluation, run_or_scoring_id) or find_run(session, run_or_scoring_id)
    total = job.verdict.answered if job.verdict else 0
    rows = answered_rows(store.folder(job).path, offset, limit) if offset < total else []
    if limit and offset < total and not rows:
        raise NotFoundError("The answers are gone from the job's folder. Score the run again.")
    return AnswerPage(total=total, answers=rows)


def start_evaluation(
    store: Store,
    run_id_or_name: str,
    dataset_source: str,
    answers: int | None = None,
    checkpoint: int | None = None,
    config: str | None = None,
    split: str | None = None,
) -> Evaluation:
    """The same evaluation, if it is still under way, is given back."""
    run = get_run(store, run_id_or_name)
    check_has_weights(store, run, checkpoint)
    dataset = add_dataset(store, dataset_source, config, split)
    if (config or split) and not dataset.from_hub:
        raise InputError(f"{dataset.name} is a file, so it has no config or split. Leave those out.")
    same = {"run_id": run.id, "dataset_id": dataset.id, "answers": answers, "checkpoint": checkpoint}
    with store.write() as session:
        find_run(session, run.id)
        if earlier := records.under_way(session, Evaluation, **same):
            return earlier
        evaluation = Evaluation.model_validate({**same, "dataset_name": dataset.name})
        enqueue_with_datasets(session, evaluation)
    return evaluation


def delete_evaluation(store: Store, id: str) -> None:
    with store.write() as session:
        evaluation = kinds.find(session, Evaluation, id)
        Removals(store, session).of_evaluation(evaluation).check()
        records.forget(session, evaluation)
    shutil.rmtree(store.folder(evaluation).path, ignore_errors=True)


def start_trial(store: Store, recipe: Recipe, texts: Sequence[str] = (), position: int = 0) -> Trial:
    """Grade texts as answers to the usable row at `position`. Without any, the model writes them."""
    if len(texts) > MAX_TEXTS:
        raise InputError(f"Give at most {MAX_TEXTS} texts at a time.")
    recipe = recipe.model_copy(update={"task": recipe.task or REWARDED_TASK})
    if not task_named(recipe.task).writes_answers:
        raise InputError("Only GRPO has rewards to try. Set `task: grpo`, and list some under `rewards`.")
    check_recipe(recipe)
    recipe, dataset, _ = resolve(store, recipe.model_copy(update={"eval_dataset": None}))
    # A file name or a terminal can bring bytes that are not text.
    texts = [as_text(text) for text in texts]
    trial = Trial(recipe=recipe, dataset_id=dataset.id, texts=texts, position=position)
    if not texts:
        fill_folder(store, recipe, store.folder(trial))
    with store.write() as session:
        enqueue_with_datasets(session, trial)
    records.prune(store, Trial)
    return trial


def completions_of(store: Store, run_id_or_name: str, step: int | None = None) -> StepCompletions:
    """The newest step's by default."""
    run = get_run(store, run_id_or_name)
    if not task_named(run.recipe.task).writes_answers:
        raise NotFoundError(f"{run.name} is not a GRPO run, so it writes no completions.")
    if not run.step:
        raise NotFoundError(f"{run.name} has not made a step yet. Ask again when it has.")
    # A resumed run leaves the files of the steps that it went back over.
    if step is not None and not 1 <= step <= run.step:
        raise NotFoundError(f"{run.name} has no step {step}. Choose one from 1 to {run.step:,}.")
    return read_completions(store.folder(run).path, step or run.step)
