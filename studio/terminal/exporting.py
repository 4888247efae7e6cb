"""`export`, `push`, `adapters` and `fetch-llama-cpp`: getting a run's result out."""

import shutil
from pathlib import Path

from ..errors import InputError
from ..jobs import exports, llama_cpp, pushes, runs, states
from ..jobs.views import AdapterView, ExportView, PushView
from ..llama_cpp import require_llama_cpp
from ..store.database import Store
from ..store.tables import Export
from ..units import size
from .output import print_json, print_table, say
from .waiting import caught_up_store, wait_for


def export(
    run: str, format: str, quantisation: str | None, step: int | None, out: Path, as_json: bool
) -> None:
    out = out.expanduser().resolve()
    _check_destination(out)
    store = caught_up_store()
    ended = _make(store, run, format, quantisation, step)
    if ended.verified:
        _copy(exports.verified_folder(store, ended), out)
    if as_json and not ended.bad_input:
        print_json(
            {**ExportView.of(ended).model_dump(mode="json"), "out": str(out) if ended.verified else None}
        )
    states.raise_unless_finished(ended)
    if ended.report and not as_json:
        for check in ended.report.checks:
            say(f"Passed  {check.name}: {check.detail}")
        for note in ended.report.notes:
            say(note, "yellow")
        say(f"Wrote {size(ended.report.size_bytes)} to {out}.", "bold")


def _make(store: Store, run: str, format: str, quantisation: str | None, step: int | None) -> Export:
    queued = exports.start_export(store, run, format, quantisation, step)
    return wait_for(store, queued, stop=lambda: exports.stop_export(store, queued.id))


def push(
    run: str,
    repo: str,
    format: str | None,
    quantisation: str | None,
    step: int | None,
    public: bool,
    as_json: bool,
) -> None:
    # Before the export, which may take long.
    repo = pushes.repo_name(repo)
    store = caught_up_store()
    format = format or ("merged" if runs.get_run(store, run).method == "full" else "adapter")
    made = _make(store, run, format, quantisation, step)
    states.raise_unless_finished(made)
    queued = pushes.start_push(store, made.id, repo, private=not public)
    ended = wait_for(store, queued, stop=lambda: pushes.stop_push(store, queued.id))
    states.raise_unless_finished(ended)
    if as_json:
        print_json(PushView.of(ended).model_dump(mode="json"))
    else:
        say(f"Pushed to {ended.url}, which is {'private' if ended.private else 'public'}.", "bold")


def list_adapters(as_json: bool) -> None:
    entries = exports.list_adapters(caught_up_store())
    if as_json:
        print_json([AdapterView.of(entry).model_dump(mode="json") for entry in entries])
    elif not entries:
        say("No run has finished yet. `tuneloft runs` lists those that have started.")
    else:
        print_table(("Id", "Name", "Base", "Method", "Size", "Verdict", "Exports"), map(_row, entries))


def _row(entry: exports.AdapterEntry) -> tuple[str, ...]:
    run = entry.run
    formats = ", ".join(dict.fromkeys(export.format for export in entry.exports if export.verified))
    verdict = run.verdict.headline if run.verdict else ""
    return run.id, run.name, run.model, run.method or "", size(entry.size_bytes), verdict, formats


def fetch_llama_cpp(as_json: bool) -> None:
    store = caught_up_store()
    ended = wait_for(store, llama_cpp.start_fetch(store), stop=lambda: llama_cpp.stop_fetch(store))
    states.raise_unless_finished(ended)
    found = require_llama_cpp()
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        say(f"GGUF exports use the llama.cpp {found.origin}.")


def _check_destination(out: Path) -> None:
    # Beside an older export's files, a loader may pick the wrong weights.
    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"{out} already holds files. Give --out a new or empty folder.")
    nearest = next(path for path in (out, *out.parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file. Give --out a new or empty folder.")


def _copy(source: Path, out: Path) -> None:
    _check_destination(out)
    written = [out / path.name for path in source.iterdir()]
    out.mkdir(parents=True, exist_ok=True)
    try:
        for path in written:
            (shutil.copytree if (source / path.name).is_dir() else shutil.copyfile)(source / path.name, path)
    except BaseException:
        # Half a model is worse than none.
        for path in written:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        raise
