"""Runs side by side, and a sweep's ranking."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response

from ...jobs import comparing, runs, sweeps
from ..dependencies import TheStore
from .curves import task_of
from .rendering import redirect, render

router = APIRouter()


@router.get("/compare")
def compare(request: Request, store: TheStore, run: Annotated[list[str] | None, Query()] = None) -> Response:
    comparison = comparing.compare(store, run or [])
    evaluations = {one.id: runs.run_history(store, one.id, points=0).evaluations for one in comparison.runs}
    tasks = {task_of(one) for one in comparison.runs}
    return render(
        request, "comparing/compare.html", comparison=comparison, evaluations=evaluations, tasks=tasks
    )


@router.get("/sweeps/{id}")
def show_sweep(request: Request, store: TheStore, id: str) -> Response:
    return render(request, "comparing/sweep.html", ranking=sweeps.ranking(store, id))


@router.post("/sweeps/{id}/stop")
def stop_sweep(request: Request, store: TheStore, id: str) -> Response:
    sweeps.stop_sweep(store, id)
    return redirect(request, f"/sweeps/{id}")
