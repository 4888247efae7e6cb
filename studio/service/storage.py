"""What takes space on the disks, and giving it back."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from huggingface_hub import constants, errors, scan_cache_dir
from pydantic import BaseModel
from sqlmodel import Session, col, select

from ..data.editing import shared_bytes
from ..errors import NotFoundError, TuneloftError
from ..files import bytes_in, nearest_existing
from ..protocol.generation import REPLIES_FILE
from ..protocol.job_folder import JobFolder
from ..queue import kinds
from ..store import adapters
from ..store.database import Store, table_folder
from ..store.tables import JOB_ID, JOB_TABLES, Dataset, Evaluation, Export, Generation, Run
from . import datasets, evaluations, exports, generating, runs
from .removals import Removal, Removals

Kind = Literal[
    "cache",
    "leftovers",
    "orphan",
    "checkpoints",
    "export",
    "run",
    "scoring",
    "generation",
    "dataset",
    "model",
    "base",
]
# A job's folder is made a moment before its row, and an upload takes a while.
LEFT_OVER_AFTER_SECONDS = 24 * 3600
# What a folder without a record may hold that took work to make.
OF_VALUE = ("result", "checkpoints", "table.json", REPLIES_FILE)
# For the kinds that have a row in the database.
DELETE: dict[str, Callable[[Store, str], None]] = {
    "run": runs.delete_run,
    "export": exports.delete_export,
    "scoring": evaluations.delete_evaluation,
    "generation": generating.delete_generation,
    "dataset": datasets.delete_dataset,
}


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
    # If it is in use, by what.
    obstacle: str | None = None


class Disk(BaseModel):
    path: Path
    holds: str
    total_bytes: int
    free_bytes: int


class Usage(BaseModel):
    disks: list[Disk]
    # Largest first.
    items: list[Item]


@dataclass(frozen=True)
class Holding:
    """Something that can be freed."""

    kind: Kind
    id: str
    removal: Removal
    places: list[Path]
    # What it takes beside those folders, or less than them.
    more_bytes: Callable[[], int] = int
    run_id: str | None = None

    @property
    def item(self) -> Item:
        return Item(
            key=f"{self.kind}:{self.id}" if self.id else self.kind,
            kind=self.kind,
            size_bytes=max(sum(map(bytes_in, self.places)) + self.more_bytes(), 0),
            in_use=bool(self.removal.obstacle),
            run_id=self.run_id,
            **self.removal.model_dump(),
        )


def usage(store: Store) -> Usage:
    with store.read() as session:
        items = [holding.item for holding in Inventory(store, session)]
    items = sorted((item for item in items if item.size_bytes), key=lambda item: -item.size_bytes)
    return Usage(disks=_disks(store), items=items)


def removal_of(store: Store, key: str) -> Removal:
    """What `free` would cost, and whether it would be refused."""
    with store.read() as session:
        return Inventory(store, session).find(key).removal


def free(store: Store, key: str) -> None:
    kind, _, id = key.partition(":")
    if kind in DELETE:
        DELETE[kind](store, id)
        return
    only_copies = _only_sound_copies(store) if key == "cache" else {}
    # Nothing is written, so this works on a full disk. No job can be queued or launched meanwhile.
    with store.write() as session:
        holding = Inventory(store, session).find(key)
        holding.removal.check()
        if kind == "model":
            scan_cache_dir(constants.HF_HUB_CACHE).delete_revisions(id).execute()
        for place in set(holding.places) - only_copies.keys():
            shutil.rmtree(place, ignore_errors=True)
    if only_copies:
        kept = "; ".join(f"{name}, in {folder}" for folder, name in only_copies.items())
        raise TuneloftError(
            f"The cache was freed but for adapters whose copy in the database fails its checksum: {kept}. "
            "Export them, since the database is damaged."
        )


def _only_sound_copies(store: Store) -> dict[Path, str]:
    """The cached adapters that could not be made again, with their runs' names."""
    cache = adapters.cache_of_adapters(store)
    with store.read() as session:
        stored = session.exec(select(Run.id, Run.name).where(col(Run.adapter_stored))).all()
        cached = [(id, name) for id, name in stored if (cache / id).is_dir()]
        return {cache / id: name for id, name in cached if not adapters.is_sound(session, id)}


