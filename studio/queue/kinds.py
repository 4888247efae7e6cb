"""The kinds of job: what each gives its worker, and what becomes of the result. `KINDS` lists them all."""

import contextlib
import shutil
from pathlib import Path
from typing import Any, Generic, cast

from sqlmodel import Session, col, select

from ..data.table import Table
from ..errors import NotFoundError
from ..files import as_text
from ..hardware import detect
from ..protocol import specs
from ..protocol.generation import GenerationReport
from ..protocol.results import ExportReport, Prepared, PushReport
from ..protocol.rewards import TrialReport
from ..protocol.verdict import Verdict
from ..store import adapters, history
from ..store.database import Store, StoreError, table_folder
from ..store.json_columns import UnreadableRecipe, json_at, readable
from ..store.tables import (
    AnyJob,
    Chat,
    Dataset,
    Evaluation,
    Export,
    Fetch,
    Generation,
    Job,
    PlanJob,
    Preparation,
    Push,
    Run,
    Status,
    Trial,
)
from . import generation, states

RUNS_THAT_CORRECT_ESTIMATES = 5
# Of plans and of trials.
KEPT = 20
# How long the playground waits for another question.
IDLE_SECONDS = 600
# A file in the copy of a table: its images may be fetched from this machine or a private network.
PRIVATE_HOSTS = "private-hosts"


class JobKind(Generic[AnyJob]):
    # The error for an id that is not in its table.
    not_found = "There is no job {}."
    # What a job of this kind is called, as in "A job is using this: the export of my-run".
    noun = "job"
    # For a kind whose rows have a `run_id`, as in "The run is being exported".
    done_to_run = ""
    # For a kind that holds a device and belongs to no run, what the device is said to be doing.
    title = ""

    def run_id(self, job: AnyJob) -> str | None:
        return getattr(job, "run_id", None)

    def stage_after_import(self, job: AnyJob) -> str:
        """For a job that has waited for its datasets."""
        return "prepare"

    def spec(self, store: Store, job: AnyJob) -> specs.Spec:
        raise NotImplementedError

    def keep(self, job: AnyJob, result: dict[str, Any]) -> str | None:
        """Put the worker's result in the job's row. Returns why the job has failed all the same."""
        return None

    def accept(self, store: Store, job: AnyJob, result: dict[str, Any]) -> None:
        """The worker has finished. Safe to repeat, should the dispatcher die half way."""
        with store.write() as session:
            job = session.get_one(type(job), job.id)
            error = self.keep(job, result)
            states.end(session, job, Status.failed if error else Status.finished, error)

    def tidy(self, store: Store, session: Session, job: AnyJob) -> None:
        """Remove the files that the job no longer needs now that it has ended."""


class DatasetKind(JobKind[Dataset]):
    not_found = "There is no dataset {}. It may have been deleted."

    def spec(self, store: Store, job: Dataset) -> specs.Spec:
        table = table_folder(store, job.id)
        if job.from_hub:
            return specs.ImportSpec(
                table=table,
                hub_id=job.source,
                hub_config=job.hub_config,
                hub_split=job.hub_split,
                hub_revision=job.hub_revision,
            )
        if (copy := copy_of(store, job)).is_file():
            return specs.ImportSpec(table=table, file=copy)
        if copy.is_dir():
            return specs.ImportSpec(
                table=table, fetch_for=copy, allow_private=(copy / PRIVATE_HOSTS).exists()
            )
        # 0.1.0 queued paths, and kept no copy.
        return specs.ImportSpec(table=table, file=Path(job.source), file_id=job.id)

    def keep(self, job: Dataset, result: dict[str, Any]) -> None:
        job.table = Table.model_validate(result)

    def tidy(self, store: Store, session: Session, job: Dataset) -> None:
        shutil.rmtree(copy_of(store, job).parent, ignore_errors=True)
        # What a killed import left.
        for partial in store.home.datasets.glob(f".{job.id}.*"):
            shutil.rmtree(partial, ignore_errors=True)
        if job.status != Status.finished:
            shutil.rmtree(table_folder(store, job.id), ignore_errors=True)


class PlanKind(JobKind[PlanJob]):
    noun = "review of a recipe"
    not_found = f"There is no review {{}}: only the newest {KEPT} are kept. Review the recipe again."

    def spec(self, store: Store, job: PlanJob) -> specs.Spec:
        return _prepare_spec(store, job, job.card, for_training=False)

    def keep(self, job: PlanJob, result: dict[str, Any]) -> None:
        job.prepared = Prepared.model_validate(result)


class RunKind(JobKind[Run]):
    """It has two workers in turn: one prepares and one trains."""

    def run_id(self, job: Run) -> str:
        return job.id

    def spec(self, store: Store, job: Run) -> specs.Spec:
        if job.stage == "train":
            return specs.TrainSpec(recipe=readable(job.recipe))
        return _prepare_spec(store, job, None, for_training=True)

    def accept(self, store: Store, job: Run, result: dict[str, Any]) -> None:
        if job.stage == "train" and result["method"] != "full":
            _store_adapter(store, job)
        with store.write() as session:
            run = session.get_one(Run, job.id)
            if run.stage == "prepare":
                _await_device(session, run, Prepared.model_validate(result))
            else:
                _finish_training(session, run, result)


