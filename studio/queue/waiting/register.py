"""What every process of a home can see: the waiting workers, and the signs that someone will need one."""

import os
import time
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from ...hardware.device import Device
from ...home import Home
from ...protocol.specs import Libraries
from ...protocol.waiting import Readiness, WaitingFolder
from ...units import size
from ..launcher import Worker, is_running

# Someone has opened any page; the wizard; Review, or asked for a plan; a result.
Sign = Literal["visit", "wizard", "review", "result"]
FOR_WHAT: dict[Libraries, str] = {
    "data": "read and prepare data",
    "torch": "score, export or answer",
    "unsloth": "train",
}


def folder_of(home: Home) -> Path:
    return home.root / "waiting"


def note(home: Home, sign: Sign, text: str = "") -> None:
    with suppress(OSError):
        folder_of(home).mkdir(exist_ok=True)
        (folder_of(home) / sign).write_text(text)


def expect_run(home: Home, plan_id: str) -> None:
    """Someone is reading this plan, and may start it."""
    note(home, "review", plan_id)


def forget(home: Home, sign: Sign) -> None:
    with suppress(OSError):
        (folder_of(home) / sign).unlink()


def noted(home: Home, sign: Sign) -> tuple[float, str]:
    """When, by the clock, and with what text."""
    try:
        with (folder_of(home) / sign).open() as file:
            return os.fstat(file.fileno()).st_mtime, file.read()
    except OSError:
        return 0.0, ""


class Listing(BaseModel):
    """What its pool says of a worker that has no job."""

    worker: Worker
    libraries: Libraries
    # The device whose memory it takes.
    device: str
    model: str | None
    # What was free there before it began to import or to load, with what it held already.
    free_before: int
    # By the clock. None while a job is on its way to it.
    leaves_at: float | None


class Listed(NamedTuple):
    place: WaitingFolder
    listing: Listing
    readiness: Readiness


def listed(home: Home) -> list[Listed]:
    found = []
    for place in map(WaitingFolder, sorted(folder_of(home).glob("worker-*"))):
        # One that has a job is not listed.
        with suppress(ValidationError):
            listing = Listing.model_validate_json(place.read("listing") or "")
            if is_running(listing.worker):
                found.append(Listed(place, listing, place.readiness()))
    return found


def has_trainers(home: Home) -> bool:
    return any(one.listing.libraries == "unsloth" for one in listed(home))


def free_for_a_job(workers: list[Listed], name: str, device: Device) -> int:
    """With the memory of the trainers that wait there, since they take the job or give way to it."""
    free = device.free_bytes
    for _, listing, readiness in workers:
        if listing.device == name and listing.libraries == "unsloth":
            settled = readiness.doing == "waiting"
            free = free + readiness.held_bytes if settled else max(free, listing.free_before)
    return min(free, device.total_bytes)


def describe(listing: Listing, readiness: Readiness) -> str:
    purpose = FOR_WHAT[listing.libraries]
    if readiness.doing == "importing":
        doing = f"is importing its libraries, to {purpose}"
    elif readiness.doing == "loading":
        doing = f"is loading {listing.model}"
    else:
        loaded = f", with {listing.model} loaded" if listing.model else ""
        held = f" ({size(readiness.held_bytes)})" if readiness.held_bytes else ""
        doing = f"is waiting to {purpose}{loaded}{held}"
    if listing.leaves_at is None:
        return f"A worker {doing}. Its job is on the way."
    gives_way = "gives way to any job, and " if listing.libraries == "unsloth" else ""
    minutes = max(1, ceil((listing.leaves_at - time.time()) / 60))
    return f"A worker {doing}. It {gives_way}leaves in {minutes} min unless it is needed."
