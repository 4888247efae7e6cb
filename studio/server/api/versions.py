"""The JSON API for a dataset's rows and versions."""

import re
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Request, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, Field

from ...data.downloading import MEDIA_TYPES, DownloadFormat, written_as
from ...data.table import Row
from ...service import datasets, editing, records, versions
from ...service.views import DatasetView
from ...store.tables import Dataset
from ..dependencies import LARGEST, Count, TheStore
from ..streams import feed_of

router = APIRouter()
MOST_ROWS = 1000


class VersionRequest(BaseModel, extra="forbid"):
    edit: dict[int, dict[str, Any]] = Field({}, description="By row number, the cells to change.")
    exclude: list[int] = Field([], description="Row numbers.")
    add: list[dict[str, Any]] = Field([], description="New rows.")
    note: str = ""


@router.get("/datasets/{id}/rows")
def list_rows(
    store: TheStore,
    id: str,
    offset: Count = 0,
    limit: Annotated[int, Query(ge=0, le=MOST_ROWS)] = 50,
    q: str = "",
) -> list[Row]:
    table = editing.table_of(store, records.get(store, Dataset, id))
    return table.search(q, offset, limit) if q else table.page(offset, limit)


@router.get("/datasets/{id}/rows/{row}")
def get_row(store: TheStore, id: str, row: Annotated[int, Path(ge=0, le=LARGEST)]) -> Row:
    return editing.table_of(store, records.get(store, Dataset, id)).row(row)


@router.get("/datasets/{id}/versions")
def list_versions(store: TheStore, id: str) -> list[DatasetView]:
    """Newest first."""
    return [DatasetView.of(dataset) for dataset in versions.versions_of(store, id)]


@router.post("/datasets/{id}/versions")
def make_version(store: TheStore, id: str, body: VersionRequest) -> DatasetView:
    return DatasetView.of(editing.make_version(store, id, body.edit, body.exclude, body.add, body.note))


@router.post("/datasets/{id}/upload")
async def upload_version(
    request: Request, store: TheStore, id: str, file: UploadFile, wait: bool = True
) -> DatasetView:
    """The next version, whatever the file is called."""
    dataset = await run_in_threadpool(datasets.upload_dataset, store, file.filename or "", file.file, id)
    return DatasetView.of(await feed_of(request).finished(dataset) if wait else dataset)


@router.get("/datasets/{id}/runs")
def list_runs_of(store: TheStore, id: str) -> list[datasets.DatasetUse]:
    """Of all its versions, newest first."""
    return datasets.uses_of(store, id)


@router.get(
    "/datasets/{id}/download",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
)
def download_dataset(store: TheStore, id: str, format: DownloadFormat = "jsonl") -> Response:
    dataset = records.get(store, Dataset, id)
    stem = re.sub(r"(-v\d+)?\.\w+(\.gz)?$", "", dataset.name).replace("/", "-")
    name = quote(f"{stem}-v{dataset.version}.{format}")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    pieces = written_as(editing.table_of(store, dataset), format)
    return StreamingResponse(pieces, headers=headers, media_type=MEDIA_TYPES[format])
