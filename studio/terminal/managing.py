"""`runs`, `show`, `stop` and `delete`."""

from ..jobs import runs
from ..verdict import HEADLINES
from .judging import show_verdict
from .output import advice, print_json, print_table, say
from .training import describe, print_run_json
from .waiting import caught_up_store, wait_for


def list_runs(as_json: bool) -> None:
    found = runs.list_runs(caught_up_store())
    if as_json:
        print_json([run.model_dump(mode="json") for run in found])
    elif not found:
        say("There are no runs yet. Start one with `tuneloft`, or with `tuneloft train RECIPE.yaml`.")
    else:
        rows = [
            (
                run.id,
                run.name,
                run.status,
                f"{run.step}/{run.total_steps}" if run.total_steps else "",
                "" if run.held_out_loss is None else f"{run.held_out_loss:.4f}",
                next((text for outcome, text in HEADLINES.items() if outcome == run.verdict_outcome), ""),
                f"{run.created_at.astimezone():%Y-%m-%d %H:%M}",
            )
            for run in found
        ]
        print_table(("Id", "Name", "Status", "Step", "Held-out loss", "Verdict", "Created"), rows)


def show(name: str, as_json: bool) -> None:
    store = caught_up_store()
    history = runs.run_history(store, name, points=0)
    run = history.run
    if as_json:
        print_run_json(store, run)
        return
    say(describe(run), "bold")
    if run.error:
        say(run.error, "red")
    if run.verdict:
        show_verdict(run.verdict)
    if run.engine:
        say(f"Engine: {run.engine['name']}. {run.engine['reason']}")
    for note in history.notes:
        say(advice(note["text"], note.get("fix")))
    if steps := store.folder(run).kept_steps():
        say(f"Checkpoints: {', '.join(map(str, steps))}")
    say(f"Log: {store.folder(run).log}\n\n{run.recipe.to_yaml().rstrip()}")


def stop(name: str, as_json: bool) -> None:
    store = caught_up_store()
    run = wait_for(store, runs.stop_run(store, name), stop=lambda: None)
    if as_json:
        print_run_json(store, run)
    else:
        say(describe(run))


def delete(name: str) -> None:
    runs.delete_run(caught_up_store(), name)
    say(f"Deleted {name}.")
