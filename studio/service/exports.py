"""Exports and pushes: a run's result, written and checked by a job. One that fails a check is withheld."""

import hashlib
import re
import shutil
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from sqlmodel import col, select
from zipstream import ZipStream

from ..errors import ConflictError, InputError, NotFoundError
from ..files import bytes_in, files_in
from ..models.catalog import HUB_ID
from ..models.llama_cpp import require_llama_cpp
from ..protocol.specs import DEFAULT_QUANTISATION, Quantisation
from ..queue import devices, kinds, states
from ..store import adapters
from ..store.database import Store
from ..store.tables import Export, Fetch, Push, Run, Status
from . import records
from .removals import Removals
from .runs import find_run, get_run

IN_ORDER = (col(Export.format), col(Export.checkpoint), col(Export.quantisation))
FETCH_ID = "llama-cpp"


def start_export(
    store: Store,
    run_id_or_name: str,
    format: str,
    quantisation: str | None = None,
    checkpoint: int | None = None,
) -> Export:
    """The same export is made once: one that is under way, or that passed, is given back.

    One that could not be checked is made again, since there may be room now.
    """
    quantisation = _quantisation_for(format, quantisation)
    with store.write() as session:
        run = find_run(session, run_id_or_name)
        same = {"run_id": run.id, "format": format, "quantisation": quantisation, "checkpoint": checkpoint}
        export = session.exec(select(Export).filter_by(**same)).first()
        if export and (export.active or (export.verified and store.folder(export).result.is_dir())):
            return export
        if export and records.under_way(session, Push, export_id=export.id):
            return export
        adapters.check_has_weights(store, run, checkpoint)
        _check_format(run, format)
        # Checking again starts by removing the files.
        if export and export.downloadable and (why := Removals(store, session).why_not_again(export)):
            raise ConflictError(f"This export cannot be made again, since {why}.")
        export = export or Export.model_validate(same)
        export.report = None
        # An adapter is only copied, so it waits for nothing.
        at_once = format == "adapter" and devices.all_wanted(states.active_jobs(session))
        export.stage = "export_now" if at_once else "export"
        states.enqueue(session, export)
    return export


def _quantisation_for(format: str, wanted: str | None) -> str | None:
    if format != "gguf" and wanted:
        raise InputError("Only GGUF has a quantisation. Leave it out, or choose the format gguf.")
    if wanted and wanted not in (known := get_args(Quantisation)):
        raise InputError(f"There is no quantisation {wanted}. Choose {' or '.join(known)}.")
    return (wanted or DEFAULT_QUANTISATION) if format == "gguf" else None


def _check_format(run: Run, format: str) -> None:
    if run.prepared is None:
        return  # Its stored plan cannot be read. The export job refuses what cannot be made.
    if format not in run.prepared.exports:
        reason = next((f" {why}" for one, why in run.prepared.export_limits.items() if one == format), "")
        offered = " or ".join(run.prepared.exports)
        raise InputError(f"{run.name} cannot be exported as {format}.{reason} Choose {offered}.")
    if format == "gguf":
        require_llama_cpp()


def kept_checkpoints(store: Store, run_id_or_name: str) -> list[int]:
    return store.folder(get_run(store, run_id_or_name)).kept_steps()


@dataclass(frozen=True)
class AdapterEntry:
    run: Run
    size_bytes: int
    exports: list[Export]


def list_adapters(store: Store) -> list[AdapterEntry]:
    """What each finished run made, newest first. For a full run that is a whole model."""
    exports = defaultdict(list)
    with store.read() as session:
        stored = adapters.stored_bytes(session)
        for export in session.exec(select(Export).order_by(*IN_ORDER)):
            exports[export.run_id].append(export)
        finished = select(Run).where(Run.status == Status.finished).order_by(col(Run.ended_at).desc())
        return [
            AdapterEntry(run, stored.get(run.id) or bytes_in(store.folder(run).result), exports[run.id])
            for run in session.exec(finished)
        ]


