"""`plan`: what the wizard's Review shows, as text."""

from pathlib import Path

from ..data.audit import Audit, finding_rows
from ..jobs import previews, states
from ..jobs.views import PreviewView
from ..planning.plan import Plan
from ..store.database import Store
from ..units import duration, size
from .output import advice, print_json, print_table, remark, say
from .training import read_recipes
from .waiting import wait_for

BAR_WIDTH = 30
ROWS_NAMED = 5


def plan(recipe_file: Path, card: str | None, as_json: bool) -> None:
    (recipe, *others), _ = read_recipes(recipe_file)
    if others:
        remark(f"The sweep has {len(others) + 1} runs. This is the plan for the first.")
    store = Store.from_environment()
    queued = previews.start_preview(store, recipe, card, fresh=True)
    preview = wait_for(store, queued, stop=lambda: previews.stop_preview(store, queued.id), quiet=True)
    states.raise_unless_finished(preview)
    if as_json:
        print_json(PreviewView.of(preview).model_dump(mode="json"))
    elif preview.prepared:
        _show_audit(preview.prepared.audit, store.folder(preview).data)
        _show_cost(preview.prepared.plan, preview.prepared.audit.task)
        _show_advice(preview.prepared.plan)


def _show_audit(audit: Audit, data: Path) -> None:
    say("Data", "bold")
    say(audit.layout)
    say(
        f"{audit.source_rows:,} rows: {audit.train_rows:,} to train on, {audit.held_out_rows:,} held out, "
        f"{audit.skipped_rows:,} skipped."
    )
    trained = " in the prompts" if audit.task == "grpo" else f", {audit.trained_share:.0%} of them trained"
    say(f"{audit.tokens:,} tokens{trained}. Stop token: {audit.stop_token}")
    say(
        f"Tokens in a row: median {audit.median_length:,}, longest {audit.longest:,}. "
        f"max_length is {audit.max_length:,}; {audit.suggested_max_length:,} is suggested."
    )
    for finding in audit.findings:
        numbers = ", ".join(str(row.row) for row in finding_rows(data, finding.key, limit=ROWS_NAMED))
        more = ", ..." if finding.count > ROWS_NAMED else ""
        text = f"- {finding.title} (rows {numbers}{more}). {finding.detail}"
        say(advice(text, finding.fix), "yellow" if finding.level == "warning" else None)
    for note in audit.notes:
        say(f"- {note}")


def _show_cost(plan: Plan, task: str) -> None:
    chosen, learning = plan.execution, plan.learning
    estimate = " (an estimate: this machine does not have it)" if plan.hypothetical else ""
    say(f"\n{chosen.method} on {plan.device.name}{estimate}", "bold")
    unit = {"dpo": "pairs", "grpo": "answers"}.get(task, "rows")
    epochs = f"{learning.epochs:.3g}"
    passes = "1 epoch" if epochs == "1" else f"{epochs} epochs"
    say(
        f"{learning.total_steps:,} steps of {learning.batch_size:,} {unit} ({passes}): "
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
