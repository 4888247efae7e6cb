"""Which job has which device, and whose turn is next. Without a GPU, the CPU counts as one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta
from functools import cache

from pydantic import BaseModel
from sqlmodel import Session

from ..hardware import detect
from ..hardware.device import MASKS, Device
from ..home import Home
from ..recipe import Recipe, RecipeError
from ..store.database import Store
from ..store.tables import Chat, Job, Run, now
from . import states
from .kinds import kind_of
from .waiting import register

CPU = "cpu"
LIGHT_JOBS_AT_ONCE = 4
# A run that is still being prepared holds its place for this long. After that, a download blocks nobody.
TIME_TO_PREPARE = timedelta(minutes=1)


def name_of(device: Device) -> str:
    """As the visibility variables know it."""
    if device.kind == "cpu":
        return CPU
    return str(device.uuid if device.index is None else device.index)


@cache
def pool() -> dict[str, Device]:
    """The devices that the queue hands out, as they were at the first look."""
    return {name_of(device): device for device in detect.training_devices()}


def check_enough(recipe: Recipe) -> None:
    wanted, here = _asked_for(recipe), len(pool())
    if wanted > here and not recipe.cluster and CPU not in pool():
        why = ", one of them for the vLLM server" if wanted > recipe.processes else ""
        problem = (
            f"This run needs {wanted} GPUs{why}, and the queue has {here} here. "
            "Use fewer, or choose a cluster."
        )
        raise RecipeError({"processes": problem})


def _asked_for(recipe: Recipe) -> int:
    return recipe.processes + (recipe.sampler == "vllm_server")


def needed_by(job: Job) -> int:
    """Now or, for a run that is still being prepared, soon."""
    if isinstance(job, Run):
        return 0 if job.recipe.cluster else min(_asked_for(job.recipe), len(pool()))
    return int(job.stage in states.ON_DEVICE)


def unheld(jobs: Sequence[Job]) -> list[str]:
    held = {name for job in jobs for name in job.cards or ()}
    return [name for name in pool() if name not in held]


def choose(job: Job, free: Collection[str], ready: str | None = None) -> list[str] | None:
    """The emptiest of the free devices, or None if the job had better wait for others.

    On the device that is `ready`, a worker is waiting for such a job.
    """
    wanted = needed_by(job)
    if len(pool()) == 1:
        return list(free)
    if wanted == 1 and ready and ready in free:
        return [ready]
    room = _free_bytes()
    chosen = sorted(free, key=lambda name: -room.get(name, 0))[:wanted]
    planned = job.prepared.plan.execution.peak_bytes if isinstance(job, Run) and job.prepared else 0
    # Another program may be filling a GPU. Waiting helps only while our own jobs hold some.
    if room.get(chosen[-1], 0) < planned and len(free) < len(pool()):
        return None
    return [name for name in pool() if name in chosen]


def _free_bytes() -> dict[str, int]:
    return {name_of(device): device.free_bytes for device in detect.training_devices()}


def free_for_jobs(home: Home) -> dict[str, int]:
    """The memory that a job would find on each device."""
    found, waiting = detect.training_devices(), register.listed(home)
    return {name_of(one): register.free_for_a_job(waiting, name_of(one), one) for one in found}


def in_sight_of(job: Job) -> dict[str, str | None]:
    """A plan is made for the first device in sight, so that is the emptiest."""
    if job.stage == "chat_beside":
        return dict.fromkeys(MASKS, "")
    if job.stage == "prepare" and len(pool()) > 1:
        room = _free_bytes()
        return mask_for(sorted(pool(), key=lambda name: -room.get(name, 0)))
    return mask_for(job.cards) if job.cards else {}


def mask_for(names: Sequence[str]) -> dict[str, str | None]:
    """The changes to an environment that leave only these GPUs in sight. None unsets."""
    kind = pool()[names[0]].kind
    if kind == "cuda":
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if kind == "rocm":
        # The other two would count within what ROCR leaves.
        hidden = dict.fromkeys(["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
        return {**hidden, "ROCR_VISIBLE_DEVICES": ",".join(names)}
    return {}


def rivals_of_chat(jobs: Sequence[Job]) -> list[Job]:
    """The jobs that the playground makes way for, when they leave no device for it."""
    others = [job for job in jobs if states.on_this_device(job) and not isinstance(job, Chat)]
    return others if others and sum(map(needed_by, others)) >= len(pool()) else []


def all_wanted(jobs: Sequence[Job]) -> bool:
    """Whether one more job would have to wait for a device. The playground makes way."""
    return sum(needed_by(job) for job in jobs if not isinstance(job, Chat)) >= len(pool())


class Holder(BaseModel):
    id: str
    stage: str
    run_id: str | None
    # The run's, or else what the job is.
    name: str


def describe(session: Session, job: Job) -> Holder:
    run_id = kind_of(job).run_id(job)
    run = session.get(Run, run_id) if run_id else None
    name = run.name if run else kind_of(job).title
    return Holder(id=job.id, stage=job.stage, run_id=run_id, name=name)


class DeviceUse(BaseModel):
    device: Device
    job: Holder | None
    # Why the queue never hands it out.
    unused: str | None
    # A sentence about each worker that waits there. It makes way for a job.
    waiting: list[str] = []


def hardware(store: Store) -> list[DeviceUse]:
    """Read afresh: the visible GPUs, then the CPU."""
    with store.read() as session:
        jobs = states.active_jobs(session)
        holders = {name: describe(session, job) for job in jobs for name in job.cards or ()}
    uses, listed = [], register.listed(store.home)
    for device in (*detect.gpus(), detect.cpu()):
        unused = _why_unused(device)
        job = None if unused else holders.get(name_of(device))
        waiting = [register.describe(*one[1:]) for one in listed if one.listing.device == name_of(device)]
        uses.append(DeviceUse(device=device, job=job, unused=unused, waiting=waiting))
    return uses


def _why_unused(device: Device) -> str | None:
    first = next(iter(pool().values()))
    if device.kind == first.kind and name_of(device) in pool():
        return None
    if device.kind == "cpu":
        return "Jobs train on the GPUs. The CPU reads and prepares their data."
    if device.kind != first.kind:
        return "The installed torch does not use this card. `tuneloft doctor` says why."
    variable = "CUDA_VISIBLE_DEVICES" if device.kind == "cuda" else "ROCR_VISIBLE_DEVICES"
    return (
        f"Runs are planned for {first.name}, and this card differs. "
        f"To use it instead, start Tuneloft with {variable}={name_of(device)}."
    )


def due(
    active: Sequence[Job], candidates: Sequence[Job], ready_for: Callable[[Job], str | None] = lambda _: None
) -> Iterator[tuple[Job, list[str] | None]]:
    """The candidates that can be launched now, each with its devices."""
    at_work = sum(job.stage not in states.ON_DEVICE for job in active if job.launched_at)
    light_places, free, promised = LIGHT_JOBS_AT_ONCE - at_work, unheld(active), 0
    for job in candidates:
        if job.stage not in states.ON_DEVICE:
            if now() - job.queued_at < TIME_TO_PREPARE:
                promised += needed_by(job)
            has_place = light_places > 0 or job.stage in ("export_now", "chat_beside")
            if not job.launched_at and has_place and not job.waits_for_data:
                light_places -= 1
                yield job, None
        elif job.launched_at:
            continue
        elif states.on_cluster(job):
            yield job, None
        elif len(free) - promised >= needed_by(job) and (chosen := choose(job, free, ready_for(job))):
            free = [name for name in free if name not in chosen]
            yield job, chosen
        else:
            # Or small jobs could keep a large one waiting for ever.
            promised += needed_by(job)
