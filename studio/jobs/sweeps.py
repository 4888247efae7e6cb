"""A grid of runs over some of a recipe's settings, ranked by held-out loss or, for GRPO, reward."""

import itertools
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlmodel import Session, col, select

from ..errors import NotFoundError
from ..recipe import Recipe, RecipeError, parse_recipe
from ..store.database import Store
from ..store.tables import Run, Status, Sweep
from . import comparing, records, runs
from .datasets import add_dataset

# The key of the grid in a recipe file, and in a request.
GRID = "sweep"
MAX_RUNS = 64
MAX_NAME = 120
EXAMPLE = "learning_rate: [1.0e-4, 3.0e-4]"


def expand(recipe: Recipe, grid: object) -> list[Recipe]:
    """A recipe for each combination. Any mistake in any of them refuses the whole grid."""
    if not isinstance(grid, Mapping) or not grid:
        raise RecipeError({GRID: f"Give each setting to vary a list of values, as in `{EXAMPLE}`."})
    for setting, values in grid.items():
        if not isinstance(values, list) or not values:
            raise RecipeError({GRID: f"Give {setting!r} a list of values, as in `{EXAMPLE}`."})
    if "name" in grid:
        raise RecipeError({GRID: "Runs are named after their settings. Take `name` out of the grid."})
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise RecipeError(
            {GRID: f"This makes {count:,} runs, and the limit is {MAX_RUNS}. Try fewer values."}
        )
    fixed = recipe.model_dump()
    if grid.keys() & {"epochs", "max_steps"}:
        fixed |= {"epochs": None, "max_steps": None}
    try:
        points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
        recipes = [parse_recipe(fixed | point) for point in points]
    except RecipeError as error:
        raise RecipeError({GRID: str(error)}) from None
    if not all(one.holdout or one.eval_dataset for one in recipes):
        raise RecipeError({"holdout": "A sweep is ranked on held-out rows. Set a share above 0."})
    # 1e-4 and 0.0001 are one run.
    return list({one.model_dump_json(): one for one in recipes}.values())


def start_sweep(store: Store, recipe: Recipe, grid: Any, key: str | None = None) -> Sweep:
    return queue_sweep(store, expand(recipe, grid), list(grid), key)


def queue_sweep(store: Store, recipes: list[Recipe], settings: list[str], key: str | None = None) -> Sweep:
    """All the runs are queued, or none. A `key` that was used before gives back the sweep that it started."""
    sweep = Sweep(name=(recipes[0].name or "").strip(), start_key=key or None, grid={})
    for setting in settings:
        values = [getattr(recipe, setting) for recipe in recipes]
        sweep.grid[setting] = [value for at, value in enumerate(values) if value not in values[:at]]
    # Adding a file reads all of it, so that is done once for the whole grid.
    add = cache(add_dataset)
    drafts: list[Run] = []
    try:
        drafts.extend(runs.draft_run(store, recipe, add) for recipe in recipes)
        with store.write() as session:
            if key and (earlier := session.exec(select(Sweep).where(Sweep.start_key == key)).first()):
                return earlier
            sweep.name = sweep.name or runs.default_name(drafts[0])
            session.add(sweep)
            for run, recipe in zip(drafts, recipes, strict=True):
                label = " ".join(f"{setting}={getattr(recipe, setting)}" for setting in settings)
                run.name = runs.unused_name(session, f"{sweep.name} {label}"[: MAX_NAME - 4].strip())
                run.recipe, run.sweep_id = run.recipe.model_copy(update={"name": run.name}), sweep.id
                runs.enqueue_with_datasets(session, run)
        drafts.clear()
        return sweep
    finally:
        # Those that were not queued.
        for run in drafts:
            shutil.rmtree(store.folder(run).path, ignore_errors=True)


def list_sweeps(store: Store) -> list[Sweep]:
    """Newest first."""
    with store.read() as session:
        return list(session.exec(select(Sweep).order_by(col(Sweep.created_at).desc())))


@dataclass(frozen=True)
class Place:
    # None until the run has finished with a held-out loss or reward.
    rank: int | None
    run: Run
    settings: dict[str, Any]


@dataclass(frozen=True)
class Ranking:
    sweep: Sweep
    # Best first, then those without a rank in the order they were queued.
    places: list[Place]
    caveat: str | None

    @property
    def active(self) -> bool:
        return any(place.run.active for place in self.places)


def ranking(store: Store, id: str) -> Ranking:
    with store.read() as session:
        sweep, members = _find(session, id)
    judged = {run.id: _shortfall(run) for run in members if run.status == Status.finished}
    losses = {id: loss for id, loss in judged.items() if loss is not None}
    places = [
        Place(
            rank=1 + sum(loss < losses[run.id] for loss in losses.values()) if run.id in losses else None,
            run=run,
            settings={setting: getattr(run.recipe, setting) for setting in sweep.grid},
        )
        for run in members
    ]
    places.sort(key=lambda place: place.rank or math.inf)
    return Ranking(sweep, places, comparing.caveat_for(comparing.differences_between(members)))


def _shortfall(run: Run) -> float | None:
    """Lower is better."""
    if run.recipe.task != "grpo":
        return run.held_out_loss
    reward = run.verdict.tuned.reward if run.verdict else None
    return None if reward is None else -reward


def stop_sweep(store: Store, id: str) -> None:
    with store.write() as session:
        for run in _find(session, id)[1]:
            if run.active:
                records.stop_with_imports(session, run)


def _find(session: Session, id: str) -> tuple[Sweep, list[Run]]:
    if (sweep := session.get(Sweep, id)) is None:
        raise NotFoundError(f"There is no sweep {id}. A sweep goes when its last run is deleted.")
    return sweep, list(session.exec(select(Run).where(Run.sweep_id == id).order_by(col(Run.queued_at))))
