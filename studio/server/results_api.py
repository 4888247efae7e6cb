"""The JSON API for judging runs: answers, scorings, comparisons and sweeps."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from ..jobs import comparing, sweeps, verdicts
from ..jobs.views import ComparisonView, ScoringView, SweepSummary, SweepView
from ..recipe import Name, Recipe, parse_recipe
from .dependencies import TheStore
from .parameters import LARGEST, Count, StartKey, Step, described_as
from .streams import feed_of

router = APIRouter()

RunNames = Annotated[list[str], Query(description="A run's id or name. May be repeated.")]
CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


class SweptRecipe(Recipe):
    """A recipe, and for each setting to vary a list of its values."""

    sweep: dict[str, list[Any]]


SweepBody = Annotated[dict[str, Any], described_as(SweptRecipe), Body()]


@router.get("/runs/{id}/samples")
def get_samples(store: TheStore, id: str) -> list[dict[str, Any]]:
    return verdicts.samples_of(store, id)


@router.get("/runs/{id}/answers")
@router.get("/scorings/{id}/answers")
def get_answers(
    store: TheStore, id: str, offset: Count = 0, limit: Annotated[int, Query(ge=1, le=1000)] = 50
) -> verdicts.AnswerPage:
    return verdicts.answers_of(store, id, offset, limit)


class ScoringRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dataset: Name
    answers: Annotated[int, Field(ge=0, le=LARGEST)] | None = None
    checkpoint: Step | None = None


@router.post("/runs/{id}/scorings")
async def start_scoring(
    request: Request, store: TheStore, id: str, body: ScoringRequest, wait: bool = True
) -> ScoringView:
    scoring = await run_in_threadpool(
        verdicts.start_scoring, store, id, body.dataset, body.answers, body.checkpoint
    )
    return ScoringView.of(await feed_of(request).finished(scoring) if wait else scoring)


@router.get("/runs/{id}/scorings")
def list_scorings(store: TheStore, id: str) -> list[ScoringView]:
    return [ScoringView.of(scoring) for scoring in verdicts.list_scorings(store, id)]


@router.get("/scorings/{id}")
def get_scoring(store: TheStore, id: str) -> ScoringView:
    return ScoringView.of(verdicts.get_scoring(store, id))


@router.post("/scorings/{id}/stop")
def stop_scoring(store: TheStore, id: str) -> ScoringView:
    return ScoringView.of(verdicts.stop_scoring(store, id))


@router.delete("/scorings/{id}", status_code=204)
def delete_scoring(store: TheStore, id: str) -> None:
    verdicts.delete_scoring(store, id)


@router.get("/comparison")
def compare(store: TheStore, run: RunNames) -> ComparisonView:
    return ComparisonView.of(comparing.compare(store, run))


@router.get("/metrics.csv", response_class=Response, responses=CSV)
def metrics_of_runs(store: TheStore, run: RunNames) -> Response:
    runs = comparing.find_runs(store, run)
    name = f"metrics-{runs[0].id}.csv" if len(runs) == 1 else "metrics.csv"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(comparing.metrics_csv(store, runs), media_type="text/csv", headers=headers)


@router.get("/runs/{id}/metrics.csv", response_class=Response, responses=CSV)
def metrics_of_run(store: TheStore, id: str) -> Response:
    return metrics_of_runs(store, [id])


@router.post("/sweeps")
def start_sweep(store: TheStore, recipe: SweepBody, key: StartKey = None) -> SweepView:
    grid = recipe.pop(sweeps.GRID, None)
    return get_sweep(store, sweeps.start_sweep(store, parse_recipe(recipe), grid, key).id)


@router.get("/sweeps")
def list_sweeps(store: TheStore) -> list[SweepSummary]:
    return [SweepSummary(**sweep.model_dump()) for sweep in sweeps.list_sweeps(store)]


@router.get("/sweeps/{id}")
def get_sweep(store: TheStore, id: str) -> SweepView:
    return SweepView.of(sweeps.ranking(store, id))


@router.post("/sweeps/{id}/stop")
def stop_sweep(store: TheStore, id: str) -> SweepView:
    sweeps.stop_sweep(store, id)
    return get_sweep(store, id)
