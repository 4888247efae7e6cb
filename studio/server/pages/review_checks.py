"""All that Review can know before Start, beside the audit and the plan.

A mistake sends the user back to its step. An obstacle takes the place of Start. A concern is said above the
plan: to add one, write a function and list it in `GRAVE` or `MILD`.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from math import ceil
from pathlib import Path

from ...data.audit.report import Audit
from ...data.examples.mapper import Example
from ...errors import ConflictError, InputError
from ...extras import how_to_install
from ...grading import game_2048, matrix_product
from ...grading.catalog import BUILT_INS
from ...models.hub_address import hub_address
from ...planning.plan import Note, Plan
from ...protocol.verdict import FEWEST_ROWS
from ...queue.clusters.attendant import cluster_obstacle
from ...recipe import Recipe, RecipeError
from ...recipe.chat_templates import template_text
from ...service import datasets, records, runs
from ...store.database import Store
from ...store.tables import Dataset, PlanJob, Status, Trial
from ...tasks import TASKS
from . import recipe_form, reward_form
from .datasets import open_table
from .drafts import Draft
from .model_search import lack_of_sight
from .proposals import preview_of
from .rewards_step import is_outdated, latest_trial
from .wording import amount

ROWS_LOOKED_AT = 200
# Times the usual learning rate, either way. A sweep's usual range stays within it.
FAR_FROM_USUAL = 100
LARGEST_HOLDOUT = 0.5
# By reward: the function that it looks for in an answer.
FUNCTIONS = {"play_2048": game_2048.FUNCTION, "matrix_product": matrix_product.FUNCTION}


def fingerprint(resolved: Recipe, dataset_ids: Iterable[str], name: str | None) -> str:
    """A plan serves a recipe under any name. The ids change with the file behind a path."""
    settings = resolved.model_copy(update={"name": name}).model_dump_json()
    return hashlib.sha256(" ".join([settings, *dataset_ids]).encode()).hexdigest()


def mistakes_in(store: Store, draft: Draft) -> dict[str, str]:
    """By field: what is mistyped, and what the draft names that is no longer there."""
    problems = recipe_form.problems_in(draft.values)
    if blind := lack_of_sight(store, draft):
        problems["model"] = blind
    if datasets.LOOKS_LIKE_ID.fullmatch(chosen := draft.values.get("eval_dataset", "")) and all(
        chosen != dataset.id for dataset in datasets.list_datasets(store)
    ):
        problems["eval_dataset"] = "That dataset was deleted, or could not be read. Choose another, or None."
    try:
        hub_address(chosen, of_dataset=True)
    except InputError as error:
        problems["eval_dataset"] = str(error)
    try:
        if (template := draft.values.get("chat_template", "")).strip():
            template_text(template)
    except RecipeError as error:
        # The form lists the names beside the field.
        problems["chat_template"] = re.sub(r"one of: .*", "a known name.", error.problems["chat_template"])
    try:
        if earlier := draft.values.get("start_from"):
            runs.starting_point(store, earlier)
    except ConflictError as error:
        problems["start_from"] = str(error)
    except InputError:
        problems["start_from"] = "The run that this one was to go on from has been deleted."
    return problems


def step_at_fault(store: Store, draft: Draft) -> tuple[str, dict[str, str]] | None:
    """The first step with mistakes, and those by field. The dataset's own page says what became of it."""
    dataset = draft.dataset(store)
    if dataset is None or dataset.table is None:
        return "source", {}
    if (preview := preview_of(open_table(store, dataset), draft.values)).error:
        return "data", {preview.error_field or "dataset": preview.error}
    problems = mistakes_in(store, draft)
    if of_model := {name: text for name, text in problems.items() if name in recipe_form.MODEL_STEP}:
        return "model", of_model
    if "rewards" in draft.steps and (wrong := reward_form.problems_in(reward_form.entries_in(draft.values))):
        return "rewards", {"rewards": " ".join(wrong.values())}
    if wrong := reward_form.problems_in(reward_form.entries_in(draft.values, "graders"), "graders"):
        return "graders", {"graders": " ".join(wrong.values())}
    return ("settings", problems) if problems else None


def obstacle_to(store: Store, recipe: Recipe, model: Path | None = None) -> str | None:
    """What keeps a run from starting, but not from being planned.

    With the folder of the plan's model, the cluster is asked too, which can take seconds.
    """
    try:
        runs.check_machine(store, recipe)
    except RecipeError as error:
        return " ".join(error.problems.values())
    except InputError as error:
        return str(error)
    return cluster_obstacle(recipe.cluster, store.home.jobs, model) if recipe.cluster and model else None


@dataclass(frozen=True)
class PlannedRun:
    store: Store
    draft: Draft
    recipe: Recipe
    dataset_ids: list[str]
    audit: Audit
    plan: Plan
    # The latest trial of these very rewards.
    trial: Trial | None

    @classmethod
    def of(cls, store: Store, draft: Draft, recipe: Recipe, job: PlanJob) -> "PlannedRun":
        assert job.prepared
        trial = latest_trial(store, draft) if recipe.rewards and not is_outdated(draft) else None
        return cls(store, draft, recipe, job.dataset_ids, job.prepared.audit, job.prepared.plan, trial)

    @cached_property
    def first_examples(self) -> list[Example]:
        table = open_table(self.store, records.get(self.store, Dataset, self.dataset_ids[0]))
        return preview_of(table, self.draft.values, ROWS_LOOKED_AT).examples


def _warning(text: str, **fix: object) -> Note:
    return Note(text=text, level="warning", fix=fix or None)


