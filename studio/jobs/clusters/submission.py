"""The script or manifest of a run's present turn, for whoever wants to read it or submit it by hand."""

import shlex
from pathlib import Path

from pydantic import BaseModel

from ...errors import ConflictError
from ...store.database import Store
from ..runs import get_run
from .targets import scheduler_of


class Submission(BaseModel):
    file: Path
    text: str
    command: str


def submission_of(store: Store, run_id_or_name: str) -> Submission:
    run = get_run(store, run_id_or_name)
    if not run.recipe.cluster:
        raise ConflictError(f"{run.name} trains on this machine. Give its recipe a `cluster`.")
    if not run.active:
        raise ConflictError(f"{run.name} is {run.status}, so there is nothing to submit. Resume or clone it.")
    if run.cluster_job is None:
        raise ConflictError(f"{run.name} is still being prepared. Ask again in a moment.")
    scheduler = scheduler_of(store, run)
    return Submission(
        file=scheduler.file, text=scheduler.text(), command=shlex.join(scheduler.submit_command())
    )
