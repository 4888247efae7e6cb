"""The list of runs, and the page of one run."""

import json
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import Json

from ...data.samples import SAMPLES
from ...errors import ConflictError, NotFoundError
from ...hardware.detect import training_device
from ...jobs import runs, sweeps, trials, verdicts
from ...jobs.clusters.submission import submission_of
from ...recipe import Recipe
from ...store.database import Store
from ..dependencies import TheStore
from ..parameters import Count
from . import curves
from .drafts import create_draft
from .exports import downloads_of
from .recipe_form import to_form
from .rendering import NOT_STORED, PAGE_SIZE, redirect, render

router = APIRouter()

# Single steps vary too much to read.
STEPS_AVERAGED = 10


@router.get("/")
def list_runs(request: Request, store: TheStore, offset: Count = 0) -> Response:
    page = runs.list_runs(store, PAGE_SIZE + 1, offset)
    if not page and not offset:
        return render(request, "runs/welcome.html", sample=SAMPLES[0], device=training_device())
    return render(request, "runs/list.html", runs=page, offset=offset, sweeps=sweeps.list_sweeps(store))


@router.get("/runs/{id}")
def show_run(request: Request, store: TheStore, id: str) -> Response:
    return render(request, "runs/run.html", **_state(store, id))


@router.get("/runs/{id}/state")
def show_state(request: Request, store: TheStore, id: str, task: str = "") -> Response:
    """All of the page that changes, but for the charts and the log, which follow the event stream."""
    state = _state(store, id)
    if task and task != state["task"]:
        # The data has turned out to call for other charts.
        return Response(headers={"HX-Refresh": "true"})
    return render(request, "runs/_state.html", **state)


def _state(store: Store, id: str) -> dict[str, Any]:
    history = runs.run_history(store, id, points=0)
    run = history.run
    newest_answers = submission = None
    with suppress(NotFoundError):
        newest_answers = trials.completions_of(store, run.id)
    with suppress(ConflictError):
        submission = submission_of(store, run.id)
    return {
        "run": run,
        "submission": submission,
        "task": curves.task_of(run),
        "charts": curves.charts_of(run),
        "newest_answers": newest_answers,
        "ranks": curves.recent_ranks(store, run, STEPS_AVERAGED),
        "reward": curves.recent_mean(store, run, "reward", STEPS_AVERAGED),
        "answer_length": curves.recent_mean(store, run, "completion_length", STEPS_AVERAGED),
        "history": history,
        "samples": verdicts.samples_of(store, run.id),
        "scorings": verdicts.list_scorings(store, run.id),
        **downloads_of(store, run, None),
        "speed": curves.recent_mean(
            store, run, "tokens_per_second", STEPS_AVERAGED if run.active else run.step
        ),
        "memory": curves.recent_mean(store, run, "memory_bytes", 1),
        # From the steps, because the clock would count the days that a run lay stopped.
        "step_seconds": None if run.active else curves.recent_mean(store, run, "seconds", run.step),
    }


@router.get("/runs/{id}/curves")
def read_curves(store: TheStore, id: str) -> Response:
    run = runs.get_run(store, id)
    keys = ["step", *(chart.key for row in curves.charts_of(run) for chart in row)]
    headers = {**NOT_STORED, "X-Columns": json.dumps(keys)}
    return StreamingResponse(curves.packed_curves(store, run, keys), 200, headers, "application/octet-stream")


@router.get("/runs/{id}/completions")
def show_completions(request: Request, store: TheStore, id: str, step: int | None = None) -> Response:
    found = trials.completions_of(store, id, step)
    return render(request, "runs/completions.html", run=runs.get_run(store, id), found=found)


@router.post("/runs/{id}/stop")
def stop(request: Request, store: TheStore, id: str) -> Response:
    return show_state(request, store, runs.stop_run(store, id).id)


@router.post("/runs/{id}/resume")
def resume(request: Request, store: TheStore, id: str) -> Response:
    return redirect(request, f"/runs/{runs.resume_run(store, id).id}")


@router.post("/runs/{id}/delete")
def delete(request: Request, store: TheStore, id: str) -> Response:
    runs.delete_run(store, id)
    return redirect(request, "/")


@router.post("/runs/{id}/clone")
def clone(
    request: Request, store: TheStore, id: str, changes: Annotated[Json[dict[str, Any]] | None, Form()] = None
) -> Response:
    return _open_wizard(
        request, store, runs.clone_recipe(store, id, changes), "review" if changes else "settings"
    )


@router.post("/runs/{id}/further")
def train_further(request: Request, store: TheStore, id: str) -> Response:
    return _open_wizard(request, store, runs.further_recipe(store, id), "data")


def _open_wizard(request: Request, store: Store, recipe: Recipe, step: str) -> Response:
    return redirect(request, create_draft(store, to_form(recipe.model_dump())).address(step))
