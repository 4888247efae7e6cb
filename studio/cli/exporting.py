"""`export`, `push`, `adapters` and `fetch-llama-cpp`: getting a run's result out."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..files import check_destination, filling, typed_path
from ..models.llama_cpp import require_llama_cpp
from ..protocol.specs import ExportFormat, Quantisation
from ..queue import states
from ..service import exports, runs
from ..service.views import AdapterView, ExportView, PushView
from ..store.database import Store
from ..store.tables import Export
from ..units import size
from .options import AsJson, RunName, Step
from .output import print_json, print_table, say
from .progress import caught_up_store, wait_for

Quantised = Annotated[Quantisation | None, Option(case_sensitive=False, help="For GGUF. Q8_0 by default.")]


def export(
    run: RunName,
    format: Annotated[
        ExportFormat, Option(help="The adapter alone, a whole model, or one file for llama.cpp.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    quantisation: Quantised = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    out = typed_path(out).resolve()
    check_destination(out, "--out")
    store = caught_up_store()
    ended = _make(store, run, format, quantisation, step)
    if ended.downloadable:
        _copy(exports.export_files(store, ended), out)
    if as_json and not ended.bad_input:
        print_json(
            {**ExportView.of(ended).model_dump(mode="json"), "out": str(out) if ended.downloadable else None}
        )
    states.raise_unless_finished(ended)
    if ended.report and not as_json:
        for check in ended.report.checks:
            say(f"Passed  {check.name}: {check.detail}")
        if ended.report.unchecked:
            say(f"Could not be checked here. {ended.report.unchecked}", "yellow")
        for note in ended.report.notes:
            say(note, "yellow")
        say(f"Wrote {size(ended.report.size_bytes)} to {out}.", "bold")


def _make(store: Store, run: str, format: str, quantisation: str | None, step: int | None) -> Export:
    queued = exports.start_export(store, run, format, quantisation, step)
    return wait_for(store, queued)


def push(
    run: RunName,
    repo: Annotated[str, Argument(metavar="REPO", help="On the Hub, as in your-name/my-model.")],
    format: Annotated[ExportFormat | None, Option(help="The adapter by default, if the run has one.")] = None,
    quantisation: Quantised = None,
    step: Step = None,
    public: Annotated[bool, Option("--public", help="Let anyone see a new repository.")] = False,
    as_json: AsJson = False,
) -> None:
    repo = exports.repo_name(repo)
    store = caught_up_store()
    format = format or ("merged" if runs.get_run(store, run).method == "full" else "adapter")
    made = _make(store, run, format, quantisation, step)
    states.raise_unless_finished(made)
    queued = exports.start_push(store, made.id, repo, private=not public)
    ended = wait_for(store, queued)
    states.raise_unless_finished(ended)
    if as_json:
        print_json(PushView.of(ended))
    else:
        say(f"Pushed to {ended.url}, which is {'private' if ended.private else 'public'}.", "bold")


def list_adapters(as_json: AsJson = False) -> None:
    entries = exports.list_adapters(caught_up_store())
    if as_json:
        print_json([AdapterView.of(entry) for entry in entries])
    elif not entries:
        say("No run has finished yet. `tuneloft runs` lists those that have started.")
    else:
        print_table(("Id", "Name", "Base", "Method", "Size", "Verdict", "Exports"), map(_row, entries))


def _row(entry: exports.AdapterEntry) -> tuple[str, ...]:
    run = entry.run
    formats = ", ".join(dict.fromkeys(export.format for export in entry.exports if export.downloadable))
    verdict = run.verdict.headline if run.verdict else ""
    return run.id, run.name, run.model, run.method or "", size(entry.size_bytes), verdict, formats


def fetch_llama_cpp(as_json: AsJson = False) -> None:
    store = caught_up_store()
    ended = wait_for(store, exports.start_fetch(store), stop=lambda: exports.stop_fetch(store))
    states.raise_unless_finished(ended)
    found = require_llama_cpp()
    if as_json:
        print_json(found)
    else:
        say(f"GGUF exports use the llama.cpp {found.origin}.")


def _copy(files: dict[str, Path], out: Path) -> None:
    with filling(out, "--out", list(files)):
        for name, file in files.items():
            shutil.copyfile(file, out / name)
