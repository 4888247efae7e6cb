"""The functions that the commands once forwarded to, under their own argument names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..cli import evaluating, examples, exporting, grading, planning, training
from ..data.examples.mapping import Mapping


def train(recipe_file: Path, as_json: bool) -> None:
    training.train(recipe_file, as_json)


def resume(name: str, as_json: bool) -> None:
    training.resume(name, as_json)


def clone(name: str, changes: list[str], as_json: bool) -> None:
    training.clone(name, changes, as_json)


def further(name: str, changes: list[str], as_json: bool) -> None:
    training.further(name, changes, as_json)


def plan(recipe_file: Path, card: str | None, as_json: bool) -> None:
    planning.plan(recipe_file, card, as_json)


def compare(names: Sequence[str], as_json: bool) -> None:
    evaluating.compare(list(names), as_json)


def print_metrics(names: Sequence[str]) -> None:
    evaluating.print_metrics(list(names))


def export(run: str, format: Any, quantisation: Any, step: int | None, out: Path, as_json: bool) -> None:
    exporting.export(run, format, out, quantisation, step, as_json)


def show_run(name: str, as_json: bool) -> None:
    training.show(name, as_json)


def stop(name: str, as_json: bool) -> None:
    training.stop(name, as_json)


def delete(name: str) -> None:
    training.delete(name)


def try_rewards(recipe_file: Path, texts: Sequence[str], position: int, as_json: bool) -> None:
    grading.try_rewards(recipe_file, list(texts), position + 1, as_json)


def show_examples(file: Path, mapping: Mapping, as_json: bool) -> None:
    examples.show_data(file, mapping.prompt, mapping.answer, mapping.system, mapping.task, as_json)