class Inventory:
    def __init__(self, store: Store, session: Session) -> None:
        self._store, self._session, self._removals = store, session, Removals(store, session)

    def __iter__(self) -> Iterator[Holding]:
        for run in self._session.exec(select(Run)).all():
            yield from (self._checkpoints(run), self._run(run))
        yield from map(self._export, self._session.exec(select(Export)).all())
        yield from map(self._evaluation, self._session.exec(select(Evaluation)).all())
        yield from map(self._generation, self._session.exec(select(Generation)).all())
        yield from map(self._dataset, self._session.exec(select(Dataset)).all())
        yield from self._without_rows()

    def find(self, key: str) -> Holding:
        session, (kind, _, id) = self._session, key.partition(":")
        with_rows: dict[str, Callable[[], Holding]] = {
            "run": lambda: self._run(runs.find_run(session, id)),
            "checkpoints": lambda: self._checkpoints(runs.find_run(session, id)),
            "export": lambda: self._export(kinds.find(session, Export, id)),
            "scoring": lambda: self._evaluation(kinds.find(session, Evaluation, id)),
            "generation": lambda: self._generation(kinds.find(session, Generation, id)),
            "dataset": lambda: self._dataset(kinds.find(session, Dataset, id)),
        }
        if kind in with_rows:
            return with_rows[kind]()
        if found := next((one for one in self._without_rows() if (one.kind, one.id) == (kind, id)), None):
            return found
        raise NotFoundError(f"Nothing is stored as {key}. `tuneloft storage` lists what is.")

    def _run(self, run: Run) -> Holding:
        folder = self._store.folder(run)

        def more_bytes() -> int:
            return self._adapter_bytes.get(run.id, 0) - bytes_in(folder.checkpoints)

        return Holding("run", run.id, self._removals.of_run(run), [folder.path], more_bytes, run.id)

    def _checkpoints(self, run: Run) -> Holding:
        places = [self._store.folder(run).checkpoints]
        return Holding("checkpoints", run.id, self._removals.of_checkpoints(run), places, run_id=run.id)

    def _export(self, export: Export) -> Holding:
        places = [self._store.folder(export).path]
        return Holding("export", export.id, self._removals.of_export(export), places, run_id=export.run_id)

    def _evaluation(self, job: Evaluation) -> Holding:
        places = [self._store.folder(job).path]
        return Holding("scoring", job.id, self._removals.of_evaluation(job), places, run_id=job.run_id)

    def _generation(self, job: Generation) -> Holding:
        return Holding("generation", job.id, generating.removal_of(job), [self._store.folder(job).path])

    def _dataset(self, dataset: Dataset) -> Holding:
        places = [table_folder(self._store, dataset.id), self._store.folder(dataset).path]

        def more_bytes() -> int:
            # Rows that versions share are counted once, with the oldest.
            sharing = self._removals.sharing_rows_with(dataset)
            return -shared_bytes(places[0]) if sharing and sharing[0].version < dataset.version else 0

        return Holding("dataset", dataset.id, self._removals.of_dataset(dataset), places, more_bytes)

    @cached_property
    def _adapter_bytes(self) -> dict[str, int]:
        return adapters.stored_bytes(self._session)

    def _without_rows(self) -> Iterator[Holding]:
        home, removals, cache = self._store.home, self._removals, adapters.cache_of_adapters(self._store)
        stored = set(self._session.exec(select(Run.id).where(col(Run.adapter_stored))))
        # The server receives uploads there.
        caches = [path for path in home.cache.glob("*") if path not in (cache, home.cache / "uploads")]
        caches += [path for path in cache.glob("*/") if path.name in stored]
        yield Holding("cache", "", removals.of_cache(), caches)

        orphans = {path.name: [path] for path in cache.glob("*/") if path.name not in stored}
        leftovers = [*home.root.glob("restore-*"), *home.jobs.glob("restore-*"), *home.jobs.glob("upload-*")]
        for path in self._folders_without_rows():
            if JobFolder(path).kept_as_base.exists():
                yield Holding("base", path.name, removals.of_kept_base(path.name), [path])
            elif not path.is_relative_to(home.root):
                continue  # Job folders elsewhere may be shared with another home.
            elif removals.based_in(path) or any((path / name).exists() for name in OF_VALUE):
                orphans.setdefault(path.name, []).append(path)
            else:
                leftovers.append(path)
        for id, places in orphans.items():
            yield Holding("orphan", id, removals.of_orphan(id, places), places)
        before = time.time() - LEFT_OVER_AFTER_SECONDS
        old = [path for path in leftovers if _changed_at(path) < before]
        yield Holding("leftovers", "", removals.of_leftovers(), old)
        yield from self._models()

    def _folders_without_rows(self) -> list[Path]:
        known = {id for table in JOB_TABLES for id in self._session.exec(select(table.id))}
        found = (*self._store.home.datasets.glob("*"), *self._store.home.jobs.glob("*"))
        return [path for path in found if JOB_ID.fullmatch(path.name) and path.name not in known]

    def _models(self) -> Iterator[Holding]:
        """Only those that runs here have used: other programs share Hugging Face's cache."""
        used = {run.commit for run in self._removals.runs.values() if run.commit}
        with contextlib.suppress(errors.CacheNotFound):
            for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos if used else ():
                for one in (one for one in repo.revisions if one.commit_hash in used):
                    removal = self._removals.of_model(repo.repo_id, one.commit_hash, one.snapshot_path)
                    yield Holding("model", one.commit_hash, removal, [], partial(int, one.size_on_disk))


def _disks(store: Store) -> list[Disk]:
    places = {
        "the database": store.home.root,
        "jobs": store.home.jobs,
        "models": Path(constants.HF_HUB_CACHE),
    }
    disks: dict[int, Disk] = {}
    for holds, path in places.items():
        nearest = nearest_existing(path)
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
