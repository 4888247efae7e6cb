"""`rewards list`, `rewards try` and `completions`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option, Typer

from ..grading.catalog import BUILT_INS
from ..grading.sandbox import sandbox_problem
from ..queue import states
from ..service import evaluations
from ..store.database import Store
from .options import AsJson, RecipeFile, RunName
from .output import print_json, print_table, remark, say
from .progress import caught_up_store, wait_for
from .training import read_first_recipe

rewards = Typer(no_args_is_help=True)


@rewards.command("list")
def list_rewards(as_json: AsJson = False) -> None:
    """List the built-in rewards."""
    problem = sandbox_problem()
    if as_json:
        built_in = {name: asdict(one) for name, one in BUILT_INS.items()}
        print_json({"built_in": built_in, "sandbox_problem": problem})
        return
    print_table(("Name", "Score"), [(name, one.description) for name, one in BUILT_INS.items()])
    if problem:
        remark(f"Rewards that run the model's code cannot be used here. {problem}", "yellow")


@rewards.command("try")
def try_rewards(
    recipe: RecipeFile,
    text: Annotated[list[str] | None, Option(help="An answer to score. May be repeated.")] = None,
    example: Annotated[int, Option(min=1, max=2**53, help="Which usable row is answered.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Score typed answers, or without any the model's own, with a recipe's rewards."""
    first = read_first_recipe(recipe, "These are the rewards of the first.")
    store = Store.from_environment()
    queued = evaluations.start_trial(store, first, text or [], example - 1)
    trial = wait_for(store, queued)
    states.raise_unless_finished(trial)
    assert trial.report  # It finished.
    if as_json:
        print_json(trial.report)
        return
    _show_prompt(trial.report.row, trial.report.messages, trial.report.answer)
    for one in trial.report.texts:
        _show_answer(one.text, one.reward, one.rewards)
        for name, reason in one.reasons.items():
            say(f"{name}: {reason}", "dim")
    if trial.report.printed:
        say("\nThe rewards printed", "bold")
        say(trial.report.printed.rstrip())
    for note in trial.report.notes:
        remark(note, "yellow")


def show_completions(
    run: RunName,
    step: Annotated[int | None, Option(help="The newest by default.")] = None,
    as_json: AsJson = False,
) -> None:
    found = evaluations.completions_of(caught_up_store(), run, step)
    if as_json:
        print_json(found)
        return
    say(f"Step {found.step:,}", "bold")
    for group in found.groups:
        say()
        _show_prompt(group.row, group.messages, group.answer)
        for one in group.completions:
            _show_answer(one.text + ("" if one.stopped else " [cut off]"), one.reward, one.rewards)


def _show_prompt(row: int, messages: list[dict[str, Any]], answer: str | None) -> None:
    say(f"Row {row:,}: {messages[-1]['content']}")
    if answer:
        say(f"Its answer: {answer}")


def _show_answer(text: str, total: float, scores: dict[str, float | None]) -> None:
    parts = (f"{name} {'no opinion' if value is None else f'{value:.3g}'}" for name, value in scores.items())
    say(f"\nReward {total:.3g} ({', '.join(parts)})", "bold")
    say("  " + text.replace("\n", "\n  "))
