"""What each kind of worker is given, and what becomes of its result."""

import shutil
from pathlib import Path
from typing import Any, cast

from sqlmodel import Session, col, func, select

from ..data.table import Table
from ..job_folder import ExportFormat, ExportSpec, ImportSpec, PrepareSpec, Spec, TrainSpec
from ..prepared import ExportReport, Prepared
from ..store import adapters, history
from ..store.database import Store, StoreError
from ..store.tables import Dataset, Export, Job, Preparation, Preview, Run, Status
from . import states
from .datasets import table_folder

RUNS_THAT_CORRECT_ESTIMATES = 5


def spec_for(store: Store, job: Job) -> Spec:
    match job:
        case Dataset(from_hub=True):
            table = table_folder(store, job.id)
            return ImportSpec(
                table=table, hub_id=job.source, hub_config=job.hub_config, hub_split=job.hub_split
            )
        case Dataset():
            return ImportSpec(table=table_folder(store, job.id), file=Path(job.source))
        case Run(stage="train"):
            return TrainSpec(recipe=job.recipe)
        case Preparation():
            card = job.card if isinstance(job, Preview) else None
            return PrepareSpec(
                recipe=job.recipe,
                table=table_folder(store, job.dataset_id),
                eval_table=table_folder(store, job.eval_dataset_id) if job.eval_dataset_id else None,
                for_training=isinstance(job, Run),
                card=card,
                past_slowdowns=[] if card else _past_slowdowns(store),
                device_busy=_device_is_busy(store),
            )
        case Export():
            with store.read() as session:
                run = session.get_one(Run, job.run_id)
            return ExportSpec(
                source=adapters.result_folder(store, run), format=cast(ExportFormat, job.format)
            )
    raise AssertionError(job)


def _device_is_busy(store: Store) -> bool:
    with store.read() as session:
        return any(job.stage in states.ON_DEVICE for job in states.active_jobs(session))


def _past_slowdowns(store: Store) -> list[float]:
    with store.read() as session:
        finished = session.exec(
            select(Run.result, func.json_extract(Run.prepared, "$.plan.device.name"))
            .where(Run.status == Status.finished)
            .order_by(col(Run.ended_at).desc())
            .limit(50)
        ).all()
    if not finished:
        return []
    from ..hardware.detect import training_device

    here = training_device().name
    return [
        result["step_seconds"] / result["predicted_step_seconds"]
        for result, device in finished
        if device == here and result and result.get("step_seconds") and result.get("predicted_step_seconds")
    ][:RUNS_THAT_CORRECT_ESTIMATES]


def check_datasets(session: Session, job: Preparation) -> None:
    """Move a job on once its datasets are imported, and until then show their progress as its own."""
    for id in job.dataset_ids:
        dataset = session.get_one(Dataset, id)
        if dataset.active:
            if dataset.progress and dataset.progress != job.progress:
                job.progress = dataset.progress
                history.record(session, job, "progress", dataset.progress)
            return
        if dataset.status != Status.finished:
            states.end(session, job, dataset.status, dataset.error, dataset.bad_input)
            return
    states.wait(session, job, "prepare")


def accept_result(store: Store, job: Job, result: dict[str, Any]) -> None:
    """Safe to repeat, should the dispatcher die half way."""
    if isinstance(job, Run) and job.stage == "train" and result["method"] != "full":
        _store_adapter(store, job)
    with store.write() as session:
        job = session.get_one(type(job), job.id)
        match job:
            case Run(stage="prepare"):
                _await_device(session, job, Prepared.model_validate(result))
                return
            case Run():
                job.result, job.method = result, result["method"]
            case Dataset():
                job.table = Table.model_validate(result)
            case Preview():
                job.prepared = Prepared.model_validate(result)
            case Export():
                job.report = ExportReport.model_validate(result)
                if failed := [
                    f"{check.name}: {check.detail}" for check in job.report.checks if not check.passed
                ]:
                    job.error = "\n".join(failed)
                if not job.report.verified:
                    states.end(
                        session, job, Status.failed, f"The export failed its check.\n{job.error or ''}"
                    )
                    return
        states.end(session, job, Status.finished)


def _await_device(session: Session, run: Run, prepared: Prepared) -> None:
    run.prepared, run.restarts = prepared, 0
    run.total_steps, run.method = prepared.plan.learning.total_steps, prepared.plan.execution.method
    states.wait(session, run, "train")
    if run.stopping:
        states.end(session, run, Status.stopped)


def _store_adapter(store: Store, run: Run) -> None:
    try:
        adapters.store_adapter(store, run)
    except StoreError as error:
        adapters.discard_chunks(store, run)
        with store.write() as session:
            where = store.folder(run).result
            text = f"The adapter could not be copied into the database, so it stays in {where}. {error}"
            states.warn(session, session.get_one(Run, run.id), text)


def tidy(store: Store, job: Job) -> None:
    """Remove the files that a job no longer needs now that it has ended."""
    folder = store.folder(job)
    if isinstance(job, Dataset):
        shutil.rmtree(folder.path / "upload", ignore_errors=True)
        # What a killed import left.
        for partial in store.home.datasets.glob(f".{job.id}.*"):
            shutil.rmtree(partial, ignore_errors=True)
        if job.status != Status.finished:
            shutil.rmtree(table_folder(store, job.id), ignore_errors=True)
    elif isinstance(job, Export) and not job.verified:
        shutil.rmtree(folder.result, ignore_errors=True)
