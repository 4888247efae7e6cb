"""What a generation's worker is given, and how its rows become a dataset."""

import shutil
from itertools import count
from pathlib import Path

from sqlmodel import Session, select

from ..data.table import TableFolder
from ..errors import InputError
from ..files import link_or_copy
from ..openai_client import origin_of
from ..protocol.generation import key_name, rows_file, table_in
from ..protocol.specs import GenerateSpec, GenerateStage
from ..store import adapters
from ..store.database import Store, table_folder
from ..store.json_columns import readable
from ..store.tables import Dataset, Generation, Run, Status
from . import states


def stage_of(job: Generation) -> GenerateStage:
    return "generate" if job.settings.teacher.url else "generate_here"


def spec_of(store: Store, job: Generation) -> GenerateSpec:
    with store.read() as session:
        run = session.get(Run, job.teacher_run_id or "")
    if job.teacher_run_id and run is None:
        raise InputError(f"The teacher, {job.teacher}, has been deleted. Choose another.")
    return GenerateSpec(
        kind=stage_of(job),
        settings=readable(job.settings),
        table=table_folder(store, job.dataset_id),
        source_name=job.dataset_name,
        teacher=job.teacher,
        weights=adapters.weights_folder(store, run) if run else None,
        trial=job.trial,
    )


def add_rows(store: Store, session: Session, job: Generation, id: str) -> None:
    """The worker has read them into a table, under the id that their file would get. Safe to repeat."""
    result, folder = store.folder(job).result, table_folder(store, id)
    known = session.get(Dataset, id)
    if known and (known.active or (known.status == Status.finished and (folder / "table.json").exists())):
        return
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(table_in(result), folder, copy_function=link_or_copy)
    dataset = known or Dataset(id=id, name=_unused_name(session, job), source=str(rows_file(result)))
    dataset.table = TableFolder(folder).table
    session.add(dataset)
    states.end(session, dataset, Status.finished)


def tidy(store: Store, job: Generation) -> None:
    shutil.rmtree(table_in(store.folder(job).result), ignore_errors=True)
    lend_key(store, job, "")


def lend_key(store: Store, job: Generation, key: str) -> None:
    """For a worker that a server launches, with an environment of its own. It is kept until the job ends."""
    if url := job.settings.teacher.url:
        store.home.save_endpoint_key(key_name(job.id, origin_of(url)), key)


def _unused_name(session: Session, job: Generation) -> str:
    kind = "pairs" if job.settings.keep == "pairs" else job.settings.make
    stem = f"{Path(job.dataset_name).name.partition('.')[0][:40] or 'data'}-{kind}"
    names = (f"{stem}-{number}.jsonl" if number > 1 else f"{stem}.jsonl" for number in count(1))
    return next(name for name in names if not session.exec(select(Dataset.id).filter_by(name=name)).first())
