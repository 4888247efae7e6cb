"""What people do with runs. Pages, the API and the command line all come through here."""

import re
import shlex
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from sqlmodel import Session, col, delete, select

from ..errors import ConflictError, InputError, NotFoundError, TuneloftError
from ..files import as_text, link_or_copy
from ..grading.catalog import check_recipe
from ..planning.plan import Note
from ..protocol.job_folder import JobFolder
from ..queue import devices, states
from ..queue.clusters.attendant import SCHEDULERS, scheduler_of
from ..recipe import Recipe, parse_recipe
from ..recipe.chat_templates import pin_template
from ..store import adapters, history
from ..store.database import Store
from ..store.json_columns import UnreadableRecipe, readable
from ..store.tables import (
    AnyJob,
    Dataset,
    DataUser,
    PlanJob,
    Preparation,
    Run,
    RunSummary,
    Status,
    Sweep,
    now,
    run_summaries,
)
from . import records
from .datasets import add_dataset, existing_path, read_again
from .dependents import Dependents
from .removals import Removals, remove_sparing

# `add_dataset`, or one that remembers its answers.
DatasetAdder = Callable[..., Dataset]
# Free memory changes, and with it the plan.
FRESH_FOR = timedelta(minutes=10)
DATASET_FIELDS = ("dataset", "eval_dataset")


def get_run(store: Store, id_or_name: str) -> Run:
    with store.read() as session:
        return find_run(session, id_or_name)


def find_run(session: Session, id_or_name: str) -> Run:
    id_or_name = as_text(id_or_name)
    if run := session.get(Run, id_or_name):
        return run
    named = session.exec(select(Run).where(Run.name == id_or_name).limit(10)).all()
    if len(named) > 1:
        ids = ", ".join(run.id for run in named)
        raise ConflictError(f"Several runs are called {id_or_name}. Give one of their ids: {ids}.")
    if not named:
        raise NotFoundError(f"No run has the id or name {id_or_name}. `tuneloft runs` lists them.")
    return named[0]


def list_runs(store: Store, limit: int | None = None, offset: int = 0) -> list[RunSummary]:
    """Newest first."""
    query = run_summaries().order_by(col(Run.created_at).desc())
    with store.read() as session:
        rows = session.connection().execute(query.limit(limit).offset(offset)).mappings()
        return [RunSummary(**row) for row in rows]


def jobs_of(store: Store, table: type[AnyJob], id_or_name: str) -> list[AnyJob]:
    """Newest first."""
    with store.read() as session:
        of_run = select(table).filter_by(run_id=find_run(session, id_or_name).id)
        return list(session.exec(of_run.order_by(col(table.created_at).desc())))


@dataclass(frozen=True)
class RunHistory:
    """One moment of a run. Its stream goes on from `run.last_event_id` with nothing missed or repeated."""

    run: Run
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    notes: list[dict[str, Any]]
    log: str


def run_history(store: Store, id_or_name: str, points: int | None = None) -> RunHistory:
    """With `points`, long runs are thinned to about that many metrics. With 0, there are none."""
    with store.read() as session:
        run = find_run(session, id_or_name)
        return RunHistory(
            run=run,
            metrics=[] if points == 0 else history.metrics_of(session, run, points),
            evaluations=history.events_of(session, run, "evaluation"),
            notes=[*history.events_of(session, run, "note"), *_damage_to(session, run)],
            log="".join(piece["text"] for piece in history.events_of(session, run, "log")),
        )


def _damage_to(session: Session, run: Run) -> list[dict[str, Any]]:
    """A note for each stored value that cannot be read."""
    texts = [run.recipe.problem] if isinstance(run.recipe, UnreadableRecipe) else []
    for name, what in (("prepared", "audit and plan"), ("verdict", "verdict")):
        is_stored = select(col(getattr(Run, name)).is_not(None)).where(Run.id == run.id)
        if getattr(run, name) is None and session.exec(is_stored).one():
            texts.append(f"The stored {what} of this run cannot be read. Clone the run to train it again.")
    return [Note(text=text, level="warning").model_dump() for text in texts]


def start_run(store: Store, recipe: Recipe, key: str | None = None) -> Run:
    """Queue a run. A `key` that was used before gives back the run that it started."""
    run = draft_run(store, recipe)
    with store.write() as session:
        if key and (earlier := session.exec(select(Run).where(Run.start_key == key)).first()):
            shutil.rmtree(store.folder(run).path)
            return earlier
        run.name, run.start_key = run.name or unused_name(session, default_name(run)), key or None
        enqueue_with_datasets(session, run)
    return run


