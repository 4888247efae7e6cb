"""The wizard's Review step: the audit, the plan, and Start."""

import hashlib
from bisect import bisect_left
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request
from fastapi.responses import Response
from pydantic import Json

from ...data import audit
from ...errors import ConflictError, InputError
from ...jobs import previews, runs
from ...planning.cards import CARDS
from ...recipe import Recipe, RecipeError
from ...store import history
from ...store.database import Store
from ...store.tables import Preview
from ..dependencies import TheStore
from ..parameters import Count
from . import recipe_form, reward_form
from .drafts import TheDraft, save_values
from .rendering import redirect, render

router = APIRouter()

FINDING_ROWS_SHOWN = 10


@router.get("/new/{draft_id}/review")
def review_step(
    request: Request, store: TheStore, draft: TheDraft, card: str = "", preview: str = ""
) -> Response:
    """A page that waits asks again with the `preview` that it began, so that a failed one is not retried."""
    dataset = draft.dataset(store)
    if dataset is None:
        return redirect(request, draft.address("data"))
    if "rewards" in draft.steps and reward_form.problems_in(reward_form.entries_in(draft.values)):
        return redirect(request, draft.address("rewards"))
    if problems := recipe_form.problems_in(draft.values):
        step = "model" if problems.keys() & set(recipe_form.MODEL_STEP) else "settings"
        return redirect(request, draft.address(step))
    if card and card not in CARDS:
        raise InputError("There is no estimate for that card. Choose one from the list.")
    if preview:
        job = previews.get_preview(store, preview)
    else:
        job = previews.start_preview(store, recipe_form.to_recipe(draft.values), card or None)
    return render(
        request,
        "wizard/review.html",
        draft=draft,
        dataset=dataset,
        job=job,
        notes=history.notes_of(store, job),
        cards=CARDS,
        obstacle=_obstacle(store, job.recipe),
        viewer=job.prepared and _row_viewer(store, job, 0, "dataset"),
    )


def _obstacle(store: Store, recipe: Recipe) -> str | None:
    """What this machine lacks. It keeps a run from starting, but not from being planned."""
    try:
        runs.check_machine(store, recipe)
    except RecipeError as error:
        return " ".join(error.problems.values())
    return None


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
def start(request: Request, store: TheStore, draft: TheDraft) -> Response:
    recipe = recipe_form.to_recipe(draft.values)
    # The same draft with the same settings is the same run, however often Start is pressed.
    key = draft.id + hashlib.sha256(recipe.model_dump_json().encode()).hexdigest()
    return redirect(request, f"/runs/{runs.start_run(store, recipe, key).id}")


@router.get("/reviews/{preview_id}/findings/{key}")
def finding(request: Request, store: TheStore, preview_id: str, key: str, offset: Count = 0) -> Response:
    folder = store.folder(previews.get_preview(store, preview_id)).data
    rows = audit.finding_rows(folder, key, offset, FINDING_ROWS_SHOWN + 1)
    return render(
        request,
        "wizard/_finding_rows.html",
        preview_id=preview_id,
        key=key,
        source="evaluation" if key.startswith("evaluation_") else "dataset",
        rows=rows[:FINDING_ROWS_SHOWN],
        more=offset + FINDING_ROWS_SHOWN if len(rows) > FINDING_ROWS_SHOWN else None,
    )


@router.get("/reviews/{preview_id}/row")
def row(
    request: Request, store: TheStore, preview_id: str, number: str, source: audit.Source = "dataset"
) -> Response:
    digits = number.strip().replace(",", "")
    if not (digits.isdecimal() and len(digits) < 19):
        raise InputError("Give the row's number in digits, such as 12.")
    viewer = _row_viewer(store, previews.get_preview(store, preview_id), int(digits), source)
    return render(request, "wizard/_row.html", viewer=viewer)


def _row_viewer(store: Store, preview: Preview, number: int, source: audit.Source) -> dict[str, Any]:
    """The row with that number or the nearest after it, and its neighbours: numbering has gaps."""
    if preview.prepared is None:
        raise ConflictError("This review has no audit yet. Reload the page.")
    folder = store.folder(preview).data

    def at(position: int) -> audit.RowView | None:
        return next(iter(audit.view_rows(folder, position, 1)), None)

    if source == "evaluation":
        rows = [None, audit.view_row(folder, number, source), None]
    else:
        positions = range(preview.prepared.audit.source_rows - 1)
        found = bisect_left(positions, number, key=lambda p: view.row if (view := at(p)) else number)
        rows = [at(found - 1), at(found), at(found + 1)]
    return {"preview_id": preview.id, "task": preview.prepared.audit.task, "source": source, "rows": rows}
