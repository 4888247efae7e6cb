"""`rewards list`, `rewards try` and `completions`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..jobs import states, trials
from ..rewards.catalog import BUILT_INS
from ..rewards.sandbox import sandbox_problem
from ..store.database import Store
from .output import print_json, print_table, remark, say
from .training import read_recipes
from .waiting import caught_up_store, wait_for


def list_rewards(as_json: bool) -> None:
    problem = sandbox_problem()
    if as_json:
        built_in = {name: asdict(one) for name, one in BUILT_INS.items()}
        print_json({"built_in": built_in, "sandbox_problem": problem})
        return
    print_table(("Name", "Score"), [(name, one.description) for name, one in BUILT_INS.items()])
    if problem:
        remark(f"Rewards that run the model's code cannot be used here. {problem}", "yellow")


def try_rewards(recipe_file: Path, texts: Sequence[str], position: int, as_json: bool) -> None:
    (recipe, *others), _ = read_recipes(recipe_file)
    if others:
        remark(f"The sweep has {len(others) + 1} runs. These are the rewards of the first.")
    store = Store.from_environment()
    queued = trials.start_trial(store, recipe, texts, position)
    trial = wait_for(store, queued, stop=lambda: trials.stop_trial(store, queued.id))
    states.raise_unless_finished(trial)
    assert trial.report  # It finished.
    if as_json:
        print_json(trial.report.model_dump(mode="json"))
        return
    _show_prompt(trial.report.row, trial.report.messages, trial.report.answer)
    for one in trial.report.texts:
        _show_answer(one.text, one.reward, one.rewards)
        for name, reason in one.reasons.items():
            say(f"{name}: {reason}", "dim")
    for note in trial.report.notes:
        remark(note, "yellow")


def show_completions(run: str, step: int | None, as_json: bool) -> None:
    found = trials.completions_of(caught_up_store(), run, step)
    if as_json:
        print_json(found.model_dump(mode="json"))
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


def _show_answer(text: str, total: float, rewards: dict[str, float | None]) -> None:
    parts = (f"{name} {'no opinion' if value is None else f'{value:.3g}'}" for name, value in rewards.items())
    say(f"\nReward {total:.3g} ({', '.join(parts)})", "bold")
    say("  " + text.replace("\n", "\n  "))
