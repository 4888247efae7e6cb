"""What each kind of worker is given, and what becomes of its result."""

import contextlib
import shutil
from pathlib import Path
from typing import Any, cast

from sqlmodel import Session, col, func, select

from ..data.table import Table
from ..job_folder import (
    DEFAULT_QUANTISATION,
    ChatSpec,
    EvaluateSpec,
    ExportFormat,
    ExportSpec,
    FetchSpec,
    ImportSpec,
    JobFolder,
    PrepareSpec,
    PushSpec,
    Quantisation,
    Spec,
    TrainSpec,
    TrySpec,
)
from ..prepared import ExportReport, Prepared, PushReport
from ..store import adapters, history
from ..store.database import Store, StoreError
from ..store.tables import (
    Chat,
    Dataset,
    DataUser,
    Export,
    Fetch,
    Job,
    Preparation,
    Preview,
    Push,
    Run,
    Scoring,
    Status,
    Trial,
)
from ..trial import TrialReport
from ..verdict import Verdict
from . import cards, chat, states
from .datasets import table_folder
from .exports import get_export
from .runs import get_run, weights_folder

RUNS_THAT_CORRECT_ESTIMATES = 5
FULL_BELOW_BYTES = 2**20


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
            cluster = job.recipe.cluster
            card = (job.card if isinstance(job, Preview) else None) or (cluster.card if cluster else None)
            return PrepareSpec(
                recipe=job.recipe,
                table=table_folder(store, job.dataset_id),
                eval_table=table_folder(store, job.eval_dataset_id) if job.eval_dataset_id else None,
                for_training=isinstance(job, Run),
                card=card,
                past_slowdowns=[] if card or cluster else _past_slowdowns(store),
                device_busy=cluster is not None or _device_is_busy(store),
            )
        case Scoring():
            source = weights_folder(store, get_run(store, job.run_id), job.checkpoint)
            return EvaluateSpec(source=source, table=table_folder(store, job.dataset_id), answers=job.answers)
        case Trial():
            return TrySpec(
                kind="try" if job.texts else "sample",
                recipe=job.recipe,
                table=table_folder(store, job.dataset_id),
                position=job.position,
                texts=job.texts,
            )
        case Export():
            return ExportSpec(
                source=weights_folder(store, get_run(store, job.run_id), job.checkpoint),
                format=cast(ExportFormat, job.format),
                quantisation=cast(Quantisation, job.quantisation or DEFAULT_QUANTISATION),
            )
        case Push():
            export = store.folder(get_export(store, job.export_id))
            return PushSpec(export=export.path, repo=job.repo, private=job.private)
        case Fetch():
            return FetchSpec()
        case Chat():
            return ChatSpec(idle_seconds=chat.IDLE_SECONDS)
    raise AssertionError(job)


def _device_is_busy(store: Store) -> bool:
    with store.read() as session:
        return any(map(cards.on_this_device, states.active_jobs(session)))


def _past_slowdowns(store: Store) -> list[float]:
    with store.read() as session:
        finished = session.exec(
            select(Run.result, func.json_extract(Run.prepared, "$.plan.device.name"))
            .where(Run.status == Status.finished, col(Run.cluster_job).is_(None))
            .order_by(col(Run.ended_at).desc())
            .limit(50)
        ).all()
    here = next(iter(cards.pool().values())).name
    return [
        result["step_seconds"] / result["predicted_step_seconds"]
        for result, device in finished
        if device == here and result and result.get("step_seconds") and result.get("predicted_step_seconds")
    ][:RUNS_THAT_CORRECT_ESTIMATES]


def check_datasets(session: Session, job: DataUser) -> None:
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
    if isinstance(job, Trial):
        states.wait(session, job, "try" if job.texts else "sample")
    else:
        states.wait(session, job, "evaluate" if isinstance(job, Scoring) else "prepare")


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
                _accept_training(session, job, result)
            case Scoring():
                job.verdict = Verdict.model_validate(result)
            case Trial():
                job.report = TrialReport.model_validate(result)
            case Push():
                report = PushReport.model_validate(result)
                job.url, job.private = report.url, report.private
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


def _accept_training(session: Session, run: Run, result: dict[str, Any]) -> None:
    run.method = result["method"]
    run.result = {key: value for key, value in result.items() if key != "verdict"}
    if result.get("verdict"):
        run.verdict = verdict = Verdict.model_validate(result["verdict"])
        run.verdict_outcome, run.verdict_sentence = verdict.conclusion, verdict.sentence
    # The result may be an earlier step's weights, if those were the best.
    losses = {row["step"]: row["loss"] for row in history.events_of(session, run, "evaluation")}
    run.held_out_loss = losses.get(result.get("result_step"), run.held_out_loss)


def _store_adapter(store: Store, run: Run) -> None:
    try:
        adapters.store_adapter(store, run)
    except StoreError as error:
        adapters.discard_chunks(store, run)
        with store.write() as session:
            where = store.folder(run).result
            text = f"The adapter could not be copied into the database, so it stays in {where}. {error}"
            states.warn(session, session.get_one(Run, run.id), text)


def drop_half_written(folder: JobFolder) -> bool:
    """Once a worker has gone. Tells whether the disk was full, in which case the database needs the room."""
    was_full = folder.path.exists() and shutil.disk_usage(folder.path).free < FULL_BELOW_BYTES
    for path in (folder.checkpoints / "unfinished", folder.path / "work"):
        shutil.rmtree(path, ignore_errors=True)
    return was_full


def tidy(store: Store, session: Session, job: Job) -> None:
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
    elif isinstance(job, Chat):
        # What a killed worker left.
        for listening in history.events_of(session, job, "listening"):
            with contextlib.suppress(OSError):
                Path(listening["socket"]).unlink()
                Path(listening["socket"]).parent.rmdir()
