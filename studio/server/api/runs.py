"""The JSON API from data to a run: adding datasets, plans, runs, and the tokens that they need."""

from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel

from ... import __version__
from ...recipe import RecipeError, parse_recipe
from ...recipe.schema import Name
from ...service import credentials, datasets, lineage, records, runs, sweeps
from ...service.views import DatasetView, MetricView, PlanView, RunView
from ...store.database import Store
from ...store.tables import Dataset, PlanJob, Run, RunSummary
from ..dependencies import LARGEST, Changes, Count, EventId, RecipeBody, StartKey, TheStore
from ..streams import STREAM, feed_of, stream

router = APIRouter()


@router.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok", "name": "tuneloft", "version": __version__}


class DatasetSource(BaseModel):
    source: Name
    config: Name | None = None
    split: Name | None = None


@router.post("/datasets")
async def upload_dataset(
    request: Request, store: TheStore, file: list[UploadFile], wait: bool = True
) -> DatasetView:
    dataset = await run_in_threadpool(datasets.upload_files, store, file)
    return DatasetView.of(await feed_of(request).finished(dataset) if wait else dataset)


@router.post("/datasets/import")
async def import_dataset(
    request: Request, store: TheStore, body: DatasetSource, wait: bool = True
) -> DatasetView:
    dataset = await run_in_threadpool(datasets.add_dataset, store, body.source, body.config, body.split)
    return DatasetView.of(await feed_of(request).finished(dataset) if wait else dataset)


@router.get("/datasets")
def list_datasets(store: TheStore) -> list[DatasetView]:
    return [DatasetView.of(dataset) for dataset in datasets.list_datasets(store)]


@router.get("/datasets/{id}")
def get_dataset(store: TheStore, id: str) -> DatasetView:
    return DatasetView.of(records.get(store, Dataset, id))


@router.post("/datasets/{id}/stop")
def stop_import(store: TheStore, id: str) -> DatasetView:
    return DatasetView.of(records.stop(store, Dataset, id))


@router.delete("/datasets/{id}", status_code=204)
def delete_dataset(store: TheStore, id: str) -> None:
    datasets.delete_dataset(store, id)


@router.post("/plans")
async def plan(
    request: Request, store: TheStore, recipe: RecipeBody, card: str | None = None, wait: bool = True
) -> PlanView:
    job = await run_in_threadpool(runs.start_plan, store, parse_recipe(recipe), card, fresh=True)
    return PlanView.of(await feed_of(request).finished(job) if wait else job)


@router.get("/plans/{id}")
def get_plan(store: TheStore, id: str) -> PlanView:
    return PlanView.of(records.get(store, PlanJob, id))


@router.post("/runs")
def start_run(store: TheStore, recipe: RecipeBody, key: StartKey = None) -> RunView:
    if sweeps.GRID in recipe:
        raise RecipeError({sweeps.GRID: "This makes several runs. Send the recipe to /api/sweeps."})
    return _show(store, runs.start_run(store, parse_recipe(recipe), key))


@router.get("/runs")
def list_runs(store: TheStore, limit: Count = LARGEST, offset: Count = 0) -> list[RunSummary]:
    return runs.list_runs(store, limit, offset)


@router.get("/runs/{id}")
def get_run(store: TheStore, id: str) -> RunView:
    return RunView.of(runs.run_history(store, id, points=0))


def _show(store: Store, run: Run) -> RunView:
    return get_run(store, run.id)


class RunChanges(BaseModel, extra="forbid"):
    name: str | None = None
    user_notes: str | None = None


@router.patch("/runs/{id}")
def annotate_run(store: TheStore, id: str, changes: RunChanges) -> RunView:
    return _show(store, lineage.annotate_run(store, id, changes.name, changes.user_notes))


@router.get("/runs/{id}/metrics", response_model=list[MetricView])
def get_metrics(
    store: TheStore, id: str, points: Annotated[int | None, Query(ge=3, le=LARGEST)] = None
) -> Response:
    # Checking 200,000 rows against the model would take longer than reading them.
    return JSONResponse(runs.run_history(store, id, points).metrics)


@router.get("/runs/{id}/log", response_class=PlainTextResponse)
def get_log(store: TheStore, id: str) -> str:
    return runs.run_history(store, id, points=0).log


@router.get("/runs/{id}/events", response_class=Response, responses=STREAM)
def run_events(
    request: Request, store: TheStore, id: str, last: EventId = None, after: Count = 0
) -> Response:
    return stream(request, runs.get_run(store, id), after if last is None else last)


@router.post("/runs/{id}/stop")
def stop_run(store: TheStore, id: str) -> RunView:
    return _show(store, runs.stop_run(store, id))


@router.post("/runs/{id}/resume")
def resume_run(store: TheStore, id: str) -> RunView:
    return _show(store, runs.resume_run(store, id))


@router.post("/runs/{id}/finish")
def finish_run(store: TheStore, id: str) -> RunView:
    return _show(store, runs.finish_run(store, id))


@router.post("/runs/{id}/clone")
def clone_run(store: TheStore, id: str, changes: Changes = None, key: StartKey = None) -> RunView:
    return _show(store, runs.start_run(store, runs.clone_recipe(store, id, changes), key))


@router.post("/runs/{id}/further")
def train_further(store: TheStore, id: str, changes: Changes = None, key: StartKey = None) -> RunView:
    return _show(store, runs.start_run(store, runs.further_recipe(store, id, changes), key))


@router.delete("/runs/{id}", status_code=204)
def delete_run(store: TheStore, id: str) -> None:
    runs.delete_run(store, id)


@router.get("/hub-token")
def has_hub_token(store: TheStore) -> dict[str, bool]:
    return {"saved": bool(store.home.hub_token())}


@router.put("/hub-token", status_code=204)
def save_hub_token(store: TheStore, token: Annotated[str, Body(embed=True)]) -> None:
    credentials.save_hub_token(store, token)


@router.get("/wandb-key")
def has_wandb_key(store: TheStore) -> dict[str, bool]:
    return {"saved": bool(store.home.wandb_key())}


@router.put("/wandb-key", status_code=204)
def save_wandb_key(store: TheStore, key: Annotated[str, Body(embed=True)]) -> None:
    credentials.save_wandb_key(store, key)
