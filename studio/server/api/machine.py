"""The JSON API for where jobs run and are kept: devices, clusters and disks."""

from fastapi import APIRouter

from ...queue import devices
from ...service import storage
from ...service.removals import Removal
from ...service.runs import Submission, submission_of
from ..dependencies import TheStore

router = APIRouter()


@router.get("/hardware")
def get_hardware(store: TheStore) -> list[devices.DeviceUse]:
    return devices.hardware(store)


@router.get("/runs/{id}/submission")
def get_submission(store: TheStore, id: str) -> Submission:
    return submission_of(store, id)


@router.get("/storage")
def get_storage(store: TheStore) -> storage.Usage:
    return storage.usage(store)


@router.get("/storage/{key}")
def get_removal(store: TheStore, key: str) -> Removal:
    return storage.removal_of(store, key)


@router.delete("/storage/{key}", status_code=204)
def free_storage(store: TheStore, key: str) -> None:
    storage.free(store, key)
