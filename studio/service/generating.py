"""Having a teacher write a dataset: trying it, starting it, and going on with it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from sqlmodel import Session, col, select

from ..data.json_schemas import JsonSchema
from ..errors import ConflictError, InputError, NotFoundError
from ..grading.catalog import check_rewards
from ..models.catalog import HUB_ID
from ..protocol.generation import REPLIES_FILE, REPORT_FILE, GenerationReport, rows_file
from ..queue import generation, kinds
from ..recipe import RecipeError
from ..recipe.generation import GenerationSettings, Teacher
from ..store.adapters import check_has_weights
from ..store.database import Store
from ..store.json_columns import readable
from ..store.tables import Dataset, Generation, JobState, Status
from . import records
from .datasets import add_dataset, existing_path
from .removals import Removal
from .runs import enqueue_with_datasets, get_run


class GenerationView(JobState):
    settings: GenerationSettings
    dataset_id: str
    dataset_name: str
    teacher: str
    # Who gets the text. None for a local model.
    host: str | None
    trial: bool
    # So far, for one that has not finished.
    report: GenerationReport | None
    # The dataset that it made.
    result_id: str | None

    @classmethod
    def of(cls, store: Store, job: Generation) -> Self:
        endpoint = job.settings.teacher.endpoint
        known = {"host": endpoint and endpoint.host, "report": report_of(store, job)}
        return cls.model_validate({**dict(job), **known})


def start_generation(
    store: Store, settings: GenerationSettings, trial: bool = False, fresh: bool = False, key: str = ""
) -> Generation:
    """Unless `fresh`, an earlier job that asks the same goes on, and a trial's replies are taken over.

    `key` is for this job alone.
    """
    _check(settings)
    teacher, label, run_id = _find_teacher(store, settings.teacher)
    dataset = add_dataset(store, settings.source)
    settings = settings.model_copy(update={"teacher": teacher, "source": dataset.id})
    with store.write() as session:
        of_source = select(Generation).filter_by(dataset_id=dataset.id)
        earlier = session.exec(of_source.order_by(col(Generation.created_at).desc()))
        alike = [] if fresh else [one for one in earlier if one.settings.asks_the_same_as(settings)]
        job = next((one for one in alike if one.trial == trial), None)
        if job and job.active:
            if job.settings != settings or job.stopping:
                raise ConflictError(f"These rows are being written already, by {job.id}. Stop that first.")
            return job
        if job is None:
            job = Generation(
                settings=settings,
                dataset_id=dataset.id,
                dataset_name=dataset.name,
                teacher=label,
                teacher_run_id=run_id,
                trial=trial,
            )
            store.folder(job).path.mkdir(parents=True)
            for tried in [one for one in alike if one.trial][:1]:
                with suppress(FileNotFoundError):
                    shutil.copyfile(*(store.folder(one).path / REPLIES_FILE for one in (tried, job)))
        job.settings = settings
        _enqueue(store, session, job, key)
    _prune_trials(store)
    return job


def _check(settings: GenerationSettings) -> None:
    if settings.json_schema is not None:
        JsonSchema(settings.json_schema)
    try:
        if settings.graders:
            check_rewards(settings.graders, has_answers=True, noun="grader")
    except InputError as error:
        raise RecipeError({"graders": str(error)}) from None


def _find_teacher(store: Store, teacher: Teacher) -> tuple[Teacher, str, str | None]:
    """With a path made absolute or a run's name its id; as the rows name it; and its run."""
    if teacher.endpoint:
        # Rows get published. llama.cpp calls a model by its path, which can give away a user's name.
        name = Path(teacher.model).name if Path(teacher.model).is_absolute() else teacher.model
        is_here = teacher.endpoint.is_on_this_machine
        return teacher, name if is_here else f"{name} at {teacher.endpoint.host}", None
    with suppress(NotFoundError):
        run = get_run(store, teacher.model)
        check_has_weights(store, run, None)
        return Teacher(model=run.id), f"{run.name} (tuned from {Path(run.model).name})", run.id
    if path := existing_path(teacher.model):
        return Teacher(model=str(path)), path.name, None
    if not HUB_ID.fullmatch(teacher.model) or "/" not in teacher.model:
        problem = f"{teacher.model} is no run, folder or Hub id. For a model at an address, give the url too."
        raise RecipeError({"teacher": problem})
    return teacher, teacher.model, None


def _enqueue(store: Store, session: Session, job: Generation, key: str = "") -> None:
    job.stage, job.report, job.result_id = "import", None, None
    enqueue_with_datasets(session, job)
    generation.lend_key(store, job, key)


def get_generation(store: Store, id: str) -> Generation:
    return records.get(store, Generation, id)


def list_generations(store: Store) -> list[Generation]:
    """Newest first, without trials."""
    with store.read() as session:
        whole = select(Generation).filter_by(trial=False)
        return list(session.exec(whole.order_by(col(Generation.created_at).desc())))


def report_of(store: Store, job: Generation) -> GenerationReport | None:
    """So far, for one that has not finished. None before its first request."""
    with suppress(OSError, ValueError):
        file = store.folder(job).path / REPORT_FILE
        return job.report or GenerationReport.model_validate_json(file.read_bytes())
    return None


def rows_of(store: Store, job: Generation) -> Path:
    """Its JSONL file."""
    if job.status != Status.finished:
        raise ConflictError(f"This generation is {job.status}. Only a finished one has its rows.")
    if not (file := rows_file(store.folder(job).result)).is_file():
        raise NotFoundError("The rows are gone from the job's folder. Download its dataset instead.")
    return file


def stop_generation(store: Store, id: str) -> Generation:
    job = records.stop(store, Generation, id)
    if not job.active:
        generation.lend_key(store, job, "")
    return job


def resume_generation(store: Store, id: str) -> Generation:
    """It asks only for what it lacks: after it has finished, for the rows that were left without a reply."""
    with store.write() as session:
        job = kinds.find(session, Generation, id)
        if job.active:
            state = "still stopping" if job.stopping else f"already {job.status}"
            raise ConflictError(f"This generation is {state}. Resume it once it has ended.")
        readable(job.settings)
        source = session.get(Dataset, job.dataset_id)
        if source is None or not (source.active or source.status == Status.finished):
            raise ConflictError(
                f"{job.dataset_name} is not in this studio. Add it again, and start as before."
            )
        _enqueue(store, session, job)
    return job


def removal_of(job: Generation) -> Removal:
    stays = "The dataset that was made of them stays. " if job.result_id else ""
    return Removal(
        title=f"Replies of {job.teacher} to {job.dataset_name}" + " (Try five)" * job.trial,
        consequence=f"{stays}To go on, or to write the rows again, the teacher has to be asked anew.",
        obstacle="This generation is under way. Stop it, then delete it." if job.active else None,
    )


def delete_generation(store: Store, id: str) -> None:
    """With the teacher's replies. The dataset that it made stays."""
    with store.write() as session:
        job = kinds.find(session, Generation, id)
        removal_of(job).check()
        records.forget(session, job)
    generation.lend_key(store, job, "")
    shutil.rmtree(store.folder(job).path, ignore_errors=True)


def _prune_trials(store: Store) -> None:
    with store.read() as session:
        trials = select(Generation.id).filter_by(trial=True).order_by(col(Generation.queued_at).desc())
        old = session.exec(trials.offset(kinds.KEPT)).all()
    for id in old:
        with suppress(InputError):
            delete_generation(store, id)
