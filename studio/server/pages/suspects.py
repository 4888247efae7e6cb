"""A run's suspect rows, each with a way to the editor."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...service import runs
from ...service.suspects import suspects_of
from ...tasks import TASKS
from ..dependencies import Count, TheStore
from .rendering import PAGE_SIZE, render
from .runs import task_of

router = APIRouter()


@router.get("/runs/{id}/suspects")
def show_suspects(request: Request, store: TheStore, id: str, offset: Count = 0) -> Response:
    run = runs.get_run(store, id)
    found = suspects_of(store, run.id)
    return render(
        request,
        "suspects.html",
        run=run,
        task=TASKS[task_of(run)],
        found=found,
        unlikely=found.unlikely[offset : offset + PAGE_SIZE + 1],
        offset=offset,
    )