def draft_run(store: Store, recipe: Recipe, add: DatasetAdder = add_dataset) -> Run:
    """A run with its folder, not yet on record."""
    check_machine(store, recipe)
    recipe, dataset, eval_dataset = resolve(store, recipe, add)
    run = Run(
        name=(recipe.name or "").strip(),
        model=recipe.model,
        recipe=recipe,
        dataset_id=dataset.id,
        dataset_name=dataset.name,
        dataset_version=dataset.version,
        eval_dataset_id=eval_dataset.id if eval_dataset else None,
    )
    fill_folder(store, recipe, store.folder(run))
    return run


def check_machine(store: Store, recipe: Recipe) -> None:
    """What this machine lacks keeps a run from starting, but not from being planned."""
    devices.check_enough(recipe)
    if recipe.cluster:
        SCHEDULERS[recipe.cluster.target].check(recipe.cluster, store.home.jobs)


def resolve(
    store: Store, recipe: Recipe, add: DatasetAdder = add_dataset
) -> tuple[Recipe, Dataset, Dataset | None]:
    """Make paths absolute and run names ids, and start importing the recipe's datasets."""
    check_recipe(recipe)
    recipe = pin_template(recipe)
    exact = {}
    if recipe.start_from:
        exact["start_from"] = starting_point(store, recipe.start_from)
    for field in ("model", "dataset", "eval_dataset"):
        if (name := getattr(recipe, field)) and (path := existing_path(name)):
            exact[field] = str(path)
    recipe = recipe.model_copy(update=exact)
    if as_text(recipe.model) != recipe.model:
        raise InputError(
            f"The path {as_text(recipe.model)} has a name that is not UTF-8, shown here with ?, and models "
            "cannot be loaded from there. Rename that folder."
        )
    dataset, eval_dataset = _add_datasets(store, recipe, add)
    for field, added in (("dataset", dataset), ("eval_dataset", eval_dataset)):
        if added and as_text(path_text := getattr(recipe, field)) != path_text:
            # A stored recipe cannot hold this path.
            recipe = recipe.model_copy(update={field: added.id})
    added_ids = (add(store, one.dataset, one.dataset_config, one.dataset_split).id for one in recipe.mix)
    mix = [one.model_copy(update={"dataset": id}) for one, id in zip(recipe.mix, added_ids, strict=True)]
    return recipe.model_copy(update={"mix": mix}), dataset, eval_dataset


def _add_datasets(
    store: Store, recipe: Recipe, add: DatasetAdder = add_dataset
) -> tuple[Dataset, Dataset | None]:
    dataset = add(store, recipe.dataset, recipe.dataset_config, recipe.dataset_split)
    if not recipe.eval_dataset:
        return dataset, None
    config, split = recipe.eval_dataset_config, recipe.eval_dataset_split
    if split and dataset.from_hub and recipe.eval_dataset == dataset.source:
        # Another split of the same config, at the same commit.
        return dataset, add(store, dataset.id, config, split)
    return dataset, add(store, recipe.eval_dataset, config, split)


def starting_point(store: Store, id_or_name: str) -> str:
    """The id of a run that can be trained further. A deleted one can, while another has a copy of it."""
    try:
        return _finished_run(store, id_or_name).id
    except NotFoundError as error:
        if _copy_of_result(store, id_or_name):
            return id_or_name
        raise InputError(
            f"start_from: {error} If it was deleted, leave start_from empty to train from the base model."
        ) from None


def _finished_run(store: Store, id_or_name: str) -> Run:
    run = get_run(store, id_or_name)
    if run.status != Status.finished:
        raise ConflictError(f"{run.name} is {run.status}. Only a finished run can be trained further.")
    return run


def _copy_of_result(store: Store, run_id: str) -> Path | None:
    with store.read() as session:
        dependents = Dependents(store, session)
        copies = (dependents.folder(heir.id).start for heir in dependents.continuing(run_id))
        return next((copy for copy in copies if copy.is_dir()), None)


def fill_folder(store: Store, recipe: Recipe, folder: JobFolder) -> None:
    folder.path.mkdir(parents=True)
    if not recipe.start_from:
        return
    try:
        earlier = adapters.result_folder(store, get_run(store, recipe.start_from))
    except TuneloftError:
        if (copy := _copy_of_result(store, recipe.start_from)) is None:
            raise
        earlier = copy
    # A copy of its own, so that the earlier run can be deleted.
    shutil.copytree(earlier, folder.start, copy_function=link_or_copy)


