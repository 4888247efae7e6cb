"""The commands that queue runs and see them to their end, and that list, show, stop and delete them."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import Argument, Option

from ..errors import InputError, TuneloftError
from ..protocol.verdict import HEADLINES
from ..queue import states
from ..queue.stalls import stall_of
from ..recipe import Recipe, parse_recipe
from ..recipe.yaml_files import locate_files, read_settings, read_yaml
from ..service import lineage, runs, storage, sweeps
from ..service.views import RunView, SweepView
from ..store.database import Store
from ..store.tables import Run, Status
from ..tasks import task_named
from ..units import duration
from .evaluating import held_out_figures, setting_text, show_verdict
from .options import AsJson, RecipeFile, RunName
from .output import advice, print_json, print_table, remark, say
from .progress import caught_up_store, wait_for

Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="SETTING=VALUE", help="Change a recipe setting. May be repeated."),
]


def train(recipe: RecipeFile, as_json: AsJson = False) -> None:
    recipes, varied = read_recipes(recipe)
    store = Store.from_environment()
    if varied:
        see_sweep_through(store, sweeps.queue_sweep(store, recipes, varied).id, as_json)
    else:
        _see_through(store, runs.start_run(store, recipes[0]), as_json)


def read_first_recipe(file: Path, of_the_first: str) -> Recipe:
    (recipe, *others), _ = read_recipes(file)
    if others:
        remark(f"The sweep has {len(others) + 1} runs. {of_the_first}")
    return recipe


def read_recipes(file: Path) -> tuple[list[Recipe], list[str]]:
    """The file's recipe, or each of its sweep's, and the settings that vary between them."""
    settings = read_settings(file)
    grid = settings.pop(sweeps.GRID, None)
    recipe = parse_recipe(settings)
    recipes = [recipe] if grid is None else sweeps.expand(recipe, grid)
    return [locate_files(one, file) for one in recipes], list(grid or ())


def sweep(
    id: Annotated[str, Argument(metavar="SWEEP", help="A sweep's id.")],
    as_json: AsJson = False,
    by: Annotated[str | None, Option(metavar="SCORE", help="Rank by this, such as accuracy.")] = None,
) -> None:
    see_sweep_through(caught_up_store(), id, as_json, by)


def resume(run: RunName, as_json: AsJson = False) -> None:
    store = Store.from_environment()
    found = runs.get_run(store, run)
    # A run whose terminal or server went away is taken up as it is.
    _see_through(store, found if found.active else runs.resume_run(store, found.id), as_json)


def finish(run: RunName, as_json: AsJson = False) -> None:
    store = Store.from_environment()
    _see_through(store, runs.finish_run(store, run), as_json)


def clone(run: RunName, changes: Changes = None, as_json: AsJson = False) -> None:
    store = Store.from_environment()
    recipe = runs.clone_recipe(store, run, _parse(changes))
    if newer := lineage.newer_data(store, recipe.dataset):
        remark(f"{newer.name} now has a version {newer.version}. To use it, add --set dataset={newer.id}")
    _see_through(store, runs.start_run(store, recipe), as_json)


def rename(run: RunName, name: Annotated[str, Argument(help="Its new name.")]) -> None:
    say(describe(lineage.annotate_run(Store.from_environment(), run, name=name)))


def note(run: RunName, text: Annotated[str, Argument(help='The notes, or "" for none.')]) -> None:
    say(f"Saved the notes on {lineage.annotate_run(Store.from_environment(), run, notes=text).name}.")


def further(run: RunName, changes: Changes = None, as_json: AsJson = False) -> None:
    store = Store.from_environment()
    _see_through(store, runs.start_run(store, runs.further_recipe(store, run, _parse(changes))), as_json)


def _parse(changes: Changes) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for change in changes or []:
        setting, equals, value = change.partition("=")
        if not equals:
            raise InputError(f"--set {change} has no value. Write SETTING=VALUE, as in --set epochs=2.")
        try:
            # Templates and names are taken as typed: YAML would read {text} as a mapping.
            is_text = setting in ("name", "system", "prompt", "answer", "image")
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
    if task_named(run.recipe.task).main_metric == "loss":
        losses = {"loss": run.loss, "held-out loss": run.held_out_loss}
        parts += [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
    return ", ".join(parts) + "."


def see_sweep_through(store: Store, id: str, as_json: bool, by: str | None = None) -> None:
    queued = sorted((place.run for place in sweeps.ranking(store, id).places), key=lambda run: run.queued_at)
    for number, run in enumerate(queued, start=1):
        if (run := runs.get_run(store, run.id)).active:
            remark(f"Sweep {id}: run {number} of {len(queued)}.")
            if (run := wait_for(store, run, stop=lambda: sweeps.stop_sweep(store, id))).error:
                remark(f"{run.name} failed. {run.error}", "red")

    ranking = sweeps.ranking(store, id, by)
    members = [place.run for place in ranking.places]
    if members and all(run.bad_input for run in members):
        raise InputError(members[0].error)
    if as_json:
        print_json(SweepView.of(ranking))
    else:
        _show_ranking(ranking)
    if unfinished := [run.id for run in members if run.status != Status.finished]:
        raise TuneloftError(
            f"Of the sweep's runs, these did not finish: {', '.join(unfinished)}. "
            "`tuneloft show RUN` says why, and `tuneloft resume RUN` goes on."
        )


def _show_ranking(ranking: sweeps.Ranking) -> None:
    figures = held_out_figures([place.run for place in ranking.places])
    if by := ranking.by:
        figures = {by.title: [by.shown.get(place.run.id, "") for place in ranking.places], **figures}
    rows = [
        (
            str(place.rank or ""),
            place.run.id,
            *map(setting_text, place.settings.values()),
            *(cells[number] for cells in figures.values()),
            place.run.verdict.headline if place.run.verdict else place.run.status,
        )
        for number, place in enumerate(ranking.places)
    ]
    say(f"{ranking.sweep.name} ({ranking.sweep.id})", "bold")
    print_table(("Rank", "Run", *ranking.sweep.grid, *figures, "Verdict"), rows)
    if ranking.caveat:
        say(ranking.caveat, "yellow")


def list_runs(as_json: AsJson = False) -> None:
    found = runs.list_runs(caught_up_store())
    if as_json:
        print_json(found)
    elif not found:
        say("There are no runs yet. Start one with `tuneloft`, or with `tuneloft train RECIPE.yaml`.")
    else:
        rows = [
            (
                run.id,
                run.name,
                f"{run.status} ({stall.stage})" if (stall := stall_of(run)) else run.status,
                f"{run.step}/{run.total_steps}" if run.total_steps else "",
                "" if run.held_out_loss is None else f"{run.held_out_loss:.4f}",
                next((text for outcome, text in HEADLINES.items() if outcome == run.verdict_outcome), ""),
                f"{run.created_at.astimezone():%Y-%m-%d %H:%M}",
            )
            for run in found
        ]
        print_table(("Id", "Name", "Status", "Step", "Held-out loss", "Verdict", "Created"), rows)


def show(run: RunName, as_json: AsJson = False) -> None:
    store = caught_up_store()
    history = runs.run_history(store, run, points=0)
    found = history.run
    if as_json:
        print_run_json(store, found)
        return
    say(describe(found), "bold")
    commit = found.prepared and found.prepared.model.commit
    base = f"{found.model} at {commit}" if commit else found.model
    say(f"{base}, on {found.dataset_name}, version {found.dataset_version}")
    if found.user_notes:
        say(found.user_notes)
    if found.error:
        say(found.error, "red")
    if stall := stall_of(found):
        say(f"{stall.stage}. {stall.advice}", "yellow")
    if found.verdict:
        show_verdict(found.verdict)
    if found.engine:
        say(f"Engine: {found.engine['name']}. {found.engine['reason']}")
    for note in history.notes:
        say(advice(note["text"], note.get("fix")))
    if steps := store.folder(found).kept_steps():
        say(f"Checkpoints: {', '.join(map(str, steps))}")
    say(f"Log: {store.folder(found).log}\n\n{found.recipe.to_yaml().rstrip()}")


def stop(run: RunName, as_json: AsJson = False) -> None:
    store = caught_up_store()
    ended = wait_for(store, runs.stop_run(store, run), stop=lambda: None)
    if as_json:
        print_run_json(store, ended)
    else:
        say(describe(ended))


def delete(
    run: RunName, dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be lost.")] = False
) -> None:
    store = caught_up_store()
    removal = storage.removal_of(store, f"run:{run}")
    removal.check()
    if dry_run:
        say(removal.consequence)
        return
    remark(removal.consequence)
    runs.delete_run(store, run)
    say(f"Deleted {run}.")
