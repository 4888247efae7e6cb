"""The wizard's other ending: a grid of runs instead of one."""

import hashlib
import re
from collections.abc import Mapping

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...jobs import sweeps
from ...recipe import Recipe, RecipeError
from ..dependencies import TheStore
from . import recipe_form
from .drafts import Draft, TheDraft, editing
from .rendering import Posted, from_htmx, redirect, render

router = APIRouter(prefix="/new")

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


@router.get("/{draft_id}/sweep")
def sweep_step(request: Request, draft: TheDraft) -> Response:
    if recipe_form.problems_in(draft.values):
        return redirect(request, draft.address("review"))
    recipes, problems = _expand(draft)
    return render(
        request,
        "wizard/_sweep_feedback.html" if from_htmx(request) else "wizard/sweep.html",
        draft=draft,
        examples=EXAMPLES,
        varied=list(_grid(draft.grid)),
        recipes=recipes,
        problems=problems,
        most_runs=sweeps.MAX_RUNS,
    )


@router.post("/{draft_id}/sweep")
def change_grid(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    with editing(store, draft) as draft:
        draft.grid = {name: posted.get(name, "") for name in EXAMPLES}
    if from_htmx(request) or not (recipes := _expand(draft)[0]):
        return sweep_step(request, draft)
    # The same draft with the same grid is the same sweep, however often Start is pressed.
    key = draft.id + hashlib.sha256(repr(recipes).encode()).hexdigest()
    sweep = sweeps.queue_sweep(store, recipes, list(_grid(draft.grid)), key)
    return redirect(request, f"/sweeps/{sweep.id}")


def _grid(typed: Mapping[str, str]) -> dict[str, list[str]]:
    return {name: values for name, text in typed.items() if (values := re.findall(r"[^\s,;]+", text))}


def _expand(draft: Draft) -> tuple[list[Recipe], dict[str, str]]:
    """The runs, or else the mistakes by field. Those of the whole grid are under `sweeps.GRID`."""
    if not (grid := _grid(draft.grid)):
        return [], {}
    problems = {}
    for name, values in grid.items():
        if DECIMAL_COMMA.search(draft.grid[name]):
            problems[name] = "Write decimals with a point, as in 0.001, and put a space after each comma."
        for value in values[: sweeps.MAX_RUNS]:
            if problem := recipe_form.problems_in(draft.values | {"max_steps": "", name: value}).get(name):
                problems.setdefault(name, f"{value[:40]}: {problem}")
    try:
        return ([] if problems else sweeps.expand(recipe_form.to_recipe(draft.values), grid)), problems
    except RecipeError as error:
        return [], {sweeps.GRID: " ".join(error.problems.values())}