class EvaluationKind(JobKind[Evaluation]):
    noun = "scoring"
    not_found = "There is no scoring {}. Score the run again."
    done_to_run = "scored"

    def stage_after_import(self, job: Evaluation) -> str:
        return "evaluate"

    def spec(self, store: Store, job: Evaluation) -> specs.Spec:
        table = table_folder(store, job.dataset_id)
        with store.read() as session:
            run = find(session, Run, job.run_id)
            if job.outside:
                return specs.AskSpec(outside=job.outside, recipe=readable(run.recipe), answers=job.answers)
            trained_on = _trained_rows(store, session, run)
        start = store.folder(run).start
        return specs.EvaluateSpec(
            source=_weights(store, job),
            table=table,
            answers=job.answers,
            start=start if start.is_dir() else None,
            trained_on=trained_on,
        )

    def keep(self, job: Evaluation, result: dict[str, Any]) -> None:
        job.verdict = Verdict.model_validate(result)


class TrialKind(JobKind[Trial]):
    noun = "trial of rewards"
    not_found = f"There is no trial {{}}: only the newest {KEPT} are kept. Try the rewards again."
    title = "answers for a reward"

    def stage_after_import(self, job: Trial) -> specs.TrialStage:
        return "try" if job.texts else "sample"

    def spec(self, store: Store, job: Trial) -> specs.Spec:
        kind, table = self.stage_after_import(job), table_folder(store, job.dataset_id)
        return specs.TrialSpec(
            kind=kind, recipe=readable(job.recipe), table=table, position=job.position, texts=job.texts
        )

    def keep(self, job: Trial, result: dict[str, Any]) -> None:
        job.report = TrialReport.model_validate(result)


class GenerationKind(JobKind[Generation]):
    noun = "generation"
    not_found = "There is no generation {}. It may have been deleted."
    done_to_run = "used as a teacher"
    title = "a teacher"

    def run_id(self, job: Generation) -> str | None:
        return job.teacher_run_id

    def stage_after_import(self, job: Generation) -> str:
        return generation.stage_of(job)

    def spec(self, store: Store, job: Generation) -> specs.Spec:
        return generation.spec_of(store, job)

    def accept(self, store: Store, job: Generation, result: dict[str, Any]) -> None:
        with store.write() as session:
            job = session.get_one(Generation, job.id)
            job.report = report = GenerationReport.model_validate(result)
            if report.file_id:
                generation.add_rows(store, session, job, report.file_id)
            job.result_id = report.file_id
            states.end(session, job, Status.finished)

    def tidy(self, store: Store, session: Session, job: Generation) -> None:
        generation.tidy(store, job)


class ExportKind(JobKind[Export]):
    noun = "export"
    not_found = "There is no export {}. Export the run again."
    done_to_run = "exported"

    def spec(self, store: Store, job: Export) -> specs.Spec:
        return specs.ExportSpec(
            kind=cast(specs.ExportStage, job.stage),
            source=_weights(store, job),
            format=cast(specs.ExportFormat, job.format),
            quantisation=cast(specs.Quantisation, job.quantisation or specs.DEFAULT_QUANTISATION),
        )

    def keep(self, job: Export, result: dict[str, Any]) -> str | None:
        job.report = report = ExportReport.model_validate(result)
        failed = "\n".join(f"{one.name}: {one.detail}" for one in report.checks if not one.passed)
        return None if report.downloadable else f"The export failed its check.\n{failed}"

    def tidy(self, store: Store, session: Session, job: Export) -> None:
        if not job.downloadable:
            shutil.rmtree(store.folder(job).result, ignore_errors=True)


class PushKind(JobKind[Push]):
    noun = "push"
    not_found = "There is no push {}. Its run may have been deleted."
    done_to_run = "pushed"

    def spec(self, store: Store, job: Push) -> specs.Spec:
        with store.read() as session:
            export = store.folder(find(session, Export, job.export_id))
        return specs.PushSpec(export=export.path, repo=job.repo, private=job.private)

    def keep(self, job: Push, result: dict[str, Any]) -> None:
        report = PushReport.model_validate(result)
        job.url, job.private = report.url, report.private


class FetchKind(JobKind[Fetch]):
    noun = "download of llama.cpp"

    def spec(self, store: Store, job: Fetch) -> specs.Spec:
        return specs.FetchSpec()


class ChatKind(JobKind[Chat]):
    noun = "playground"
    title = "the playground"

    def spec(self, store: Store, job: Chat) -> specs.Spec:
        return specs.ChatSpec(kind=cast(specs.ChatStage, job.stage), idle_seconds=IDLE_SECONDS)

    def tidy(self, store: Store, session: Session, job: Chat) -> None:
        # What a killed worker left.
        for listening in history.events_of(session, job, "listening"):
            with contextlib.suppress(OSError):
                Path(listening["socket"]).unlink()
                Path(listening["socket"]).parent.rmdir()


