"""The JSON API for exports: making, downloading and pushing them, and fetching llama.cpp."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import BaseModel, ConfigDict

from ..job_folder import ExportFormat, Quantisation
from ..jobs import exports, llama_cpp, pushes
from ..jobs.views import AdapterView, ExportView, PushView
from ..llama_cpp import LlamaCpp, can_fetch, find_llama_cpp
from ..recipe import Name
from ..store.tables import JobState
from .dependencies import TheStore
from .downloads import send_archive, send_file
from .parameters import Step

router = APIRouter()


def _sends(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {status: {"content": {media_type: {}}} for status in (200, 206)}


class ExportRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: ExportFormat
    quantisation: Quantisation | None = None
    checkpoint: Step | None = None


@router.post("/runs/{id}/exports")
def start_export(store: TheStore, id: str, body: ExportRequest) -> ExportView:
    return ExportView.of(exports.start_export(store, id, body.format, body.quantisation, body.checkpoint))


@router.get("/runs/{id}/exports")
def list_exports(store: TheStore, id: str) -> list[ExportView]:
    return [ExportView.of(export) for export in exports.list_exports(store, id)]


@router.get("/runs/{id}/checkpoints")
def kept_checkpoints(store: TheStore, id: str) -> list[int]:
    return exports.kept_checkpoints(store, id)


@router.get("/adapters")
def list_adapters(store: TheStore) -> list[AdapterView]:
    return [AdapterView.of(entry) for entry in exports.list_adapters(store)]


@router.get("/exports/{id}")
def get_export(store: TheStore, id: str) -> ExportView:
    return ExportView.of(exports.get_export(store, id))


@router.head("/exports/{id}/download", include_in_schema=False)
@router.get("/exports/{id}/download", response_class=Response, responses=_sends("application/zip"))
def download_export(request: Request, store: TheStore, id: str) -> Response:
    return send_archive(request, exports.zip_export(store, id))


@router.get("/exports/{id}/files")
def list_files(store: TheStore, id: str) -> dict[str, int]:
    """Each file's size, by its name."""
    files = exports.export_files(store, exports.get_export(store, id))
    return {name: path.stat().st_size for name, path in files.items()}


@router.head("/exports/{id}/files/{name:path}", include_in_schema=False)
@router.get(
    "/exports/{id}/files/{name:path}", response_class=Response, responses=_sends("application/octet-stream")
)
def download_file(store: TheStore, id: str, name: str) -> Response:
    return send_file(exports.export_file(store, id, name))


@router.post("/exports/{id}/stop")
def stop_export(store: TheStore, id: str) -> ExportView:
    return ExportView.of(exports.stop_export(store, id))


@router.delete("/exports/{id}", status_code=204)
def delete_export(store: TheStore, id: str) -> None:
    exports.delete_export(store, id)


class PushRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    repo: Name
    private: bool = True


@router.post("/exports/{id}/pushes")
def start_push(store: TheStore, id: str, body: PushRequest) -> PushView:
    return PushView.of(pushes.start_push(store, id, body.repo, body.private))


@router.get("/runs/{id}/pushes")
def list_pushes(store: TheStore, id: str) -> list[PushView]:
    return [PushView.of(push) for push in pushes.list_pushes(store, id)]


@router.get("/pushes/{id}")
def get_push(store: TheStore, id: str) -> PushView:
    return PushView.of(pushes.get_push(store, id))


@router.post("/pushes/{id}/stop")
def stop_push(store: TheStore, id: str) -> PushView:
    return PushView.of(pushes.stop_push(store, id))


class LlamaCppView(BaseModel):
    found: LlamaCpp | None
    can_fetch: bool
    fetch: JobState | None


@router.get("/llama-cpp")
def get_llama_cpp(store: TheStore) -> LlamaCppView:
    fetch = llama_cpp.latest_fetch(store)
    state = JobState.model_validate(fetch) if fetch else None
    return LlamaCppView(found=find_llama_cpp(), can_fetch=can_fetch(), fetch=state)


@router.post("/llama-cpp/fetch")
def fetch_llama_cpp(store: TheStore) -> JobState:
    return JobState.model_validate(llama_cpp.start_fetch(store))


@router.post("/llama-cpp/stop", status_code=204)
def stop_fetch(store: TheStore) -> None:
    llama_cpp.stop_fetch(store)
