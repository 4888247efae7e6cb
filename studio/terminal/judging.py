"""`eval` and `compare`: a verdict, and runs side by side."""

import json
from collections.abc import Sequence
from typing import Any

from ..jobs import comparing, states, verdicts
from ..jobs.views import ComparisonView
from ..store import history
from ..store.tables import Run
from ..verdict import Scores, Verdict
from .output import print_json, print_table, remark, say
from .waiting import caught_up_store, wait_for


def evaluate(run: str, dataset: str, answers: int | None, step: int | None, as_json: bool) -> None:
    store = caught_up_store()
    queued = verdicts.start_scoring(store, run, dataset, answers, step)
    scoring = wait_for(store, queued, stop=lambda: verdicts.stop_scoring(store, queued.id))
    states.raise_unless_finished(scoring)
    assert scoring.verdict  # It finished.
    if as_json:
        notes = history.notes_of(store, scoring)
        print_json({**scoring.verdict.model_dump(mode="json"), "id": scoring.id, "notes": notes})
    else:
        show_verdict(scoring.verdict)


def show_verdict(verdict: Verdict) -> None:
    say(verdict.sentence, "bold")
    rows = [
        (one.title, one.show(one.base), one.show(one.tuned), one.difference, f"{one.rows:,}")
        for one in verdict.comparisons
    ]
    print_table(("Measure", "Base", "Tuned", "Difference (95% interval)", "Rows"), rows)
    say(verdict.coverage)
    for warning in verdict.warnings:
        say(warning, "yellow")


def compare(names: Sequence[str], as_json: bool) -> None:
    comparison = comparing.compare(caught_up_store(), names)
    if as_json:
        print_json(ComparisonView.of(comparison).model_dump(mode="json"))
        return
    runs = comparison.runs
    rows = [[setting, *map(setting_text, values)] for setting, values in comparison.differences.items()]
    rows += [[title, *cells] for title, cells in held_out_figures(runs).items()]
    rows.append(["Verdict", *(run.verdict.headline if run.verdict else "" for run in runs)])
    print_table(["", *(run.name for run in runs)], rows)
    if comparison.caveat:
        remark(comparison.caveat, "yellow")


def print_metrics(names: Sequence[str]) -> None:
    store = caught_up_store()
    for piece in comparing.metrics_csv(store, comparing.find_runs(store, names)):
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