KINDS: dict[type[Job], JobKind[Any]] = {
    Dataset: DatasetKind(),
    PlanJob: PlanKind(),
    Run: RunKind(),
    Export: ExportKind(),
    Evaluation: EvaluationKind(),
    Trial: TrialKind(),
    Generation: GenerationKind(),
    Push: PushKind(),
    Fetch: FetchKind(),
    Chat: ChatKind(),
}


def kind_of(job: AnyJob) -> JobKind[AnyJob]:
    return KINDS[type(job)]


def find(session: Session, table: type[AnyJob], id: str) -> AnyJob:
    if job := session.get(table, as_text(id)):
        return job
    raise NotFoundError(KINDS[table].not_found.format(id))


def copy_of(store: Store, dataset: Dataset) -> Path:
    """The file that its id was taken from, or the table to fetch images for, until it has been read."""
    return store.folder(dataset).path / "upload" / dataset.name


def _weights(store: Store, job: Evaluation | Export) -> Path:
    with store.read() as session:
        run = find(session, Run, job.run_id)
    return adapters.weights_folder(store, run, job.checkpoint)


def _own_rows(store: Store, run: Run) -> specs.TrainedRows:
    table = table_folder(store, run.dataset_id)
    is_known = table.is_dir() and not isinstance(run.recipe, UnreadableRecipe)
    inherited = store.folder(run).inherited_prompts()
    return specs.TrainedRows(recipe=run.recipe, table=table if is_known else None, inherited=inherited)


def _trained_rows(store: Store, session: Session, run: Run) -> list[specs.TrainedRows]:
    rows = [_own_rows(store, run)]
    for entry in run.recipe.mix:
        # Any of its rows may have been drawn.
        whole = entry.model_dump(exclude={"share"}) | {"holdout": 0, "max_rows": None}
        table = table_folder(store, entry.dataset)
        recipe = run.recipe.model_copy(update=whole)
        rows.append(specs.TrainedRows(recipe=recipe, table=table if table.is_dir() else None))
    if not run.recipe.start_from:
        return rows
    if earlier := session.get(Run, run.recipe.start_from):
        return rows + _trained_rows(store, session, earlier)
    return [*rows, specs.TrainedRows(recipe=run.recipe, table=None)]


def _prepare_spec(store: Store, job: Preparation, card: str | None, for_training: bool) -> specs.Spec:
    cluster = job.recipe.cluster
    card = card or (cluster.card if cluster else None)
    with store.read() as session:
        parent = session.get(Run, job.recipe.cloned_from or "")
        return specs.PrepareSpec(
            recipe=readable(job.recipe),
            table=table_folder(store, job.dataset_id),
            eval_table=table_folder(store, job.eval_dataset_id) if job.eval_dataset_id else None,
            mix_tables=[table_folder(store, entry.dataset) for entry in job.recipe.mix],
            parent=_own_rows(store, parent) if parent else None,
            for_training=for_training,
            card=card,
            past_slowdowns=[] if card or cluster else _past_slowdowns(session),
            device_busy=cluster is not None or any(map(states.on_this_device, states.active_jobs(session))),
        )


def _past_slowdowns(session: Session) -> list[float]:
    finished = session.exec(
        select(Run.result, json_at(Run.prepared, "$.plan.device.name"))
        .where(Run.status == Status.finished, col(Run.cluster_job).is_(None))
        .order_by(col(Run.ended_at).desc())
        .limit(50)
    )
    here = detect.training_device().name
    return [
        result["step_seconds"] / result["predicted_step_seconds"]
        for result, device in finished
        if device == here and result and result.get("step_seconds") and result.get("predicted_step_seconds")
    ][:RUNS_THAT_CORRECT_ESTIMATES]


def _await_device(session: Session, run: Run, prepared: Prepared) -> None:
    run.prepared, run.restarts = prepared, 0
    run.total_steps, run.method = prepared.plan.learning.total_steps, prepared.plan.execution.method
    states.wait(session, run, "train")
    if run.stopping:
        states.end(session, run, Status.stopped)


def _finish_training(session: Session, run: Run, result: dict[str, Any]) -> None:
    run.method = result["method"]
    run.result = {key: value for key, value in result.items() if key != "verdict"}
    if result.get("verdict"):
        history.record_verdict(run, Verdict.model_validate(result["verdict"]))
    # The result may be an earlier step's weights, if those were the best.
    losses = {row["step"]: row["loss"] for row in history.events_of(session, run, "evaluation")}
    run.held_out_loss = losses.get(result.get("result_step"), run.held_out_loss)
    states.end(session, run, Status.finished)


def _store_adapter(store: Store, run: Run) -> None:
    try:
        adapters.store_adapter(store, run)
    except StoreError as error:
        adapters.discard_chunks(store, run)
        with store.write() as session:
            where = store.folder(run).result
            text = f"The adapter could not be copied into the database, so it stays in {where}. {error}"
            states.warn(session, session.get_one(Run, run.id), text)
