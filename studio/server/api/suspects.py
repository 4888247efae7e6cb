"""The JSON API for a run's suspect rows."""

from fastapi import APIRouter

from ...service.suspects import RunSuspects, suspects_of
from ..dependencies import TheStore

router = APIRouter()


@router.get("/runs/{id}/suspects")
def get_suspects(store: TheStore, id: str) -> RunSuspects:
    return suspects_of(store, id)
