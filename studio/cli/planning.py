"""`plan`: what the wizard's Review shows, as text."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..data.audit.report import Audit, finding_rows
from ..planning.plan import Plan
from ..queue import states
from ..service import runs
from ..service.views import PlanView
from ..store.database import Store
from ..tasks import TASKS
from ..units import duration, size
from .options import AsJson, RecipeFile
from .output import advice, print_json, print_table, say
from .progress import wait_for
from .training import read_first_recipe

BAR_WIDTH = 30
ROWS_NAMED = 5


def plan(
    recipe: RecipeFile,
    card: Annotated[str | None, Option(help="Plan for another card, such as t4, rtx-4090 or h100.")] = None,
    as_json: AsJson = False,
) -> None:
    first = read_first_recipe(recipe, "This is the plan for the first.")
    store = Store.from_environment()
    queued = runs.start_plan(store, first, card, fresh=True)
    ended = wait_for(store, queued, quiet=True)
    states.raise_unless_finished(ended)
    if as_json:
        print_json(PlanView.of(ended))
    elif ended.prepared:
        _show_audit(ended.prepared.audit, store.folder(ended).data)
        _show_cost(ended.prepared.plan, TASKS[ended.prepared.audit.task].batch_unit)
        _show_advice(ended.prepared.plan)


def _show_audit(audit: Audit, data: Path) -> None:
    say("Data", "bold")
    say(audit.layout)
    say(
        f"{audit.source_rows:,} rows: {audit.train_rows:,} to train on, {audit.held_out_rows:,} held out, "
        f"{audit.skipped_rows:,} skipped."
    )
    only_prompts = TASKS[audit.task].writes_answers
    trained = " in the prompts" if only_prompts else f", {audit.trained_share:.0%} of them trained"
    say(f"{audit.tokens:,} tokens{trained}. Stop token: {audit.stop_token}")
    say(
        f"Tokens in a row: median {audit.median_length:,}, longest {audit.longest:,}. "
        f"max_length is {audit.max_length:,}; {audit.suggested_max_length:,} is suggested."
    )
    for finding in audit.findings:
        numbers = ", ".join(str(row.row) for row in finding_rows(data, finding.key, limit=ROWS_NAMED))
        more = ", ..." if finding.count > ROWS_NAMED else ""
        text = f"- {finding.title} (rows {numbers}{more}). {finding.explanation}"
        say(advice(text, finding.fix), "yellow" if finding.level == "warning" else None)
    for note in audit.other_notes:
        say(f"- {note}")


def _show_cost(plan: Plan, batch_unit: str) -> None:
    chosen, learning = plan.execution, plan.learning
    estimate = " (an estimate: this machine does not have it)" if plan.hypothetical else ""
    say(f"\n{chosen.method} on {plan.device.name}{estimate}", "bold")
    epochs = f"{learning.epochs:.3g}"
    passes = "1 epoch" if epochs == "1" else f"{epochs} epochs"
    say(
        f"{learning.total_steps:,} steps of {learning.batch_size:,} {batch_unit}s ({passes}): "
        f"about {duration(chosen.seconds)}, and {size(chosen.disk_bytes)} of disk.\n"
    )
    whole = max(plan.available_bytes, chosen.peak_bytes, 1)
    parts = {**chosen.memory, "Peak": chosen.peak_bytes, "Available": plan.available_bytes}
    bars = [(part, size(count), "#" * round(BAR_WIDTH * count / whole)) for part, count in parts.items()]
    print_table(("Memory", "", ""), bars)
    say()
    methods = [
        (
            one.method + (" (chosen)" if one.method == chosen.method else ""),
            size(one.peak_bytes),
            "yes" if one.fits else "no",
            duration(one.seconds),
            size(one.disk_bytes),
        )
        for one in plan.methods
    ]
    print_table(("Method", "Peak memory", "Fits", "Time", "Disk"), methods)


def _show_advice(plan: Plan) -> None:
    say("\nChoices", "bold")
    for choice in plan.choices:
        say(f"- {choice.setting}: {choice.value}. {choice.reason}")
    if plan.notes:
        say("\nAdvice", "bold")
    for note in plan.notes:
        say(f"- {advice(note.text, note.fix)}", "yellow" if note.level == "warning" else None)
    if plan.refusal:
        say(f"\nThis run cannot start. {advice(plan.refusal.text, plan.refusal.fix)}", "bold red")
