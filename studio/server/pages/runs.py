"""The list of runs, the page of one run with its charts, and runs side by side."""

import json
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from statistics import fmean
from typing import Annotated, Any

from fastapi import APIRouter, Form, Query, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import Json
from sqlalchemy import Select, func

from ...data.samples import SAMPLES
from ...errors import ConflictError, InputError, NotFoundError
from ...hardware.detect import training_device
from ...hardware.device import Device
from ...queue import devices
from ...recipe import Recipe
from ...service import comparing, evaluations, exports, lineage, run_lists, runs, sweeps
from ...store.database import Store
from ...store.history import METRICS, token_totals
from ...store.tables import Evaluation, Run
from ...tasks import TASKS, TaskName, task_named
from ...tasks.base import TaskMetric
from ...tasks.grpo import ONE_REWARD
from ..dependencies import Count, TheStore
from .answers import beside_the_curves, scoring_of_all
from .drafts import create_draft
from .exports import downloads_of
from .recipe_form import to_form
from .rendering import NOT_STORED, PAGE_SIZE, Posted, redirect, render

router = APIRouter()

# Single steps vary too much to read.
STEPS_AVERAGED = 10
STEPS_AT_ONCE = 4000
EVERY_RUN = (
    TaskMetric("memory_bytes", "Memory", unit="bytes", smoothed=False),
    TaskMetric("tokens_per_second", "Tokens/s", unit="count", smoothed=False),
    TaskMetric("learning_rate", "Learning rate", unit="scientific", smoothed=False),
    TaskMetric("grad_norm", "Gradient norm", smoothed=False),
)


@router.get("/")
def list_runs(
    request: Request,
    store: TheStore,
    offset: Count = 0,
    q: Annotated[str, Query(max_length=500)] = "",
    status: run_lists.StatusFilter = "",
    sort: run_lists.SortKey = "created",
    ascending: bool = False,
) -> Response:
    if not offset and not run_lists.count_runs(store):
        return render(request, "runs/welcome.html", sample=SAMPLES[0], device=training_device())
    view = {"q": q, "status": status, "sort": sort, "ascending": "true" if ascending else ""}
    return render(
        request,
        "runs/list.html",
        listed=run_lists.search_runs(store, q, status, sort, ascending, PAGE_SIZE + 1, offset),
        counts=run_lists.count_runs(store, q),
        view=view,
        offset=offset,
        sweeps=sweeps.list_sweeps(store),
    )


@router.get("/activity")
def show_activity(request: Request) -> Response:
    return render(request, "_activity.html")


@router.get("/runs/{id}")
def show_run(request: Request, store: TheStore, id: str) -> Response:
    state = _state(store, id)
    return render(request, "runs/run.html", **state, held=_devices_held(store, state["run"]))


@router.get("/runs/{id}/devices")
def show_devices(request: Request, store: TheStore, id: str) -> Response:
    run = runs.get_run(store, id)
    return render(request, "runs/_devices.html", run=run, held=_devices_held(store, run))


def _devices_held(store: Store, run: Run) -> list[Device]:
    uses = devices.hardware(store) if run.active and run.cards else []
    return [use.device for use in uses if use.job and use.job.id == run.id]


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
        newest_answers = evaluations.completions_of(store, run.id)
    with suppress(ConflictError):
        submission = runs.submission_of(store, run.id)
    with store.read() as session:
        # This reads every step, which is too much for each refresh of a run that trains.
        tokens, computed_tokens = (0, 0) if run.active else token_totals(session, run)
    return {
        "run": run,
        "lineage": lineage.lineage_of(store, run),
        "submission": submission,
        "task": task_of(run),
        "charts": charts_of(run),
        "newest_answers": newest_answers,
        "ranks": recent_ranks(store, run, STEPS_AVERAGED),
        "reward": recent_mean(store, run, "reward", STEPS_AVERAGED),
        "answer_length": recent_mean(store, run, "completion_length", STEPS_AVERAGED),
        "history": history,
        "resume_step": max(exports.kept_checkpoints(store, run.id), default=None),
        "tokens": tokens,
        "computed_tokens": computed_tokens,
        "samples": evaluations.samples_of(store, run.id),
        "other_evaluations": runs.jobs_of(store, Evaluation, run.id),
        **downloads_of(store, run, None),
        "speed": recent_mean(store, run, "tokens_per_second", STEPS_AVERAGED if run.active else run.step),
        "memory": recent_mean(store, run, "memory_bytes", 1),
        # From the steps, because the clock would count the days that a run lay stopped.
        "step_seconds": None if run.active else recent_mean(store, run, "seconds", run.step),
    }


@router.get("/runs/{id}/curves")
def read_curves(store: TheStore, id: str) -> Response:
    run = runs.get_run(store, id)
    keys = ["step", *(chart.key for row in charts_of(run) for chart in row)]
    headers = {**NOT_STORED, "X-Columns": json.dumps(keys)}
    return StreamingResponse(packed_curves(store, run, keys), 200, headers, "application/octet-stream")


@router.get("/runs/{id}/completions")
def show_completions(request: Request, store: TheStore, id: str, step: int | None = None) -> Response:
    found = evaluations.completions_of(store, id, step)
    return render(request, "runs/completions.html", run=runs.get_run(store, id), found=found)


