"""This machine: its cards as they are now, and what takes space on its disks."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from ...jobs import cards
from ..dependencies import TheStore
from .rendering import render

router = APIRouter()


@router.get("/hardware")
def show_hardware(request: Request, store: TheStore) -> Response:
    return render(request, "machine/hardware.html", uses=cards.hardware(store))
