"""The JSON API for datasets that a teacher writes, and for the keys of addresses."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, Response

from ...recipe.generation import GenerationSettings, parse_generation
from ...service import credentials, generating
from ...service.generating import GenerationView
from ..dependencies import Count, EventId, TheStore, described_as
from ..streams import STREAM, feed_of, stream

router = APIRouter()

SettingsBody = Annotated[dict[str, Any], described_as(GenerationSettings), Body()]
JSONL: dict[int | str, dict[str, Any]] = {200: {"content": {"application/jsonl": {}}}}


@router.post("/generations")
async def start_generation(
    request: Request,
    store: TheStore,
    settings: SettingsBody,
    trial: Annotated[bool, Query(description="Try five, and estimate the whole.")] = False,
    fresh: Annotated[bool, Query(description="Ask again for replies that an earlier job has.")] = False,
    wait: bool = False,
) -> GenerationView:
    job = await run_in_threadpool(
        generating.start_generation, store, parse_generation(settings), trial, fresh
    )
    job = await feed_of(request).finished(job) if wait else job
    return await run_in_threadpool(GenerationView.of, store, job)


@router.get("/generations")
def list_generations(store: TheStore) -> list[GenerationView]:
    return [GenerationView.of(store, job) for job in generating.list_generations(store)]


@router.get("/generations/{id}")
def get_generation(store: TheStore, id: str) -> GenerationView:
    return GenerationView.of(store, generating.get_generation(store, id))


@router.get("/generations/{id}/events", response_class=Response, responses=STREAM)
def generation_events(
    request: Request, store: TheStore, id: str, last: EventId = None, after: Count = 0
) -> Response:
    return stream(request, generating.get_generation(store, id), after if last is None else last)


@router.get("/generations/{id}/download", response_class=Response, responses=JSONL)
def download_generation(store: TheStore, id: str) -> Response:
    job = generating.get_generation(store, id)
    file = generating.rows_of(store, job)
    return FileResponse(file, media_type="application/jsonl", filename=f"rows-{job.id}.jsonl")


@router.post("/generations/{id}/stop")
def stop_generation(store: TheStore, id: str) -> GenerationView:
    return GenerationView.of(store, generating.stop_generation(store, id))


@router.post("/generations/{id}/resume")
def resume_generation(store: TheStore, id: str) -> GenerationView:
    return GenerationView.of(store, generating.resume_generation(store, id))


@router.delete("/generations/{id}", status_code=204)
def delete_generation(store: TheStore, id: str) -> None:
    generating.delete_generation(store, id)


@router.get("/endpoint-key")
def has_endpoint_key(store: TheStore, url: str) -> dict[str, bool]:
    return {"saved": credentials.has_endpoint_key(store, url)}


@router.put("/endpoint-key", status_code=204)
def save_endpoint_key(store: TheStore, url: Annotated[str, Body()], key: Annotated[str, Body()]) -> None:
    credentials.save_endpoint_key(store, url, key)