@router.get("/runs/{id}/edit")
def show_name_and_notes(request: Request, store: TheStore, id: str) -> Response:
    run = runs.get_run(store, id)
    return render(request, "runs/edit.html", run=run, name=run.name, notes=run.user_notes or "", problem=None)


@router.post("/runs/{id}/edit")
def save_name_and_notes(request: Request, store: TheStore, id: str, posted: Posted) -> Response:
    run, typed = runs.get_run(store, id), {field: posted.get(field, "") for field in ("name", "notes")}
    try:
        lineage.annotate_run(store, run.id, **typed)
    except InputError as error:
        return render(request, "runs/edit.html", 422, run=run, problem=str(error), **typed)
    return redirect(request, f"/runs/{run.id}")


@router.post("/runs/{id}/stop")
def stop(request: Request, store: TheStore, id: str) -> Response:
    return show_state(request, store, runs.stop_run(store, id).id)


@router.post("/runs/{id}/resume")
def resume(request: Request, store: TheStore, id: str) -> Response:
    return redirect(request, f"/runs/{runs.resume_run(store, id).id}")


@router.post("/runs/{id}/finish")
def finish_here(request: Request, store: TheStore, id: str) -> Response:
    return redirect(request, f"/runs/{runs.finish_run(store, id).id}")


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


@router.get("/compare")
def compare(request: Request, store: TheStore, run: Annotated[list[str] | None, Query()] = None) -> Response:
    missing = comparing.missing_runs(store, run or [])
    # With none left, the error names the first.
    comparison = comparing.compare(store, [one for one in run or [] if one not in missing] or missing)
    held_out = {one.id: runs.run_history(store, one.id, points=0).evaluations for one in comparison.runs}
    main = {TASKS[task_of(one)].main_metric for one in comparison.runs}
    return render(
        request,
        "comparing/compare.html",
        comparison=comparison,
        missing=missing,
        evaluations=held_out,
        main_metrics=main,
        **beside_the_curves(store, comparison.runs),
    )


@router.get("/sweeps/{id}")
def show_sweep(request: Request, store: TheStore, id: str, by: str = "") -> Response:
    ranking = sweeps.ranking(store, id, by)
    members = [place.run for place in ranking.places]
    return render(request, "comparing/sweep.html", ranking=ranking, **scoring_of_all(store, members))


@router.post("/sweeps/{id}/stop")
def stop_sweep(request: Request, store: TheStore, id: str) -> Response:
    sweeps.stop_sweep(store, id)
    return redirect(request, f"/sweeps/{id}")


@router.post("/sweeps/{id}/resume")
def resume_sweep(request: Request, store: TheStore, id: str) -> Response:
    sweeps.resume_sweep(store, id)
    return redirect(request, f"/sweeps/{id}")


def task_of(run: Run) -> TaskName:
    """Until its data has been read, a run that names no task passes for the usual one."""
    return run.recipe.task or task_named(run.prepared.audit.task if run.prepared else None).name


def charts_of(run: Run) -> list[Sequence[TaskMetric]]:
    return [*TASKS[task_of(run)].charts(run.recipe), EVERY_RUN]


def packed_curves(store: Store, run: Run, keys: list[str]) -> Iterator[bytes]:
    """A row of 32-bit floats for every step, with infinity for what was not measured.

    The browser gets them all, so that zooming and smoothing are exact and need no more requests.
    """
    query: Select[Any] = Select(*(func.coalesce(_number(key), math.inf) for key in keys))
    query = query.where(METRICS.c.run_id == run.id).order_by(METRICS.c.event_id)
    with store.read() as session, session.connection().execute(query) as result:
        # The driver's own tuples: wrapping each in a Row takes longer than reading it.
        while rows := result.cursor.fetchmany(STEPS_AT_ONCE):
            yield array("f", chain.from_iterable(rows)).tobytes()


def _stored(name: str) -> Any:
    """What not every run reports is kept as JSON."""
    return METRICS.c[name] if name in METRICS.c else METRICS.c.extras[name]


def _number(key: str) -> Any:
    if key.startswith(ONE_REWARD):
        return _stored("rewards")[key.removeprefix(ONE_REWARD)].as_float()
    return METRICS.c[key] if key in METRICS.c else _stored(key).as_float()


def _newest(run: Run, value: Any, steps: int) -> Select[Any]:
    query: Select[Any] = Select(value.label("value"))
    return query.where(METRICS.c.run_id == run.id).order_by(METRICS.c.event_id.desc()).limit(steps)


def recent_mean(store: Store, run: Run, column: str, steps: int) -> float | None:
    newest = _newest(run, _number(column), steps).subquery()
    with store.read() as session:
        return session.connection().scalar(Select(func.avg(newest.c.value)))


def recent_ranks(store: Store, run: Run, steps: int) -> list[dict[str, float]]:
    """Each process's means. There are none for a run of one process."""
    with store.read() as session:
        newest = list(filter(None, session.connection().scalars(_newest(run, _stored("ranks"), steps))))
    return [
        {name: fmean(step.get(name) or 0 for step in rank) for name in ("tokens", "seconds", "memory_bytes")}
        for rank in zip(*newest, strict=False)
    ]
