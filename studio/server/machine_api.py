"""The JSON API for where jobs run and are kept: devices, clusters and disks."""

from fastapi import APIRouter

from ..jobs import cards, storage
from ..jobs.clusters.submission import Submission, submission_of
from .dependencies import TheStore

router = APIRouter()


@router.get("/hardware")
def get_hardware(store: TheStore) -> list[cards.CardUse]:
    return cards.hardware(store)


@router.get("/runs/{id}/submission")
def get_submission(store: TheStore, id: str) -> Submission:
    return submission_of(store, id)


@router.get("/storage")
def get_storage(store: TheStore) -> storage.Usage:
    return storage.usage(store)


@router.delete("/storage/{key}", status_code=204)
def free_storage(store: TheStore, key: str) -> None:
    storage.free(store, key)
