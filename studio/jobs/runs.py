"""What people do with runs. Pages, the API and the command line all come through here."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlmodel import Session, col, delete, select

from ..errors import ConflictError, InputError, NotFoundError
from ..job_folder import JobFolder
from ..recipe import Recipe, parse_recipe
from ..rewards.catalog import check_recipe
from ..store import adapters, history
from ..store.database import Store
from ..store.tables import Dataset, DataUser, Export, Job, Push, Run, RunSummary, Scoring, Status, Sweep
from . import cards, records, states
from .clusters.targets import SCHEDULERS
from .datasets import add_dataset, existing_path

# `add_dataset`, or one that remembers its answers.
DatasetAdder = Callable[..., Dataset]


def get_run(store: Store, id_or_name: str) -> Run:
    with store.read() as session:
        return find_run(session, id_or_name)


def find_run(session: Session, id_or_name: str) -> Run:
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
    table = Run.metadata.tables["run"]
    columns = [table.c[name] for name in RunSummary.model_fields]
    query = table.select().with_only_columns(*columns).order_by(table.c.created_at.desc())
    with store.read() as session:
        rows = session.connection().execute(query.limit(limit).offset(offset)).mappings()
        return [RunSummary(**row) for row in rows]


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
            notes=history.events_of(session, run, "note"),
            log="".join(piece["text"] for piece in history.events_of(session, run, "log")),
        )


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
        eval_dataset_id=eval_dataset.id if eval_dataset else None,
    )
    fill_folder(store, recipe, store.folder(run))
    return run


def check_machine(store: Store, recipe: Recipe) -> None:
    """What this machine lacks keeps a run from starting, but not from being planned."""
    cards.check_enough(recipe)
    if recipe.cluster:
        SCHEDULERS[recipe.cluster.target].check(recipe.cluster, store.home.jobs)


def resolve(
    store: Store, recipe: Recipe, add: DatasetAdder = add_dataset
) -> tuple[Recipe, Dataset, Dataset | None]:
    """Make paths absolute and run names ids, and start importing the recipe's datasets."""
    check_recipe(recipe)
    exact = {}
    if recipe.start_from:
        exact["start_from"] = _finished_run(store, recipe.start_from).id
    for field in ("model", "dataset", "eval_dataset"):
        if (name := getattr(recipe, field)) and (path := existing_path(name)):
            exact[field] = str(path)
    recipe = recipe.model_copy(update=exact)
    return recipe, *_add_datasets(store, recipe, add)


def _add_datasets(
    store: Store, recipe: Recipe, add: DatasetAdder = add_dataset
) -> tuple[Dataset, Dataset | None]:
    dataset = add(store, recipe.dataset, recipe.dataset_config, recipe.dataset_split)
    return dataset, add(store, recipe.eval_dataset) if recipe.eval_dataset else None


def _finished_run(store: Store, id_or_name: str) -> Run:
    try:
        run = get_run(store, id_or_name)
    except NotFoundError as error:
        raise InputError(f"start_from: {error}") from None
    if run.status != Status.finished:
        raise ConflictError(f"{run.name} is {run.status}. Only a finished run can be trained further.")
    return run


def fill_folder(store: Store, recipe: Recipe, folder: JobFolder) -> None:
    folder.path.mkdir(parents=True)
    if recipe.start_from:
        # A copy of its own, so that the earlier run can be deleted.
        earlier = adapters.result_folder(store, get_run(store, recipe.start_from))
        same_disk = earlier.stat().st_dev == folder.path.stat().st_dev
        shutil.copytree(earlier, folder.start, copy_function=os.link if same_disk else shutil.copy2)


def enqueue_with_datasets(session: Session, job: DataUser) -> None:
    if not all(session.get(Dataset, id) for id in job.dataset_ids):
        raise ConflictError("The dataset was deleted a moment ago. Add it again.")
    states.enqueue(session, job)