def _no_learning_rate(run: PlannedRun) -> Iterator[Note]:
    if run.recipe.learning_rate == 0:
        yield _warning("The learning rate is 0, so the model will not change at all.", learning_rate=None)


def _failed_trial(run: PlannedRun) -> Iterator[Note]:
    if run.trial and run.trial.status == Status.failed:
        yield _warning(
            "The last try of these rewards failed, and training is likely to fail in the same way. "
            f"Mend that at the Rewards step, and try them again.\n{run.trial.error}"
        )


def _answers_in(run: PlannedRun) -> Iterator[tuple[str, list[str]]]:
    """For each reward that compares with the rows' answers, those of the first rows."""
    comparing = [
        one.name for one in run.recipe.rewards if one.is_built_in and BUILT_INS[one.name].needs_answer
    ]
    if comparing:
        answers = [
            str(answer) for one in run.first_examples if (answer := one.data.get("answer")) is not None
        ]
        yield from ((name, answers) for name in comparing)


def _nothing_to_compare_with(run: PlannedRun) -> Iterator[Note]:
    advice = (
        "Name the column that holds it in the answer template, at the Data step, or choose another reward."
    )
    for name, answers in _answers_in(run):
        compares = f"The reward {name} compares with each row's answer"
        if not answers:
            yield _warning(f"{compares}, and the first rows have none. {advice}")
        elif (
            name == "correct_number" and sum(any(map(str.isdigit, one)) for one in answers) < len(answers) / 2
        ):
            yield _warning(f'{compares}, and most hold no number. The first is "{answers[0][:60]}". {advice}')


def _code_not_asked_for(run: PlannedRun) -> Iterator[Note]:
    for reward in run.recipe.rewards:
        function = FUNCTIONS.get(reward.name) if reward.is_built_in else None
        if function and not any(function in str(one.data["messages"]) for one in run.first_examples):
            yield _warning(
                f"The reward {reward.name} runs a function called {function} from each answer, and the first "
                "prompts ask for none. Choose another reward, or another task at the Data step."
            )


def _rows_without_answers(run: PlannedRun) -> Iterator[Note]:
    if count := run.audit.rows_without_answers:
        for name, answers in _answers_in(run):
            if answers:
                yield _warning(f"The reward {name} has no answer to compare with in {amount(count, 'row')}.")


def _odd_learning_rate(run: PlannedRun) -> Iterator[Note]:
    rate, usual = run.recipe.learning_rate, run.plan.learning.usual_learning_rate
    if rate and not usual / FAR_FROM_USUAL < rate < usual * FAR_FROM_USUAL:
        outcome = "is likely to be ruined" if rate > usual else "will hardly change"
        text = f"The learning rate is {rate:g}, where {usual:.2g} is usual, so the model {outcome}."
        yield _warning(text, learning_rate=None)


def _too_few_for_a_verdict(run: PlannedRun) -> Iterator[Note]:
    recipe, held = run.recipe, run.audit.held_out_rows
    if held >= FEWEST_ROWS:
        return
    if not (recipe.holdout or recipe.eval_dataset):
        yield Note(text="No rows are held out, so the run will end without a verdict.")
        return
    outcome = "the verdict will be that there are too few to tell" if held else "there will be no verdict"
    text = f"A verdict needs {FEWEST_ROWS} held-out rows and this run has {held}, so {outcome}."
    share = ceil(100 * FEWEST_ROWS / (run.audit.train_rows + held)) / 100
    if recipe.eval_dataset:
        yield _warning(f"{text} Choose a larger evaluation dataset.")
    elif recipe.holdout < share <= LARGEST_HOLDOUT:
        yield _warning(f"{text} Hold out more, or choose an evaluation dataset.", holdout=share)
    else:
        yield _warning(f"{text} Add rows with other prompts, or choose an evaluation dataset.")


def _nothing_to_rank_by(run: PlannedRun) -> Iterator[Note]:
    if TASKS[run.audit.task].writes_answers and run.recipe.verdict_answers == 0:
        text = "Rewards need answers, and none are written for the verdict, so it will say nothing."
        yield _warning(text, verdict_answers=None)


def _missing_tracker(run: PlannedRun) -> Iterator[Note]:
    for name in ("tensorboard", "wandb"):
        # A cluster's nodes have packages of their own.
        if getattr(run.recipe, name) and not run.recipe.cluster and find_spec(name) is None:
            title = recipe_form.form_fields()[name].title
            text = f"{title} is not installed, so it will get nothing. {how_to_install(name)}"
            yield _warning(text, **{name: False})


def _doubtful_source(run: PlannedRun) -> Iterator[Note]:
    chosen = (records.get(run.store, Dataset, id) for id in run.dataset_ids)
    yield from (_warning(dataset.caveat) for dataset in chosen if dataset.caveat)


def _name_in_use(run: PlannedRun) -> Iterator[Note]:
    if any(other.name == run.recipe.name for other in runs.list_runs(run.store)):
        yield Note(text=f"A run is already called {run.recipe.name}. Lists will tell the two apart by id.")


Concern = Callable[[PlannedRun], Iterable[Note]]
# With one of these, the run is likely to fail or to learn nothing.
GRAVE: tuple[Concern, ...] = (_no_learning_rate, _failed_trial, _nothing_to_compare_with, _code_not_asked_for)
MILD: tuple[Concern, ...] = (
    *(_odd_learning_rate, _rows_without_answers, _too_few_for_a_verdict, _nothing_to_rank_by),
    *(_doubtful_source, _missing_tracker, _name_in_use),
)


def concerns_about(run: PlannedRun, checks: Iterable[Concern]) -> list[Note]:
    return [note for check in checks for note in check(run)]
