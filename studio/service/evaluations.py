"""Grading a model's answers: a run's own, on another dataset, in each step of GRPO, and in a trial."""

import shutil
from collections.abc import Sequence
from typing import Any

from ..errors import ConflictError, InputError, NotFoundError
from ..files import as_text
from ..grading.catalog import check_recipe
from ..protocol.rewards import StepCompletions, read_completions
from ..queue import kinds
from ..recipe import Recipe
from ..store import history
from ..store.adapters import check_has_weights
from ..store.database import Store
from ..store.tables import Evaluation, Run, Status, Trial
from ..tasks import REWARDED_TASK, task_named
from . import records
from .answers import EVERY_ANSWER, AnswerFilter, AnswerPage, job_named, open_answers
from .datasets import add_dataset
from .removals import Removals
from .runs import enqueue_with_datasets, fill_folder, find_run, get_run, resolve
from .scores import scorings_of

MAX_TEXTS = 64


def samples_of(store: Store, run_id_or_name: str) -> list[dict[str, Any]]:
    """The newest sample answers, each with the step at which it was written."""
    with store.read() as session:
        events = history.events_of(session, find_run(session, run_id_or_name), "samples")
    return [{"step": event["step"], **sample} for event in events for sample in event["samples"]]


def answers_of(
    store: Store,
    run_or_scoring_id: str,
    offset: int = 0,
    limit: int = 50,
    wanted: AnswerFilter = EVERY_ANSWER,
) -> AnswerPage:
    """Base and tuned on each row, regressions first. There are none until there is a verdict."""
    if job_named(store, run_or_scoring_id)[1].verdict is None:
        return AnswerPage(total=0, answers=[])
    return open_answers(store, run_or_scoring_id).page(wanted, offset, limit)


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
        if earlier := records.under_way(session, Evaluation, **same, outside=None):
            return earlier
        evaluation = Evaluation.model_validate({**same, "dataset_name": dataset.name})
        enqueue_with_datasets(session, evaluation)
    return evaluation


def score_all(store: Store, runs: Sequence[Run], dataset_source: str) -> list[Evaluation]:
    """Those that have finished, and that have not answered all of that dataset yet."""
    if not (finished := [run for run in runs if run.status == Status.finished]):
        raise ConflictError("None of these runs has finished. Score them when one has.")
    for run in finished:
        check_has_weights(store, run, None)
    dataset = add_dataset(store, dataset_source)
    done = {id for id, job in scorings_of(store, runs).get(dataset.id, {}).items() if job.answers is None}
    return [start_evaluation(store, run.id, dataset.id) for run in finished if run.id not in done]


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
    if not recipe.graders:
        recipe = recipe.model_copy(update={"task": recipe.task or REWARDED_TASK})
    if not (recipe.graders or task_named(recipe.task).writes_answers):
        raise InputError(
            "Only GRPO has rewards to try. Set `task: grpo` and list some under `rewards`, or list `graders`."
        )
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
