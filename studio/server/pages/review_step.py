"""The wizard's Review step: the audit and the plan, then Start, for one run or for a sweep."""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Request
from fastapi.responses import Response
from pydantic import Json

from ...data.audit import report
from ...errors import ConflictError, InputError, NotFoundError
from ...planning.cards import CARDS
from ...queue.waiting import register
from ...recipe import Recipe, RecipeError
from ...service import records, runs, sweeps
from ...store import history
from ...store.database import Store
from ...store.tables import PlanJob, Status
from ..dependencies import Count, TheStore
from . import recipe_form
from .data_step import fitted
from .drafts import Draft, TheDraft, editing, refuse, save_values
from .rendering import Posted, from_htmx, redirect, render
from .review_checks import GRAVE, MILD, PlannedRun, concerns_about, fingerprint, obstacle_to, step_at_fault
from .summary import keep_plan, start_plan

router = APIRouter()

FINDING_ROWS_SHOWN = 10
# The settings on offer, each with an example. A recipe file can vary any.
EXAMPLES = {
    "learning_rate": "1e-4, 3e-4, 1e-3",
    "lora_rank": "8, 32",
    "epochs": "1, 3",
    "batch_size": "8, 16",
    "lora_alpha": "16, 32",
    "lora_dropout": "0, 0.1",
    "weight_decay": "0, 0.01",
    "warmup": "0, 0.1",
    "schedule": "linear, cosine",
}
# 0,001 would be read as 0 and 1.
DECIMAL_COMMA = re.compile(r"(?<![\d.])0,\d+(?![\d.e])")


@router.get("/new/{draft_id}/review")
def review_step(
    request: Request,
    store: TheStore,
    draft: TheDraft,
    card: str = "",
    preview: str = "",
    changed: bool = False,
) -> Response:
    """A page that waits asks again with the `preview` that it began, so that a failed one is not retried."""
    if card and card not in CARDS:
        raise InputError("There is no estimate for that card. Choose one from the list.")
    if (dataset := draft.dataset(store)) and dataset.active:
        return render(request, "wizard/reading.html", draft=draft, dataset=dataset, step="review")
    before, draft = draft, fitted(store, draft)
    if any(text != before.values.get(name, "") for name, text in draft.values.items()):
        # The studio has only now made its proposals for this data, and the user has not seen them.
        return redirect(request, draft.address("data"))
    if fault := step_at_fault(store, draft):
        refuse(store, draft, fault[1], sent_back=fault[0])
        return redirect(request, draft.address(fault[0]))
    recipe = recipe_form.to_recipe(draft.values)
    page: dict[str, Any] = {"draft": draft, "dataset": dataset, "recipe": recipe, "changed": changed}
    try:
        job = _plan_job(store, recipe, card or None, preview)
    except InputError as error:
        return render(request, "wizard/review.html", job=None, error=str(error), **page)
    if not job.card and draft.plan != job.id:
        page["draft"] = keep_plan(store, draft, recipe, job)
    if job.prepared is None:
        return render(request, "wizard/review.html", job=job, error=job.error, **page)

    register.expect_run(store.home, job.id)
    with editing(store, draft) as current:
        current.reviewed = reviewed = fingerprint(job.recipe, job.dataset_ids, recipe.name)
    planned = PlannedRun.of(store, draft, recipe, job)
    return render(
        request,
        "wizard/review.html",
        job=job,
        reviewed=reviewed,
        grave=concerns_about(planned, GRAVE),
        notes=[*concerns_about(planned, MILD), *history.notes_of(store, job)],
        cards=CARDS,
        own_settings=_own_settings(draft, recipe),
        obstacle=None if job.card else obstacle_to(store, job.recipe, job.prepared.model.path),
        viewer=_row_viewer(store, job, 0, "dataset"),
        **page,
    )


def _own_settings(draft: Draft, recipe: Recipe) -> dict[str, Any]:
    """Those that are neither defaults nor the studio's proposals. The data and the model stand apart."""
    settings = recipe.model_dump(exclude={"model", "dataset", "cloned_from", "start_from", "version"})
    return {
        name: value
        for name, value in settings.items()
        if value != Recipe.model_fields[name].default
        and (name not in draft.proposed or draft.proposed[name] != draft.values.get(name))
    }


def _plan_job(store: Store, recipe: Recipe, card: str | None, awaited: str) -> PlanJob:
    """The one that the page waits for, unless the draft has changed in the meantime."""
    with suppress(NotFoundError):
        job = records.get(store, PlanJob, awaited)
        if job.active or fingerprint(job.recipe, job.dataset_ids, recipe.name) == _as_it_is_now(
            store, recipe
        ):
            return job
        card = job.card
    return start_plan(store, recipe, card)


def _as_it_is_now(store: Store, recipe: Recipe) -> str:
    resolved, *datasets = runs.resolve(store, recipe)
    ids = [dataset.id for dataset in datasets if dataset] + [entry.dataset for entry in resolved.mix]
    return fingerprint(resolved, ids, recipe.name)


def _as_reviewed(store: Store, draft: Draft, reviewed: str | None) -> Recipe | None:
    """The draft's recipe, if it is the one that was shown and can still start. Otherwise Review says why."""
    dataset = draft.dataset(store)
    if not (dataset and dataset.active) and step_at_fault(store, draft):
        return None
    try:
        recipe = recipe_form.to_recipe(draft.values)
        now = _as_it_is_now(store, recipe)
    except InputError:
        return None
    # A program may post without having asked for Review.
    shown = reviewed or draft.reviewed or now
    return recipe if shown == now and not obstacle_to(store, recipe) else None


