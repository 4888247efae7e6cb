"""`eval`, `answers`, `compare` and `metrics`: a verdict, its answers, and runs side by side."""

import json
import sys
from collections.abc import Sequence
from textwrap import indent
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import InputError
from ..protocol.verdict import Scores, Verdict
from ..queue import states
from ..service import comparing, evaluations, outside
from ..service.answers import (
    RIGHT_OR_WRONG,
    AnswerFilter,
    AnswerPage,
    count_answers,
    job_named,
    open_answers,
    prompt_text,
    written_as,
)
from ..service.pairs import pair_if_two, pair_runs
from ..service.views import ComparisonView
from ..store import history
from ..store.database import Store
from ..store.tables import Evaluation, Run
from .options import AsJson, RunName, RunNames, Step
from .output import print_json, print_table, remark, say
from .progress import caught_up_store, wait_for

MOST_LISTED = 12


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
    _show_evaluation(store, queued, as_json)


def _show_evaluation(store: Store, queued: Evaluation, as_json: bool) -> None:
    ended = wait_for(store, queued)
    states.raise_unless_finished(ended)
    assert ended.verdict  # It finished.
    if as_json:
        notes = history.notes_of(store, ended)
        print_json({**ended.verdict.model_dump(mode="json"), "id": ended.id, "notes": notes})
    else:
        show_verdict(ended.verdict)


def show_verdict(verdict: Verdict, tuned: str = "Tuned") -> None:
    say(verdict.sentence, "bold")
    for before, comparisons in verdict.tables.items():
        rows = [
            (one.title, one.show(one.base), one.show(one.tuned), one.difference, f"{one.rows:,}")
            for one in comparisons
        ]
        print_table(("Measure", before, tuned, "Difference (95% interval)", "Rows"), rows)
    if fields := verdict.tuned.fields:
        earlier, weakest = verdict.base.fields or {}, sorted(fields, key=fields.__getitem__)
        shares = [(key, f"{earlier.get(key, 0):.1%}", f"{fields[key]:.1%}") for key in weakest[:MOST_LISTED]]
        print_table((_weakest("Field", len(fields)), verdict.base_title, tuned), shares)
    if report := verdict.tuned.labels:
        labels = [
            (one.label, f"{one.precision:.1%}", f"{one.recall:.1%}", f"{one.expected:,}")
            for one in sorted(report.labels, key=lambda one: one.f1)[:MOST_LISTED]
        ]
        print_table((_weakest("Label", len(report.labels)), "Precision", "Recall", "Rows"), labels)
    say(verdict.coverage)
    for warning in verdict.warnings:
        say(warning, "yellow")


def _weakest(title: str, count: int) -> str:
    return title if count <= MOST_LISTED else f"{title} (the weakest {MOST_LISTED} of {count:,})"


def answers(
    run: Annotated[str, Argument(metavar="RUN", help="A run's id or name, or a scoring's id.")],
    wrong: Annotated[bool, Option("--wrong", help="Only the wrong answers.")] = False,
    label: Annotated[str, Option(help="Only rows that expect this label.")] = "",
    field: Annotated[str, Option(help="Only answers in which this field is wrong.")] = "",
    search: Annotated[str, Option(help="Only rows that hold this text.")] = "",
    against: Annotated[
        str | None, Option(metavar="RUN", help="Put this run's answers in the base model's place.")
    ] = None,
    offset: Annotated[int, Option(min=0, max=2**53, help="Skip so many.")] = 0,
    limit: Annotated[int | None, Option(min=1, max=2**53, help="Show so many: all by default.")] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print all that match as CSV.")] = False,
) -> None:
    if as_csv and (as_json or offset or limit):
        raise InputError("--csv prints all the answers that match. Leave out --json, --offset and --limit.")
    store, wanted = caught_up_store(), AnswerFilter(wrong=wrong, label=label, field=field, q=search)
    if as_json and not against and job_named(store, run)[1].verdict is None:
        remark("It has no verdict, so it has no answers.", "yellow")
        print_json(AnswerPage(total=0, answers=[]))
        return
    found = pair_runs(store, against, run) if against else open_answers(store, run)
    if as_csv:
        sys.stdout.writelines(written_as("csv", found, wanted))
        return
    page = (found if as_json else found.wrong_first()).page(wanted, offset, limit or found.verdict.answered)
    if wrong and (undecided := count_answers(found.rows, wanted).marks[None]):
        remark(f"Left out: {undecided:,} that are marked neither right nor wrong, as free text is.", "yellow")
    if as_json:
        print_json(page)
        return
    for row in page.answers:
        turn = f", turn {row.turn}" if row.turn else ""
        mark = (
            f": {RIGHT_OR_WRONG[row.tuned.right]}. {row.tuned.problem}" if row.tuned.right is not None else ""
        )
        say(f"Row {row.row}{turn}{mark}".strip(), "bold")
        texts = [("Prompt", prompt_text(row)), ("Expected", row.reference)]
        texts += [(found.verdict.base_title, row.base.text)] * bool(found.verdict.base_name)
        for title, text in (*texts, ("Tuned", row.tuned.text)):
            say(indent(f"{title}: {text}", "  "))
    say(f"Shown: {len(page.answers):,} of {page.total:,}. {found.verdict.coverage}")


def compare(
    runs: RunNames,
    as_json: AsJson = False,
    url: Annotated[
        str | None, Option(help="Compare one run with a model at this OpenAI-compatible address.")
    ] = None,
    model: Annotated[str, Option(help="That model's name.")] = "",
    prompt: Annotated[str, Option(help="That model's system prompt.")] = "",
    answers: Annotated[int | None, Option(min=1, max=2**53, help="Rows to ask it: all by default.")] = None,
) -> None:
    store = caught_up_store()
    if url or model or prompt or answers:
        if not url or len(runs) != 1:
            raise InputError("To compare with an outside model, name one run, and give --url and --model.")
        plan = outside.plan_outside(store, runs[0], url, model, prompt, answers)
        for warning in plan.warnings:
            remark(warning, "yellow")
        _show_evaluation(store, outside.start_outside(store, plan), as_json)
        return
    comparison = comparing.compare(store, runs)
    paired, why_not = pair_if_two(store, comparison.runs)
    if as_json:
        print_json(ComparisonView.of(comparison, paired.verdict if paired else None, why_not))
        return
    rows = [[setting, *map(setting_text, values)] for setting, values in comparison.differences.items()]
    figures = held_out_figures(comparison.runs)
    rows += [[title, *figures[title]] for title in figures.keys() & {"Held-out loss"}]
    for group in comparison.scores:
        for line in group.lines:
            title = f"{line.title}, on {group.title}" if group.dataset_id else line.title
            rows.append([title, *(line.shown.get(run.id, "") for run in comparison.runs)])
    rows.append(["Verdict", *(run.verdict.headline if run.verdict else "" for run in comparison.runs)])
    print_table(["", *(run.name for run in comparison.runs)], rows)
    for doubt in filter(None, [comparison.caveat, why_not]):
        remark(doubt, "yellow")
    if paired:
        say(f"\n{paired.right_name} against {paired.verdict.base_title}, on the same rows:")
        show_verdict(paired.verdict, paired.right_name)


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
