"""`eval`, `compare` and `metrics`: a verdict, and runs side by side."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from ..protocol.verdict import Scores, Verdict
from ..queue import states
from ..service import comparing, evaluations
from ..service.views import ComparisonView
from ..store import history
from ..store.tables import Run
from .options import AsJson, RunName, RunNames, Step
from .output import print_json, print_table, remark, say
from .waiting import caught_up_store, wait_for


def evaluate(
    run: RunName,
    dataset: Annotated[str, Option(metavar="FILE", help="A file, a Hub id or a dataset's id.")],
    answers: Annotated[
        int | None, Option(min=0, max=2**53, help="Rows to answer: all by default, 0 for loss alone.")
    ] = None,
    step: Step = None,
    as_json: AsJson = False,
    config: Annotated[str | None, Option(help="Which subset of a Hub dataset.")] = None,
    split: Annotated[str | None, Option(help="Which split of a Hub dataset, as in 'test[:200]'.")] = None,
) -> None:
    store = caught_up_store()
    queued = evaluations.start_evaluation(store, run, dataset, answers, step, config, split)
    ended = wait_for(store, queued)
    states.raise_unless_finished(ended)
    assert ended.verdict  # It finished.
    if as_json:
        notes = history.notes_of(store, ended)
        print_json({**ended.verdict.model_dump(mode="json"), "id": ended.id, "notes": notes})
    else:
        show_verdict(ended.verdict)


def show_verdict(verdict: Verdict) -> None:
    say(verdict.sentence, "bold")
    for before, comparisons in verdict.tables.items():
        rows = [
            (one.title, one.show(one.base), one.show(one.tuned), one.difference, f"{one.rows:,}")
            for one in comparisons
        ]
        print_table(("Measure", before, "Tuned", "Difference (95% interval)", "Rows"), rows)
    say(verdict.coverage)
    for warning in verdict.warnings:
        say(warning, "yellow")


def compare(runs: RunNames, as_json: AsJson = False) -> None:
    comparison = comparing.compare(caught_up_store(), runs)
    if as_json:
        print_json(ComparisonView.of(comparison))
        return
    rows = [[setting, *map(setting_text, values)] for setting, values in comparison.differences.items()]
    rows += [[title, *cells] for title, cells in held_out_figures(comparison.runs).items()]
    rows.append(["Verdict", *(run.verdict.headline if run.verdict else "" for run in comparison.runs)])
    print_table(["", *(run.name for run in comparison.runs)], rows)
    if comparison.caveat:
        remark(comparison.caveat, "yellow")


def print_metrics(runs: RunNames) -> None:
    store = caught_up_store()
    for piece in comparing.metrics_csv(store, comparing.find_runs(store, runs)):
        print(piece, end="")


def setting_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def held_out_figures(runs: Sequence[Run]) -> dict[str, list[str]]:
    """A cell for each run, under each title that any of them has a figure for."""
    tuned = [run.verdict.tuned if run.verdict else Scores() for run in runs]
    figures = {
        "Held-out loss": (".4f", [run.held_out_loss for run in runs]),
        "Preference accuracy": (".1%", [scores.preference_accuracy for scores in tuned]),
        "Held-out reward": (".3f", [scores.reward for scores in tuned]),
    }
    return {
        title: ["" if value is None else format(value, shape) for value in values]
        for title, (shape, values) in figures.items()
        if any(value is not None for value in values)
    }
