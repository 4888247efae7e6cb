"""The JSON API for exports: making, downloading and pushing them, and fetching llama.cpp."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, Response, StreamingResponse
from pydantic import BaseModel

from ...models.llama_cpp import LlamaCpp, can_fetch, find_llama_cpp
from ...protocol.specs import ExportFormat, Quantisation
from ...recipe.schema import Name
from ...service import exports, records, runs
from ...service.views import AdapterView, ExportView, PushView
from ...store.tables import Export, JobState, Push
from ..dependencies import Step, TheStore
from ..streams import UNBUFFERED

router = APIRouter()
# Each item of a response costs a hop between threads, and the libraries' pieces are only 64 KiB.
BLOCK_BYTES = 2 * 2**20
ONE_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})")


def _sends(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {status: {"content": {media_type: {}}} for status in (200, 206)}


class ExportRequest(BaseModel, extra="forbid"):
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
    return ExportView.of(records.get(store, Export, id))


@router.head("/exports/{id}/download", include_in_schema=False)
@router.get("/exports/{id}/download", response_class=Response, responses=_sends("application/zip"))
def download_export(request: Request, store: TheStore, id: str) -> Response:
    return send_archive(request, exports.zip_export(store, id))


@router.get("/exports/{id}/files")
def list_files(store: TheStore, id: str) -> dict[str, int]:
    """Each file's size, by its name."""
    return exports.file_sizes(store, id)


@router.head("/exports/{id}/files/{name:path}", include_in_schema=False)
@router.get(
    "/exports/{id}/files/{name:path}", response_class=Response, responses=_sends("application/octet-stream")
)
def download_file(store: TheStore, id: str, name: str) -> Response:
    return send_file(exports.export_file(store, id, name))


@router.post("/exports/{id}/stop")
def stop_export(store: TheStore, id: str) -> ExportView:
    return ExportView.of(records.stop(store, Export, id))


@router.delete("/exports/{id}", status_code=204)
def delete_export(store: TheStore, id: str) -> None:
    exports.delete_export(store, id)


class PushRequest(BaseModel, extra="forbid"):
    repo: Name
    private: bool = True


@router.post("/exports/{id}/pushes")
def start_push(store: TheStore, id: str, body: PushRequest) -> PushView:
    return PushView.of(exports.start_push(store, id, body.repo, body.private))


@router.get("/runs/{id}/pushes")
def list_pushes(store: TheStore, id: str) -> list[PushView]:
    return [PushView.of(push) for push in runs.jobs_of(store, Push, id)]


@router.get("/pushes/{id}")
def get_push(store: TheStore, id: str) -> PushView:
    return PushView.of(records.get(store, Push, id))


@router.post("/pushes/{id}/stop")
def stop_push(store: TheStore, id: str) -> PushView:
    return PushView.of(records.stop(store, Push, id))


class LlamaCppView(BaseModel):
    found: LlamaCpp | None
    can_fetch: bool
    fetch: JobState | None


@router.get("/llama-cpp")
def get_llama_cpp(store: TheStore) -> LlamaCppView:
    fetch = exports.latest_fetch(store)
    state = JobState.model_validate(fetch) if fetch else None
    return LlamaCppView(found=find_llama_cpp(), can_fetch=can_fetch(), fetch=state)


@router.post("/llama-cpp/fetch")
def fetch_llama_cpp(store: TheStore) -> JobState:
    return JobState.model_validate(exports.start_fetch(store))


@router.post("/llama-cpp/stop", status_code=204)
def stop_fetch(store: TheStore) -> None:
    exports.stop_fetch(store)


def send_file(path: Path) -> Response:
    response = FileResponse(
        path, headers=UNBUFFERED, media_type="application/octet-stream", filename=path.name
    )
    response.chunk_size = BLOCK_BYTES
    return response


def send_archive(request: Request, archive: exports.Archive) -> Response:
    """Made as it is read: whole, or from where an earlier download broke off."""
    size, etag = len(archive.content), f'"{archive.version}"'
    headers = {
        "Accept-Ranges": "bytes",
        "ETag": etag,
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(archive.name)}",
        **UNBUFFERED,
    }
    unchanged = request.headers.get("if-range", etag) == etag
    part = _wanted_part(request.headers.get("range", ""), size) if unchanged else None
    if part is not None:
        if not part:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
    sent = part or range(size)
    headers["Content-Length"] = str(len(sent))
    blocks = _blocks(archive.content, sent) if request.method == "GET" else iter(())
    return StreamingResponse(blocks, 206 if part else 200, headers, media_type="application/zip")


def _wanted_part(header: str, size: int) -> range | None:
    """None for anything but one well-formed range, which HTTP answers with the whole."""
    if not (found := ONE_RANGE.fullmatch(header)) or not any(found.groups()):
        return None
    first, last = found.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


def _blocks(pieces: Iterable[bytes], part: range) -> Iterator[bytes]:
    """What comes before the part is read too, because the zip's end holds each file's checksum."""
    block, position = bytearray(), 0
    for piece in pieces:
        block += piece[max(0, part.start - position) : part.stop - position]
        position += len(piece)
        if position >= part.stop:
            break
        if len(block) >= BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
