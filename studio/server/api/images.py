"""The JSON API for datasets' images."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response

from ...service import images
from ...service.views import DatasetView
from ..dependencies import TheStore
from ..streams import feed_of

router = APIRouter()


@router.get("/images/{id}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def get_image(store: TheStore, id: str, side: Annotated[int, Query(ge=16, le=4096)] = 256) -> Response:
    """Upright, and within `side` pixels. The id is that of its content, so it never changes."""
    headers = {"Cache-Control": "private, max-age=31536000, immutable"}
    return Response(images.thumbnail(store, id, side), headers=headers, media_type="image/jpeg")


@router.post("/datasets/{id}/fetch-images")
async def fetch_images(
    request: Request, store: TheStore, id: str, allow_private: bool = False, wait: bool = True
) -> DatasetView:
    """The next version, with the images at its web addresses."""
    dataset = await run_in_threadpool(images.fetch_images, store, id, allow_private)
    return DatasetView.of(await feed_of(request).finished(dataset) if wait else dataset)
