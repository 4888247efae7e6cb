"""`export`: check a run's result, then copy it out."""

import shutil
from pathlib import Path

from ..errors import InputError
from ..jobs import exports, states
from ..jobs.views import ExportView
from ..units import size
from .managing import caught_up_store
from .output import print_json, say
from .waiting import wait_for


def export(run: str, format: str, out: Path, as_json: bool) -> None:
    out = out.expanduser().resolve()
    _check_destination(out)
    store = caught_up_store()
    queued = exports.start_export(store, run, format)
    ended = wait_for(store, queued, stop=lambda: exports.stop_export(store, queued.id))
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
        say(f"Wrote {size(ended.report.size_bytes)} to {out}.", "bold")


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
