"""`data generate`: a teacher writes a dataset from prompts or documents."""

import os
import shutil
from pathlib import Path

from ..errors import InputError, TuneloftError
from ..files import atomic_write, typed_path
from ..openai_client import key_for
from ..queue import states
from ..queue.turns import Turns
from ..recipe.generation import GenerationSettings, read_generation
from ..service import generating, records
from ..store.database import Store
from ..store.tables import Dataset, Status
from .output import print_json, remark, say
from .progress import caught_up_store, wait_for


def generate(spec: Path, out: Path | None, trial: bool, fresh: bool, as_json: bool) -> None:
    settings = read_generation(spec)
    if out:
        out = typed_path(out).resolve()
        _check_target(out, spec, settings)
    store = caught_up_store()
    job = generating.start_generation(store, settings, trial, fresh, _key_to_lend(store, settings))
    if endpoint := settings.teacher.endpoint:
        remark(f"The text of {job.dataset_name} goes to {endpoint.host}.", "bold")
    for judge in (grader for grader in settings.graders if grader.url):
        remark(f"The prompts and their answers go to the judge at {judge.url}.", "bold")
    job = wait_for(store, job, stop=lambda: generating.stop_generation(store, job.id))
    source = records.get(store, Dataset, job.dataset_id)
    for note in source.table.notes if source.table else ():
        remark(note)
    if job.status == Status.stopped:
        raise TuneloftError("Stopped. The same command goes on, without asking again for what it has.")
    states.raise_unless_finished(job)
    if out:
        with atomic_write(out) as partial:
            shutil.copyfile(generating.rows_of(store, job), partial)
    view = generating.GenerationView.of(store, job)
    if as_json:
        print_json(view)
    else:
        _show(view, out)


def _check_target(out: Path, spec: Path, settings: GenerationSettings) -> None:
    """Before the teacher is paid."""
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file's name, such as rows.jsonl.")
    if str(out) in (settings.source, str(spec.resolve())):
        raise InputError(f"{out} is read by this command, and would be lost. Give --out another name.")
    if out.is_relative_to(settings.source):
        raise InputError(f"{out} would become a part of the source. Put it outside {settings.source}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out.parent, os.W_OK):
        raise InputError(f"Nothing can be written in {out.parent}. Give --out another place.")


def _key_to_lend(store: Store, settings: GenerationSettings) -> str:
    """A server that is awake launches the worker, which then lacks this command's environment."""
    endpoint = settings.teacher.endpoint
    key = key_for(endpoint, home=store.home) if endpoint else None
    return key if key and not Turns(store.home, is_server=False).is_wanted() else ""


def _show(view: generating.GenerationView, out: Path | None) -> None:
    report = view.report
    assert report
    for number, row in enumerate(report.first_rows if view.trial else (), 1):
        say(f"Row {number}", "bold")
        for part in ("messages", "prompt", "chosen", "rejected"):
            for turn in row.get(part, ()):
                name = part if part in ("chosen", "rejected") else turn["role"]
                say(f"  {name}: {turn['content'] or turn.get('tool_calls')}".replace("\n", "\n    "))
    say(report.sentence)
    for one in report.dropped:
        say(f"- {one.title}, as in row {one.row:,}: {one.example!r}. {one.advice}".strip(), "yellow")
    if report.estimate:
        say(report.estimate.sentence, "bold")
    if view.result_id:
        say(f"Train on them with `dataset: {out or view.result_id}`.", "bold")
