"""Finished adapters live in the database. Their folders are a cache."""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock
from sqlmodel import Session, col, delete, func, select

from ..errors import ConflictError, InputError, TuneloftError
from ..files import files_in
from .database import Store
from .tables import AdapterChunk, Run, Status

CHUNK_BYTES = 4 * 2**20


def store_adapter(store: Store, run: Run) -> None:
    """Copy the run's result in, one short transaction for each chunk. Safe to repeat after a crash."""
    folder = store.folder(run).result
    if not run.adapter_stored:
        discard_chunks(store, run)
        for path in files_in(folder):
            _store_file(store, run, path, path.relative_to(folder).as_posix())
        with store.write() as session:
            session.get_one(Run, run.id).adapter_stored = True
    cached = cache_folder(store, run)
    cached.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.rename(cached)
    except OSError:
        # The jobs are on another disk. The cache is filled when it is first needed.
        shutil.rmtree(folder, ignore_errors=True)


def _store_file(store: Store, run: Run, path: Path, name: str) -> None:
    with path.open("rb") as file:
        # An empty file has one empty chunk.
        for position in range(0, max(path.stat().st_size, 1), CHUNK_BYTES):
            content = file.read(CHUNK_BYTES)
            digest = hashlib.sha256(content).hexdigest()
            with store.write() as session:
                session.add(
                    AdapterChunk(run_id=run.id, path=name, position=position, sha256=digest, content=content)
                )


def discard_chunks(store: Store, run: Run) -> None:
    with store.write() as session:
        session.exec(delete(AdapterChunk).where(col(AdapterChunk.run_id) == run.id))


def stored_bytes(session: Session) -> dict[str, int]:
    """By the run's id."""
    sizes = select(AdapterChunk.run_id, func.sum(func.length(AdapterChunk.content)))
    return dict(session.exec(sizes.group_by(AdapterChunk.run_id)).all())


def is_sound(session: Session, run_id: str) -> bool:
    """Whether the run's folder could be rebuilt."""
    chunks = select(AdapterChunk.sha256, AdapterChunk.content).where(AdapterChunk.run_id == run_id)
    rows = session.exec(chunks.execution_options(yield_per=1))
    return {hashlib.sha256(content).hexdigest() == digest for digest, content in rows} == {True}


def cache_of_adapters(store: Store) -> Path:
    return store.home.cache / "adapters"


def cache_folder(store: Store, run: Run) -> Path:
    return cache_of_adapters(store) / run.id


def result_folder(store: Store, run: Run) -> Path:
    """The folder of a finished run's adapter or weights, rebuilt if files are missing from the cache."""
    if not run.adapter_stored:
        folder = store.folder(run).result
        if not folder.is_dir():
            raise TuneloftError(
                f"The weights of {run.name} are gone from {folder}. Put them back, or clone it."
            )
        return folder
    folder = cache_folder(store, run)
    with store.read() as session:
        sizes = session.exec(
            select(AdapterChunk.path, func.sum(func.length(AdapterChunk.content)))
            .where(AdapterChunk.run_id == run.id)
            .group_by(AdapterChunk.path)
        ).all()
    with FileLock(folder.parent / "rebuild.lock"):
        for name, size in sizes:
            path = folder / name
            if not path.is_file() or path.stat().st_size != size:
                _rebuild_file(store, run, name, path)
    return folder


def weights_folder(store: Store, run: Run, checkpoint: int | None = None) -> Path:
    """The run's result, or the checkpoint that it kept at that step."""
    check_has_weights(store, run, checkpoint)
    return result_folder(store, run) if checkpoint is None else store.folder(run).checkpoint(checkpoint)


def check_has_weights(store: Store, run: Run, checkpoint: int | None) -> None:
    steps = store.folder(run).kept_steps()
    kept = f"It has checkpoints at these steps: {', '.join(map(str, steps))}." if steps else ""
    if checkpoint is None and run.status != Status.finished:
        raise ConflictError(f"{run.name} is {run.status}. Only a finished run has a result. {kept}".strip())
    if checkpoint is not None and checkpoint not in steps:
        advice = kept or "Set keep_checkpoints in a recipe to have some kept after the run."
        raise InputError(f"{run.name} has no checkpoint at step {checkpoint}. {advice}")


def _rebuild_file(store: Store, run: Run, name: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    chunks = (
        select(AdapterChunk.sha256, AdapterChunk.content)
        .where(AdapterChunk.run_id == run.id, AdapterChunk.path == name)
        .order_by(col(AdapterChunk.position))
        .execution_options(yield_per=1)
    )
    with store.read() as session, path.open("wb") as file:
        for digest, content in session.exec(chunks):
            if hashlib.sha256(content).hexdigest() != digest:
                path.unlink()
                raise TuneloftError(
                    f"The stored copy of {name} in {run.name} fails its checksum: "
                    "the database is damaged. Clone the run to train it again."
                )
            file.write(content)