@router.post("/new/{draft_id}/change")
def apply_fix(
    request: Request,
    store: TheStore,
    draft: TheDraft,
    changes: Annotated[Json[dict[str, Any]], Form()],
    card: Annotated[str, Form()] = "",
) -> Response:
    save_values(store, draft, recipe_form.to_form(changes), tuple(recipe_form.form_fields()))
    return redirect(request, draft.address("review") + (f"?card={card}" if card in CARDS else ""))


@router.post("/new/{draft_id}/start")
def start(
    request: Request, store: TheStore, draft: TheDraft, reviewed: Annotated[str, Form()] = ""
) -> Response:
    if (recipe := _as_reviewed(store, fitted(store, draft), reviewed)) is None:
        return redirect(request, draft.address("review?changed=true"))
    # The same draft with the same settings is the same run, however often Start is pressed.
    run = runs.start_run(store, recipe, draft.id + _as_it_is_now(store, recipe))
    if run.status in (Status.stopped, Status.failed):
        runs.resume_run(store, run.id)
    return redirect(request, f"/runs/{run.id}")


@router.get("/reviews/{preview_id}/findings/{key}")
def finding(request: Request, store: TheStore, preview_id: str, key: str, offset: Count = 0) -> Response:
    folder = store.folder(records.get(store, PlanJob, preview_id)).data
    rows = report.finding_rows(folder, key, offset, FINDING_ROWS_SHOWN + 1)
    return render(
        request,
        "wizard/_finding_rows.html",
        plan_id=preview_id,
        key=key,
        source=report.source_of(key),
        rows=rows[:FINDING_ROWS_SHOWN],
        more=offset + FINDING_ROWS_SHOWN if len(rows) > FINDING_ROWS_SHOWN else None,
    )


@router.get("/reviews/{preview_id}/row")
def row(
    request: Request, store: TheStore, preview_id: str, number: str, source: report.Source = "dataset"
) -> Response:
    digits = number.strip().replace(",", "")
    if not (digits.isdecimal() and len(digits) < 19):
        raise InputError("Give the row's number in digits, such as 12.")
    viewer = _row_viewer(store, records.get(store, PlanJob, preview_id), int(digits), source)
    return render(request, "wizard/_row.html", viewer=viewer)


def _row_viewer(store: Store, job: PlanJob, number: int, source: report.Source) -> dict[str, Any]:
    """The row with that number or the nearest after it, and its neighbours: numbering has gaps."""
    if job.prepared is None:
        raise ConflictError("This review has no audit yet. Reload the page.")
    folder = store.folder(job).data

    def at(position: int) -> report.RowView | None:
        return next(iter(report.view_rows(folder, position, 1)), None)

    if source != "dataset":
        rows = [None, report.view_row(folder, number, source), None]
    else:
        positions = range(job.prepared.audit.source_rows - 1)
        found = bisect_left(positions, number, key=lambda p: view.row if (view := at(p)) else number)
        rows = [at(found - 1), at(found), at(found + 1)]
    about = {"source": source, "source_title": report.source_title(source)}
    return {"plan_id": job.id, "task": job.prepared.audit.task, "rows": rows, **about}


@router.get("/new/{draft_id}/sweep")
def sweep_step(request: Request, draft: TheDraft, reviewed: str = "") -> Response:
    if recipe_form.problems_in(draft.values):
        return redirect(request, draft.address("review"))
    recipes, problems = _expand(draft)
    return render(
        request,
        "wizard/_sweep_feedback.html" if from_htmx(request) else "wizard/sweep.html",
        draft=draft,
        reviewed=reviewed or draft.reviewed or "",
        examples=EXAMPLES,
        varied=list(_grid(draft.grid)),
        recipes=recipes,
        problems=problems,
        most_runs=sweeps.MAX_RUNS,
    )


@router.post("/new/{draft_id}/sweep")
def change_grid(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    with editing(store, draft) as draft:
        draft.grid = {name: posted.get(name, "") for name in EXAMPLES}
    reviewed = posted.get("reviewed", "")
    if from_htmx(request):
        return sweep_step(request, draft, reviewed)
    if _as_reviewed(store, draft, reviewed) is None:
        return redirect(request, draft.address("review?changed=true"))
    if not (recipes := _expand(draft)[0]):
        return redirect(request, draft.address("sweep?" + urlencode({"reviewed": reviewed})))
    # The same draft with the same grid is the same sweep, however often Start is pressed.
    key = draft.id + hashlib.sha256(repr(recipes).encode()).hexdigest()
    sweep = sweeps.queue_sweep(store, recipes, list(_grid(draft.grid)), key)
    sweeps.resume_sweep(store, sweep.id)
    return redirect(request, f"/sweeps/{sweep.id}")


def _grid(typed: Mapping[str, str]) -> dict[str, list[str]]:
    return {name: values for name, text in typed.items() if (values := re.findall(r"[^\s,;]+", text))}


def _expand(draft: Draft) -> tuple[list[Recipe], dict[str, str]]:
    """The runs, or else the mistakes by field. Those of the whole grid are under `sweeps.GRID`."""
    if not (grid := _grid(draft.grid)):
        return [], {}
    recipe, problems = recipe_form.to_recipe(draft.values), {}
    for name, values in grid.items():
        if reason := sweeps.why_idle(recipe, name):
            problems[name] = f"{reason} Leave it empty."
        if DECIMAL_COMMA.search(draft.grid[name]):
            problems[name] = "Write decimals with a point, as in 0.001, and put a space after each comma."
        for value in values[: sweeps.MAX_RUNS]:
            if problem := recipe_form.problems_in(draft.values | {"max_steps": "", name: value}).get(name):
                problems.setdefault(name, f"{value[:40]}: {problem}")
    try:
        return ([] if problems else sweeps.expand(recipe, grid)), problems
    except RecipeError as error:
        return [], {sweeps.GRID: " ".join(error.problems.values())}