def list_exports(store: Store, run_id_or_name: str) -> list[Export]:
    with store.read() as session:
        run = find_run(session, run_id_or_name)
        return list(session.exec(select(Export).where(Export.run_id == run.id).order_by(*IN_ORDER)))


def delete_export(store: Store, id: str) -> None:
    with store.write() as session:
        export = kinds.find(session, Export, id)
        Removals(store, session).of_export(export).check()
        records.forget(session, export)
    shutil.rmtree(store.folder(export).path, ignore_errors=True)


def verified_folder(store: Store, export: Export) -> Path:
    """Of an export that failed no check."""
    if export.active:
        raise ConflictError("This export is not ready. Wait until it has finished.")
    if not export.downloadable:
        raise ConflictError(export.error or "This export was stopped. Export the run again.")
    folder = store.folder(export).result
    if not folder.is_dir():
        raise NotFoundError("This export's files are gone. Export the run again.")
    return folder


def export_files(store: Store, export: Export) -> dict[str, Path]:
    """An export's files, by their names in it."""
    folder = verified_folder(store, export)
    return {path.relative_to(folder).as_posix(): path for path in files_in(folder)}


def file_sizes(store: Store, id: str) -> dict[str, int]:
    files = export_files(store, records.get(store, Export, id))
    return {name: path.stat().st_size for name, path in files.items()}


def export_file(store: Store, id: str, name: str) -> Path:
    files = export_files(store, records.get(store, Export, id))
    if name not in files:
        raise NotFoundError(f"This export has no file {name}. It has {', '.join(files)}.")
    return files[name]


@dataclass(frozen=True)
class Archive:
    name: str
    # Of known length, and made as it is read. Weights do not compress.
    content: ZipStream
    # The same for as long as the bytes are, so that a download can resume.
    version: str


def zip_export(store: Store, id: str) -> Archive:
    export = records.get(store, Export, id)
    content, version = ZipStream(sized=True), hashlib.sha256()
    for name, path in export_files(store, export).items():
        content.add_path(path, name)
        file = path.stat()
        # A zip holds each file's mode, and its time in the local zone.
        known_by = name, file.st_size, file.st_mode, file.st_mtime_ns, time.ctime(file.st_mtime)
        version.update(repr(known_by).encode())
    run = re.sub(r"[^\w.]+", "-", get_run(store, export.run_id).name).strip("-.") or export.run_id
    parts = (run, export.checkpoint and f"step-{export.checkpoint}", export.format, export.quantisation)
    return Archive("-".join(str(part) for part in parts if part) + ".zip", content, version.hexdigest()[:32])


def repo_name(text: str) -> str:
    if not HUB_ID.fullmatch(text.strip()):
        raise InputError(
            "Name the repository as in your-name/my-model, with letters, digits, - _ and . alone."
        )
    return text.strip()


def start_push(store: Store, export_id: str, repo: str, private: bool = True) -> Push:
    """The same push, if it is still under way, is given back."""
    repo = repo_name(repo)
    export = records.get(store, Export, export_id)
    verified_folder(store, export)
    same = {"export_id": export.id, "run_id": export.run_id, "repo": repo, "private": private}
    with store.write() as session:
        find_run(session, export.run_id)
        if earlier := records.under_way(session, Push, **same):
            return earlier
        push = Push.model_validate(same)
        states.enqueue(session, push)
    return push


def start_fetch(store: Store) -> Fetch:
    with store.write() as session:
        fetch = session.get(Fetch, FETCH_ID) or Fetch(id=FETCH_ID, status=Status.stopped)
        if not fetch.active:
            states.enqueue(session, fetch)
    return fetch


def latest_fetch(store: Store) -> Fetch | None:
    with store.read() as session:
        return session.get(Fetch, FETCH_ID)


def stop_fetch(store: Store) -> None:
    states.stop_if_active(store, Fetch, FETCH_ID)
