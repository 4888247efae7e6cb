"""A grid of runs over some of a recipe's settings, ranked by held-out loss or reward, or by any score."""

import itertools
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from sqlmodel import Session, col, select

from ..errors import NotFoundError
from ..recipe import Recipe, RecipeError, parse_recipe
from ..store.database import Store
from ..store.tables import Run, Status, Sweep
from ..tasks import TASKS, task_named
from . import comparing, records, runs
from .datasets import add_dataset
from .scores import ScoreGroup, ScoreLine, find_line, score_table

# The key of the grid in a recipe file, and in a request.
GRID = "sweep"
MAX_RUNS = 64
MAX_NAME = 120
EXAMPLE = "learning_rate: [1.0e-4, 3.0e-4]"
OF_ADAPTERS = ("lora_rank", "lora_alpha", "lora_dropout", "target_modules", "train_experts")
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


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
    for setting in grid:
        if all(reasons := [why_idle(one, setting) for one in recipes]):
            raise RecipeError({GRID: f"{reasons[0]} Take `{setting}` out of the grid."})
    # 1e-4 and 0.0001 are one run, and so are two that differ only in what has no effect on them.
    distinct: dict[str, Recipe] = {}
    for one in recipes:
        distinct.setdefault(one.model_dump_json(exclude={name for name in grid if why_idle(one, name)}), one)
    return list(distinct.values())


def why_idle(recipe: Recipe, setting: str) -> str | None:
    """Why varying this setting would only repeat the recipe's run, if it would."""
    task, owners = task_named(recipe.task), [one for one in TASKS.values() if setting in one.settings]
    if setting in OF_ADAPTERS and recipe.method == "full":
        return "Full tuning has no adapter, so every value would give the same run."
    if setting == "lora_dropout" and task.weighs_tokens:
        return f"{task.name.upper()} trains without dropout, so every value would give the same run."
    # Without rewards, the data may still call for any task but one that writes answers.
    possible = [task] if recipe.task else [one for one in TASKS.values() if not one.writes_answers]
    if owners and not any(one in possible for one in owners):
        names = " and ".join(one.name.upper() for one in owners)
        return f"This is a setting of {names} alone, so every value would give the same run."
    return None


def start_sweep(store: Store, recipe: Recipe, grid: Any, key: str | None = None) -> Sweep:
    return queue_sweep(store, expand(recipe, grid), list(grid), key)


def queue_sweep(store: Store, recipes: list[Recipe], settings: list[str], key: str | None = None) -> Sweep:
    """All the runs are queued, or none. A `key` that was used before gives back the sweep that it started."""
    sweep = Sweep(name=(recipes[0].name or "").strip(), start_key=key or None, grid={})
    for setting in settings:
        values = [_value_of(recipe, setting) for recipe in recipes]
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
                label = " ".join(f"{setting}={_value_of(recipe, setting)}" for setting in settings)
                run.name = runs.unused_name(session, f"{sweep.name} {label}"[: MAX_NAME - 4].strip())
                run.recipe, run.sweep_id = run.recipe.model_copy(update={"name": run.name}), sweep.id
                runs.enqueue_with_datasets(session, run)
        drafts.clear()
        return sweep
    finally:
        # Those that were not queued.
        for run in drafts:
            shutil.rmtree(store.folder(run).path, ignore_errors=True)


def _value_of(recipe: Recipe, setting: str) -> Any:
    """As JSON holds it. A setting with parts, such as `rewards` or `mix`, shows only those that are set."""
    return _ANY.dump_python(getattr(recipe, setting), mode="json", exclude_defaults=True)


def list_sweeps(store: Store) -> list[Sweep]:
    """Newest first."""
    with store.read() as session:
        return list(session.exec(select(Sweep).order_by(col(Sweep.created_at).desc())))


@dataclass(frozen=True)
class Place:
    # None until the run has finished, and has the figure that ranks.
    rank: int | None
    run: Run
    settings: dict[str, Any]


@dataclass(frozen=True)
class Ranking:
    sweep: Sweep
    # Best first, then those without a rank in the order they were queued.
    places: list[Place]
    caveat: str | None
    scores: list[ScoreGroup] = field(default_factory=list)
    # The score that ranks. None for the held-out loss or reward.
    by: ScoreLine | None = None

    @property
    def active(self) -> bool:
        return any(place.run.active for place in self.places)


def ranking(store: Store, id: str, by: str | None = None) -> Ranking:
    """`by` is the key of one of the runs' scores."""
    with store.read() as session:
        sweep, members = _find(session, id)
    scores, line = score_table(store, members), None
    caveat = comparing.caveat_for(comparing.differences_between(members))
    finished = {run.id: _shortfall(run) for run in members if run.status == Status.finished}
    losses = {id: loss for id, loss in finished.items() if loss is not None}
    if by and by != "loss":
        group, line = find_line(scores, by)
        losses = {id: value if line.lower_is_better else -value for id, value in line.values.items()}
        doubts = [
            None if group.dataset_id and not line.key.endswith(":loss") else caveat,
            _uneven(group, line),
        ]
        caveat = " ".join(filter(None, doubts)) or None
    places = [
        Place(
            rank=1 + sum(loss < losses[run.id] for loss in losses.values()) if run.id in losses else None,
            run=run,
            settings={setting: _value_of(run.recipe, setting) for setting in sweep.grid},
        )
        for run in members
    ]
    places.sort(key=lambda place: place.rank or math.inf)
    return Ranking(sweep, places, caveat, scores, line)


def _uneven(group: ScoreGroup, line: ScoreLine) -> str | None:
    counts = {group.answered[id] for id in line.values}
    if len(counts) == 1 or line.key.endswith("loss"):
        return None
    return (
        f"The runs gave from {min(counts):,} to {max(counts):,} answers, so this score is not of the same "
        "rows for all. Score them all on one dataset, or set `verdict_answers`."
    )


def _shortfall(run: Run) -> float | None:
    """Lower is better."""
    if not task_named(run.recipe.task).writes_answers:
        return run.held_out_loss
    reward = run.verdict.tuned.reward if run.verdict else None
    return None if reward is None else -reward


def stop_sweep(store: Store, id: str) -> None:
    with store.write() as session:
        for run in _find(session, id)[1]:
            if run.active:
                records.stop_with_imports(session, run)


def resume_sweep(store: Store, id: str) -> None:
    """Queue its stopped runs again, in their order. Each goes on from its newest checkpoint."""
    with store.read() as session:
        stopped = [run.id for run in _find(session, id)[1] if run.status == Status.stopped]
    for run_id in stopped:
        runs.resume_run(store, run_id)


def _find(session: Session, id: str) -> tuple[Sweep, list[Run]]:
    if (sweep := session.get(Sweep, id)) is None:
        raise NotFoundError(f"There is no sweep {id}. A sweep goes when its last run is deleted.")
    return sweep, list(session.exec(select(Run).where(Run.sweep_id == id).order_by(col(Run.queued_at))))
