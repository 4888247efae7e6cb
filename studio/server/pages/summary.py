"""The summary beside every step of the wizard: the run as it stands, its plan, and what it still lacks."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...errors import InputError, NotFoundError
from ...planning.plan import Plan
from ...recipe import Recipe
from ...service import datasets, records, runs
from ...store.database import Store
from ...store.tables import Dataset, PlanJob
from ..dependencies import TheStore
from . import recipe_form
from .drafts import Draft, TheDraft, editing
from .rendering import for_templates, render
from .review_checks import GRAVE, MILD, PlannedRun, concerns_about, fingerprint, obstacle_to, step_at_fault

router = APIRouter(prefix="/new")

_LACKING = {"source": "Add some data first.", "model": "Choose a model.", "rewards": "Set up the rewards."}


@dataclass
class Summary:
    dataset: Dataset | None
    recipe: Recipe | None = None
    job: PlanJob | None = None
    # What keeps it from starting, and the step that is the place to see to that.
    lack: str | None = None
    step: str = "review"
    warnings: int = 0
    # What Start sends along, once it is on offer.
    reviewed: str | None = None
    # By field, the value that the studio will use where the form is empty.
    automatic: dict[str, str] = field(default_factory=dict)

    @property
    def plan(self) -> Plan | None:
        return self.job.prepared.plan if self.job and self.job.prepared else None


@for_templates
def summary_of(store: Store, draft: Draft, with_failure: bool = False) -> Summary:
    """It starts nothing. A plan that failed counts as none, to be tried again, unless `with_failure`."""
    dataset = draft.dataset(store)
    if dataset and dataset.active:
        return Summary(dataset, lack="The data is being read.", step="data")
    if dataset and dataset.table and draft.mapped != dataset.id:
        return Summary(dataset, lack="See how the columns are read.", step="data")
    if fault := step_at_fault(store, draft):
        return Summary(dataset, lack=_in_brief(*fault), step=fault[0])
    recipe = recipe_form.to_recipe(draft.values)
    summary = Summary(dataset, recipe, _known_plan(store, draft, recipe))
    if (job := summary.job) and job.prepared:
        _judge(store, draft, recipe, job, summary)
    elif job and job.error and with_failure:
        summary.lack = job.error
    elif not (job and job.active):
        summary.job, summary.lack = None, _left_to_review(recipe)
    summary.automatic = recipe_form.automatic_values(recipe, job.prepared if job else None)
    if dataset:
        with store.read() as session:
            summary.automatic["name"] = runs.unused_name(session, runs.name_after(recipe.model, dataset.name))
    return summary


def _in_brief(step: str, problems: dict[str, str]) -> str:
    if step == "data":
        return "Say which columns go where."
    fields = recipe_form.form_fields()
    titles = ", ".join(f"“{fields[name].title if name in fields else name}”" for name in problems)
    return _LACKING.get(step) or f"Correct {titles}."


def _left_to_review(recipe: Recipe) -> str | None:
    """What is half typed is neither run nor read."""
    if recipe.trust_remote_code or not all(one.is_built_in for one in (*recipe.rewards, *recipe.graders)):
        return "This run has code or a judge of its own, so it is planned at Review."
    others = filter(None, [recipe.eval_dataset, *(entry.dataset for entry in recipe.mix)])
    if not all(map(datasets.LOOKS_LIKE_ID.fullmatch, others)):
        return "This run has more data to read, so it is planned at Review."
    return None


def _judge(store: Store, draft: Draft, recipe: Recipe, job: PlanJob, summary: Summary) -> None:
    planned = PlannedRun.of(store, draft, recipe, job)
    audit, plan = planned.audit, planned.plan
    levels = [one.level for one in (*concerns_about(planned, MILD), *plan.notes)]
    summary.warnings = [*levels, *(finding.level for finding in audit.findings)].count("warning")
    grave = (note.text for note in concerns_about(planned, GRAVE))
    summary.lack = plan.refusal.text if plan.refusal else obstacle_to(store, recipe) or next(grave, None)
    if recipe.cluster and not summary.lack:
        summary.lack = "Review asks the cluster whether it can take the run."
    if not summary.lack:
        summary.reviewed = fingerprint(job.recipe, job.dataset_ids, recipe.name)


def _settings_of(recipe: Recipe) -> str:
    return hashlib.sha256(recipe.model_dump_json(exclude={"name"}).encode()).hexdigest()


def _known_plan(store: Store, draft: Draft, recipe: Recipe) -> PlanJob | None:
    with suppress(NotFoundError):
        if draft.plan and draft.plan_for == _settings_of(recipe):
            return records.get(store, PlanJob, draft.plan)
    return None


def start_plan(store: Store, recipe: Recipe, card: str | None = None) -> PlanJob:
    """A recent one of the same recipe does, unless it was given up a moment ago."""
    job = runs.start_plan(store, recipe, card)
    return runs.start_plan(store, recipe, card, fresh=True) if job.stopping else job


def keep_plan(store: Store, draft: Draft, recipe: Recipe, job: PlanJob) -> Draft:
    """As the draft's own. The one for its earlier settings is stopped, since nobody waits for it."""
    with editing(store, draft) as current:
        earlier, current.plan, current.plan_for = current.plan, job.id, _settings_of(recipe)
    with suppress(NotFoundError):
        if earlier and earlier != job.id:
            records.stop(store, PlanJob, earlier)
    return current


@router.get("/{draft_id}/summary")
def show_summary(request: Request, store: TheStore, draft: TheDraft, at: str = "") -> Response:
    return render(request, "wizard/_summary.html", draft=draft, at=at, summary=summary_of(store, draft, True))


@router.post("/{draft_id}/summary")
def plan_and_show(request: Request, store: TheStore, draft: TheDraft, at: str = "") -> Response:
    summary = summary_of(store, draft)
    if summary.recipe and not summary.job and not summary.lack:
        try:
            draft = keep_plan(store, draft, summary.recipe, start_plan(store, summary.recipe))
            summary = summary_of(store, draft, True)
        except InputError as error:
            summary.lack = str(error)
    return render(request, "wizard/_summary.html", draft=draft, at=at, summary=summary)
