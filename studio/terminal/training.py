"""`train`, `resume`, `clone` and `further`: queue a run and see it to its end."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError, TuneloftError
from ..jobs import runs, states, sweeps
from ..jobs.views import RunView
from ..recipe import Recipe, parse_recipe
from ..recipe_file import locate_files, read_settings, read_yaml
from ..store.database import Store
from ..store.tables import Run, Status
from ..units import duration
from . import sweeping
from .output import print_json, say
from .waiting import wait_for


def train(recipe_file: Path, as_json: bool) -> None:
    recipes, varied = read_recipes(recipe_file)
    store = Store.from_environment()
    if varied:
        sweeping.see_through(store, sweeps.queue_sweep(store, recipes, varied).id, as_json)
    else:
        _see_through(store, runs.start_run(store, recipes[0]), as_json)


def read_recipes(file: Path) -> tuple[list[Recipe], list[str]]:
    """The file's recipe, or each of its sweep's, and the settings that vary between them."""
    settings = read_settings(file)
    grid = settings.pop(sweeps.GRID, None)
    recipe = parse_recipe(settings)
    recipes = [recipe] if grid is None else sweeps.expand(recipe, grid)
    return [locate_files(one, file) for one in recipes], list(grid or ())


def resume(name: str, as_json: bool) -> None:
    store = Store.from_environment()
    run = runs.get_run(store, name)
    # A run whose terminal or server went away is taken up as it is.
    _see_through(store, run if run.active else runs.resume_run(store, run.id), as_json)


def clone(name: str, changes: list[str], as_json: bool) -> None:
    store = Store.from_environment()
    _see_through(store, runs.start_run(store, runs.clone_recipe(store, name, _parse(changes))), as_json)


def further(name: str, changes: list[str], as_json: bool) -> None:
    store = Store.from_environment()
    _see_through(store, runs.start_run(store, runs.further_recipe(store, name, _parse(changes))), as_json)


def _parse(changes: list[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for change in changes:
        setting, equals, value = change.partition("=")
        if not equals:
            raise InputError(f"--set {change} has no value. Write SETTING=VALUE, as in --set epochs=2.")
        try:
            # Templates and names are taken as typed: YAML would read {text} as a mapping.
            is_text = setting in ("name", "system", "prompt", "answer")
            parsed[setting] = value if is_text else read_yaml(value)
        except (yaml.YAMLError, RecursionError):
            raise InputError(f"--set {change} cannot be read. Write the value as a recipe has it.") from None
    return parsed


def _see_through(store: Store, run: Run, as_json: bool) -> None:
    run = wait_for(store, run, stop=lambda: runs.stop_run(store, run.id))
    if as_json and not run.bad_input:
        print_run_json(store, run)
    if run.status == Status.stopped:
        raise TuneloftError(f"Stopped at step {run.step:,}. To go on: tuneloft resume {run.id}")
    if run.status == Status.failed and not run.bad_input:
        raise TuneloftError(
            f"{run.error}\nLog: {store.folder(run).log}\nTo try again: tuneloft resume {run.id}"
        )
    states.raise_unless_finished(run)
    if not as_json:
        say(describe(run))
        if run.verdict:
            say(run.verdict.sentence, "bold")
            for warning in run.verdict.warnings:
                say(warning, "yellow")
        if run.prepared and run.prepared.exports:
            format = "merged" if "merged" in run.prepared.exports else run.prepared.exports[0]
            say(f"Next: tuneloft export {run.id} --format {format} --out FOLDER")


def print_run_json(store: Store, run: Run) -> None:
    history = runs.run_history(store, run.id)
    print_json({**RunView.of(history).model_dump(mode="json"), "metrics": history.metrics})


def describe(run: Run) -> str:
    parts = [f"{run.name} ({run.id}): {run.status}"]
    if run.total_steps:
        parts.append(f"step {run.step:,} of {run.total_steps:,}")
    if run.started_at and run.ended_at:
        parts.append(f"after {duration((run.ended_at - run.started_at).total_seconds())}")
    # GRPO's loss says nothing of how well it has learnt.
    losses = {} if run.recipe.task == "grpo" else {"loss": run.loss, "held-out loss": run.held_out_loss}
    parts += [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    return ", ".join(parts) + "."
