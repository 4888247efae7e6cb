"""What takes space on the disks, and giving it back."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from huggingface_hub import constants, errors, scan_cache_dir
from pydantic import BaseModel
from sqlmodel import Session, select

from ..disk import bytes_in
from ..errors import ConflictError, NotFoundError
from ..store.adapters import stored_bytes
from ..store.database import Store
from ..store.tables import JOB_ID, JOB_TABLES, Dataset, DataUser, Export, Job, Run, Status
from . import datasets, exports, runs, states

Kind = Literal["cache", "leftovers", "checkpoints", "export", "run", "dataset", "model"]
# A job's folder is made a moment before its row, and an upload takes a while.
LEFT_OVER_AFTER_SECONDS = 24 * 3600


class Item(BaseModel):
    # For `free`.
    key: str
    kind: Kind
    title: str
    size_bytes: int
    # What freeing it costs.
    consequence: str
    in_use: bool
    run_id: str | None = None


class Disk(BaseModel):
    path: Path
    holds: str
    total_bytes: int
    free_bytes: int


class Usage(BaseModel):
    disks: list[Disk]
    # Largest first.
    items: list[Item]


def usage(store: Store) -> Usage:
    with store.read() as session:
        active, all_runs = states.active_jobs(session), session.exec(select(Run)).all()
        items = [
            *_rebuildable(store, session, active),
            *_of_runs(store, session, active, all_runs),
            *_of_datasets(store, session, active),
            *_of_models(active, all_runs),
        ]
    items = sorted((item for item in items if item.size_bytes), key=lambda item: -item.size_bytes)
    return Usage(disks=_disks(store), items=items)


def free(store: Store, key: str) -> None:
    kind, _, id = key.partition(":")
    if kind in ("run", "export", "dataset"):
        delete = {"run": runs.delete_run, "export": exports.delete_export, "dataset": datasets.delete_dataset}
        delete[kind](store, id)
        return
    # Nothing is written, so this works on a full disk. No job can be queued or launched meanwhile.
    with store.write() as session:
        active = states.active_jobs(session)
        if kind == "checkpoints":
            run = runs.find_run(session, id)
            _remove([store.folder(run).checkpoints], in_use=run.id in _runs_in_use(active))
        elif key == "cache":
            _remove(_caches(store), in_use=bool(active))
        elif key == "leftovers":
            _remove(_leftovers(store, session), in_use=False)
        else:
            models = {model.key: model for model in _of_models(active, session.exec(select(Run)).all())}
            if key not in models:
                raise NotFoundError(f"Nothing is stored as {key}. `tuneloft storage` lists what is.")
            if models[key].in_use:
                raise ConflictError("A job or an unfinished run needs this model. Finish or delete it first.")
            scan_cache_dir(constants.HF_HUB_CACHE).delete_revisions(id).execute()


def _remove(places: Sequence[Path], in_use: bool) -> None:
    if in_use:
        raise ConflictError("A job is using this. Let it end, or stop it, then try again.")
    for place in places:
        shutil.rmtree(place, ignore_errors=True)


def _item(
    kind: Kind, id: str, title: str, size: int, in_use: bool, consequence: str, run: Run | None = None
) -> Item:
    return Item(
        key=f"{kind}:{id}" if id else kind,
        kind=kind,
        title=title,
        size_bytes=size,
        consequence=consequence,
        in_use=in_use,
        run_id=run.id if run else None,
    )


def _rebuildable(store: Store, session: Session, active: list[Job]) -> Iterator[Item]:
    title, cost = "Tokens, adapter folders and compiled kernels", "They are made again when they are needed."
    yield _item("cache", "", title, sum(map(bytes_in, _caches(store))), bool(active), cost)
    title, cost = "Left by interrupted uploads and deletions", "Nothing in this studio uses them."
    yield _item("leftovers", "", title, sum(map(bytes_in, _leftovers(store, session))), False, cost)


def _caches(store: Store) -> list[Path]:
    # The server receives uploads there.
    return [path for path in store.home.cache.glob("*") if path.name != "uploads"]


def _leftovers(store: Store, session: Session) -> list[Path]:
    home = store.home
    known = {id for table in JOB_TABLES for id in session.exec(select(table.id))}
    found = [*home.root.glob("restore-*"), *home.jobs.glob("restore-*"), *home.jobs.glob("upload-*")]
    # Job folders elsewhere may be shared with another home.
    for parent in (home.datasets, home.jobs):
        if parent.is_relative_to(home.root):
            found += [path for path in parent.glob("*") if JOB_ID.fullmatch(path.name)]
    before = time.time() - LEFT_OVER_AFTER_SECONDS
    return [path for path in found if path.name not in known and _changed_at(path) < before]


def _runs_in_use(active: list[Job]) -> set[str]:
    return {getattr(job, "run_id", job.id) for job in active}


def _of_runs(store: Store, session: Session, active: list[Job], all_runs: Sequence[Run]) -> Iterator[Item]:
    adapters, busy = stored_bytes(session), _runs_in_use(active)
    for run in all_runs:
        folder, in_use = store.folder(run), run.id in busy
        checkpoints = bytes_in(folder.checkpoints)
        cost = "The result stays." if run.status == Status.finished else "Resuming starts at the first step."
        yield _item("checkpoints", run.id, f"Checkpoints of {run.name}", checkpoints, in_use, cost, run)
        rest = max(bytes_in(folder.path) - checkpoints, 0) + adapters.get(run.id, 0)
        cost = "Deletes the run for good, with its result, metrics, checkpoints and exports."
        yield _item("run", run.id, run.name, rest, in_use, cost, run)
    by_id = {run.id: run for run in all_runs}
    for export in session.exec(select(Export)):
        run, what = by_id[export.run_id], " ".join(filter(None, [export.format, export.quantisation]))
        in_use = export.active or any(getattr(job, "export_id", None) == export.id for job in active)
        size, cost = bytes_in(store.folder(export).path), "The run can be exported again."
        yield _item("export", export.id, f"Export of {run.name} ({what})", size, in_use, cost, run)


def _of_datasets(store: Store, session: Session, active: list[Job]) -> Iterator[Item]:
    busy = {id for job in active for id in (job.dataset_ids if isinstance(job, DataUser) else [job.id])}
    cost = "Its runs stay, but cloning one needs the file again."
    for dataset in session.exec(select(Dataset)):
        size = bytes_in(datasets.table_folder(store, dataset.id)) + bytes_in(store.folder(dataset).path)
        yield _item("dataset", dataset.id, dataset.name, size, dataset.id in busy, cost)


def _of_models(active: list[Job], all_runs: Sequence[Run]) -> Iterator[Item]:
    """Only those that runs here have used: other programs share Hugging Face's cache."""
    used = {run.prepared.model.commit for run in all_runs if run.prepared}
    needed = {run.prepared.model.commit for run in all_runs if run.prepared and run.status != Status.finished}
    cost = "It is downloaded again when it is needed, also by other programs that use it."
    with contextlib.suppress(errors.CacheNotFound):
        for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos if used else ():
            for one in (one for one in repo.revisions if one.commit_hash in used):
                in_use = bool(active) or one.commit_hash in needed
                yield _item("model", one.commit_hash, repo.repo_id, one.size_on_disk, in_use, cost)


def _disks(store: Store) -> list[Disk]:
    places = {
        "the database": store.home.root,
        "jobs": store.home.jobs,
        "models": Path(constants.HF_HUB_CACHE),
    }
    disks: dict[int, Disk] = {}
    for holds, path in places.items():
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        if disk := disks.get(nearest.stat().st_dev):
            disk.holds += f", {holds}"
        else:
            total, _, room = shutil.disk_usage(nearest)
            disks[nearest.stat().st_dev] = Disk(path=path, holds=holds, total_bytes=total, free_bytes=room)
    return list(disks.values())


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return time.time()