def default_name(run: Run) -> str:
    parts = (Path(run.model).name, Path(run.dataset_name).name.partition(".")[0])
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
    run = get_run(store, id_or_name)
    _check_resumable(run)
    # Once a run is prepared, its folder has all that it needs.
    sources = _add_datasets(store, _with_stored_datasets(store, run)) if run.stage != "train" else None
    with store.write() as session:
        run = find_run(session, run.id)
        _check_resumable(run)
        if sources:
            dataset, eval_dataset = sources
            run.stage, run.dataset_id = "import", dataset.id
            run.eval_dataset_id = eval_dataset.id if eval_dataset else None
            enqueue_with_datasets(session, run)
        else:
            states.enqueue(session, run)
    return run


def _check_resumable(run: Run) -> None:
    if run.status == Status.finished:
        raise ConflictError(f"{run.name} has finished. Train it further, or clone it.")
    if run.active:
        state = "still stopping" if run.stopping else f"already {run.status}"
        raise ConflictError(f"{run.name} is {state}. Only a stopped or failed run can be resumed.")


def _with_stored_datasets(store: Store, run: Run) -> Recipe:
    """The run's recipe, naming the very rows that it read, wherever their file has gone since."""
    with store.read() as session:
        stored = {
            field: id
            for field, id in (("dataset", run.dataset_id), ("eval_dataset", run.eval_dataset_id))
            if id and (dataset := session.get(Dataset, id)) and dataset.status == Status.finished
        }
    return run.recipe.model_copy(update=stored)


def clone_recipe(store: Store, id_or_name: str, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe that repeats a run, with `changes`. Give it to `start_run`, or to the wizard."""
    changes = changes or {}
    values = _with_stored_datasets(store, get_run(store, id_or_name)).model_dump(exclude={"name"})
    if changes.get("epochs") or changes.get("max_steps"):
        values |= {"epochs": None, "max_steps": None}
    if "dataset" in changes:
        values |= {"dataset_config": None, "dataset_split": None}
    return parse_recipe({**values, **changes})


def further_recipe(store: Store, id_or_name: str, changes: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe that starts from a finished run's result."""
    run = _finished_run(store, get_run(store, id_or_name).id)
    same_base = {"method": run.method, "revision": run.prepared and run.prepared.model.commit}
    return clone_recipe(store, run.id, {"start_from": run.id, **same_base, **(changes or {})})


def weights_folder(store: Store, run: Run, checkpoint: int | None = None) -> Path:
    """The run's result, or the checkpoint that it kept at that step."""
    check_has_weights(store, run, checkpoint)
    return (
        adapters.result_folder(store, run) if checkpoint is None else store.folder(run).checkpoint(checkpoint)
    )


def check_has_weights(store: Store, run: Run, checkpoint: int | None) -> None:
    steps = store.folder(run).kept_steps()
    kept = f"It has checkpoints at these steps: {', '.join(map(str, steps))}." if steps else ""
    if checkpoint is None and run.status != Status.finished:
        raise ConflictError(f"{run.name} is {run.status}. Only a finished run has a result. {kept}".strip())
    if checkpoint is not None and checkpoint not in steps:
        advice = kept or "Set keep_checkpoints in a recipe to have some kept after the run."
        raise InputError(f"{run.name} has no checkpoint at step {checkpoint}. {advice}")


def delete_run(store: Store, id_or_name: str) -> None:
    """With its metrics, adapter, checkpoints, scorings and exports."""
    with store.write() as session:
        run = find_run(session, id_or_name)
        others: list[Job] = [
            *session.exec(select(Export).where(Export.run_id == run.id)),
            *session.exec(select(Scoring).where(Scoring.run_id == run.id)),
            *session.exec(select(Push).where(Push.run_id == run.id)),
        ]
        if run.active:
            raise ConflictError(f"{run.name} is {run.status}. Stop it, then delete it.")
        if busy := next((job for job in others if job.active), None):
            doing = {Export: "exported", Push: "pushed"}.get(type(busy), "scored")
            raise ConflictError(f"{run.name} is being {doing}. Wait for that, then delete it.")
        for job in (run, *others):
            history.forget(session, job)
        session.delete(run)
        if run.sweep_id and not session.exec(select(Run.id).where(Run.sweep_id == run.sweep_id)).first():
            session.exec(delete(Sweep).where(col(Sweep.id) == run.sweep_id))
    for folder in (adapters.cache_folder(store, run), *(store.folder(job).path for job in (run, *others))):
        shutil.rmtree(folder, ignore_errors=True)
    store.release_space()
