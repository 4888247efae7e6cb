"""Exports: a run's result, written out and checked by a job. Only one that passed is ever handed over."""

import re
import shutil
from pathlib import Path

from sqlmodel import Session, col, select
from zipstream import ZipStream

from ..errors import ConflictError, InputError, NotFoundError
from ..store import history
from ..store.database import Store
from ..store.tables import Export, Status
from . import states
from .runs import find_run, get_run


def start_export(store: Store, run_id_or_name: str, format: str) -> Export:
    """A run has one export of each format. One that is under way, or that passed, is given back."""
    with store.write() as session:
        run = find_run(session, run_id_or_name)
        if run.status != Status.finished or run.prepared is None:
            raise ConflictError(f"{run.name} is {run.status}. Only a finished run can be exported.")
        if format not in run.prepared.exports:
            offered = " or ".join(run.prepared.exports)
            raise InputError(f"{run.name} cannot be exported as {format}. Choose {offered}.")
        export = session.exec(select(Export).where(Export.run_id == run.id, Export.format == format)).first()
        if export and (export.active or (export.verified and store.folder(export).result.is_dir())):
            return export
        export = export or Export(run_id=run.id, format=format)
        export.report = None
        states.enqueue(session, export)
    return export


def get_export(store: Store, id: str) -> Export:
    with store.read() as session:
        return _find(session, id)


def _find(session: Session, id: str) -> Export:
    if export := session.get(Export, id):
        return export
    raise NotFoundError(f"There is no export {id}. Export the run again.")


def list_exports(store: Store, run_id_or_name: str) -> list[Export]:
    with store.read() as session:
        run = find_run(session, run_id_or_name)
        return list(session.exec(select(Export).where(Export.run_id == run.id).order_by(col(Export.format))))


def stop_export(store: Store, id: str) -> Export:
    with store.write() as session:
        export = _find(session, id)
        if export.active:
            states.request_stop(session, export)
    return export


def delete_export(store: Store, id: str) -> None:
    with store.write() as session:
        export = _find(session, id)
        if export.active:
            raise ConflictError("This export is under way. Stop it, then delete it.")
        history.forget(session, export)
        session.delete(export)
    shutil.rmtree(store.folder(export).path, ignore_errors=True)


def verified_folder(store: Store, export: Export) -> Path:
    if export.active:
        raise ConflictError("This export is not ready. Wait until it has finished.")
    if not export.verified:
        raise ConflictError(export.error or "This export was stopped. Export the run again.")
    folder = store.folder(export).result
    if not folder.is_dir():
        raise NotFoundError("This export's files are gone. Export the run again.")
    return folder


def zip_export(store: Store, id: str) -> tuple[str, ZipStream]:
    """A file name, and a zip of known length that is made as it is read. Weights do not compress."""
    export = get_export(store, id)
    folder = verified_folder(store, export)
    archive = ZipStream(sized=True)
    for path in sorted(folder.iterdir()):
        archive.add_path(path)
    name = re.sub(r"[^\w.]+", "-", get_run(store, export.run_id).name).strip("-.") or export.run_id
    return f"{name}-{export.format}.zip", archive