def enqueue_with_datasets(session: Session, job: DataUser) -> None:
    datasets = [dataset for id in job.dataset_ids if (dataset := session.get(Dataset, id))]
    if len(datasets) < len(job.dataset_ids):
        raise ConflictError("The dataset was deleted a moment ago. Add it again.")
    states.enqueue(session, job)
    for dataset in datasets:
        if dataset.caveat:
            states.warn(session, job, f"{dataset.name}: {dataset.caveat}")
    for field, dataset in zip(DATASET_FIELDS, datasets, strict=False):
        if isinstance(job, Preparation) and getattr(job.recipe, field) and not dataset.from_hub:
            for setting in (name for name in _parts_of(field) if getattr(job.recipe, name)):
                states.warn(session, job, f"{dataset.name} is a file, so `{setting}` has no effect.")


def _parts_of(dataset_field: str) -> tuple[str, str]:
    return f"{dataset_field}_config", f"{dataset_field}_split"


def default_name(run: Run) -> str:
    return name_after(run.model, run.dataset_name)


def name_after(model: str, dataset_name: str) -> str:
    parts = (Path(model).name, Path(dataset_name).name.partition(".")[0])
    return re.sub(r"[^\w.]+", "-", "-".join(part[:50] for part in parts)).strip("-").lower()


def unused_name(session: Session, stem: str) -> str:
    taken = set(session.exec(select(Run.name).where(col(Run.name).startswith(stem, autoescape=True))))
    return next(
        name for n in range(1, len(taken) + 2) if (name := f"{stem}-{n}" if n > 1 else stem) not in taken
    )


def stop_run(store: Store, id_or_name: str) -> Run:
    """Ask for a stop. A run that is training saves a checkpoint first, and is `stopping` until then."""
    with store.write() as session:
        run = find_run(session, id_or_name)
        if run.active:
            records.stop_with_imports(session, run)
        elif run.status != Status.stopped:
            raise ConflictError(f"{run.name} has {run.status}, so there is nothing to stop.")
    return run


def resume_run(store: Store, id_or_name: str) -> Run:
    """Queue a stopped or failed run again. It goes on from its newest checkpoint."""
    return _queue_again(store, get_run(store, id_or_name), only_to_finish=False)


def finish_run(store: Store, id_or_name: str) -> Run:
    """Make the result of a stopped or failed run from its newest checkpoint, and train no further."""
    run = get_run(store, id_or_name)
    _check_resumable(run, "finished here")
    if not store.folder(run).kept_steps():
        raise ConflictError(f"{run.name} has no checkpoint, so there is nothing to finish with. Resume it.")
    return _queue_again(store, run, only_to_finish=True)


def _queue_again(store: Store, run: Run, only_to_finish: bool) -> Run:
    _check_resumable(run)
    # Once a run is prepared, its folder has all that it needs.
    sources = _add_datasets(store, _with_stored_datasets(store, run)) if run.stage != "train" else None
    for mixed in run.recipe.mix if sources else ():
        read_again(store, mixed.dataset)
    with store.write() as session:
        run = find_run(session, run.id)
        _check_resumable(run)
        if only_to_finish:
            store.folder(run).finish_request.touch()
        else:
            store.folder(run).finish_request.unlink(missing_ok=True)
        if sources:
            dataset, eval_dataset = sources
            for now_read, before in zip(filter(None, sources), run.dataset_ids, strict=False):
                if now_read.id != before:
                    text = f"{now_read.name} has changed since the run was started, and is used as it is now."
                    states.warn(session, run, text)
            run.stage, run.dataset_id, run.dataset_version = "import", dataset.id, dataset.version
            run.eval_dataset_id = eval_dataset.id if eval_dataset else None
            enqueue_with_datasets(session, run)
        else:
            states.enqueue(session, run)
    return run


def _check_resumable(run: Run, done: str = "resumed") -> None:
    readable(run.recipe)
    if run.status == Status.finished:
        raise ConflictError(f"{run.name} has finished. Train it further, or clone it.")
    if run.active:
        state = "still stopping" if run.stopping else f"already {run.status}"
        raise ConflictError(f"{run.name} is {state}. Only a stopped or failed run can be {done}.")


