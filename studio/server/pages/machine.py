"""This machine: its devices as they are now, and what takes space on its disks."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...queue import devices
from ...service import storage
from ..dependencies import Count, TheStore
from .rendering import redirect, render

router = APIRouter()


@router.get("/hardware")
def show_hardware(request: Request, store: TheStore) -> Response:
    return render(request, "machine/hardware.html", uses=devices.hardware(store))


@router.get("/storage")
def show_storage(request: Request, store: TheStore, offset: Count = 0) -> Response:
    return render(request, "machine/storage.html", usage=storage.usage(store), offset=offset)


@router.post("/storage/{key}/free")
def free(request: Request, store: TheStore, key: str) -> Response:
    storage.free(store, key)
    return redirect(request, "/storage")