def _with_stored_datasets(store: Store, run: Run) -> Recipe:
    """The run's recipe, naming the very rows that it read, wherever their file has gone since."""
    with store.read() as session:
        stored = {
            field: id
            for field, id in (("dataset", run.dataset_id), ("eval_dataset", run.eval_dataset_id))
            if id and (dataset := session.get(Dataset, id)) and dataset.status == Status.finished
        }
    return readable(run.recipe).model_copy(update=stored)


def clone_recipe(store: Store, id_or_name: str, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe that repeats a run, with `changes`. Give it to `start_run`, or to the wizard."""
    changes = changes or {}
    run = get_run(store, id_or_name)
    values = _with_stored_datasets(store, run).model_dump(exclude={"name"}) | {"cloned_from": run.id}
    if changes.get("epochs") or changes.get("max_steps"):
        values |= {"epochs": None, "max_steps": None}
    for field in DATASET_FIELDS:
        if field in changes:
            values |= dict.fromkeys(_parts_of(field))
        elif any(name in changes and not changes[name] for name in _parts_of(field)):
            # The stored dataset's id stands for the part that is no longer wanted.
            values[field] = getattr(run.recipe, field)
    return parse_recipe({**values, **changes})


def further_recipe(store: Store, id_or_name: str, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe that starts from a finished run's result."""
    run = _finished_run(store, id_or_name)
    same_base = {"method": run.method, "revision": run.prepared and run.prepared.model.commit}
    return clone_recipe(store, run.id, {"start_from": run.id, **same_base, **(changes or {})})


def delete_run(store: Store, id_or_name: str) -> None:
    """With its metrics, adapter, checkpoints, evaluations and exports, but not another run's base model."""
    with store.write() as session:
        run, removals = find_run(session, id_or_name), Removals(store, session)
        removals.of_run(run).check()
        folders = removals.folders_going_with(run)
        if run.adapter_stored:
            folders[adapters.cache_folder(store, run)] = []
        for job in (run, *(session.get_one(one.table, one.id) for one in removals.offshoots(run.id))):
            history.forget(session, job)
        session.delete(run)
        if run.sweep_id and not session.exec(select(Run.id).where(Run.sweep_id == run.sweep_id)).first():
            session.exec(delete(Sweep).where(col(Sweep.id) == run.sweep_id))
    for folder, spared in folders.items():
        remove_sparing(folder, spared)
    store.release_space()


class Submission(BaseModel):
    """The script or manifest of a run's present turn, to read or to submit by hand."""

    file: Path
    text: str
    command: str


def submission_of(store: Store, run_id_or_name: str) -> Submission:
    run = get_run(store, run_id_or_name)
    if not run.recipe.cluster:
        raise ConflictError(f"{run.name} trains on this machine. Give its recipe a `cluster`.")
    if not run.active:
        raise ConflictError(f"{run.name} is {run.status}, so there is nothing to submit. Resume or clone it.")
    if run.cluster_job is None:
        raise ConflictError(f"{run.name} is still being prepared. Ask again in a moment.")
    scheduler = scheduler_of(store, run)
    return Submission(
        file=scheduler.file, text=scheduler.text(), command=shlex.join(scheduler.submit_command())
    )


def start_plan(store: Store, recipe: Recipe, card: str | None = None, fresh: bool = False) -> PlanJob:
    """A look before Start. Unless `fresh`, a recent plan of the same recipe that did not fail is reused."""
    recipe, dataset, eval_dataset = resolve(store, recipe)
    plan = PlanJob(
        recipe=recipe,
        card=card,
        dataset_id=dataset.id,
        eval_dataset_id=eval_dataset.id if eval_dataset else None,
    )
    with store.read() as session:
        earlier = session.exec(select(PlanJob).order_by(col(PlanJob.created_at).desc())).all()
    if not fresh and (same := next((other for other in earlier if _answers(other, plan)), None)):
        return same
    fill_folder(store, recipe, store.folder(plan))
    with store.write() as session:
        enqueue_with_datasets(session, plan)
    records.prune(store, PlanJob)
    return plan


def _answers(earlier: PlanJob, wanted: PlanJob) -> bool:
    usable = earlier.active or (earlier.status == Status.finished and now() - earlier.created_at < FRESH_FOR)
    asked = [(p.recipe.model_dump(exclude={"name"}), p.card, p.dataset_ids) for p in (earlier, wanted)]
    return usable and asked[0] == asked[1]
