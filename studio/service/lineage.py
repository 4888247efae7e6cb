"""Where a run comes from and what followed it, and the name and notes that its user gives it."""

from dataclasses import dataclass

from sqlmodel import col, select

from ..errors import InputError
from ..files import as_text
from ..store.database import Store
from ..store.json_columns import json_at
from ..store.tables import Dataset, Run
from .runs import find_run
from .versions import newest_version

LONGEST_NAME = 120
LONGEST_NOTES = 20_000
CLONES_SHOWN = 10


@dataclass(frozen=True)
class Lineage:
    # Each is None if there is none, or it has been deleted.
    parent: Run | None
    dataset: Dataset | None
    newer_data: Dataset | None
    # Ids and names, newest first.
    clones: list[tuple[str, str]]


def lineage_of(store: Store, run: Run) -> Lineage:
    clones = select(Run.id, Run.name).where(json_at(Run.recipe, "$.cloned_from") == run.id)
    newer = newer_data(store, run.dataset_id)
    with store.read() as session:
        return Lineage(
            parent=session.get(Run, run.recipe.cloned_from or run.recipe.start_from or ""),
            dataset=session.get(Dataset, run.dataset_id),
            newer_data=newer,
            clones=list(session.exec(clones.order_by(col(Run.created_at).desc()).limit(CLONES_SHOWN))),
        )


def newer_data(store: Store, dataset_id: str) -> Dataset | None:
    newest = newest_version(store, dataset_id)
    return newest if newest and newest.id != dataset_id else None


def annotate_run(store: Store, id_or_name: str, name: str | None = None, notes: str | None = None) -> Run:
    """What is None stays as it is. The recipe keeps the name that the run was started with."""
    if name is not None:
        name = " ".join(as_text(name).split())
        if not 0 < len(name) <= LONGEST_NAME:
            raise InputError(f"Give the run a name of 1 to {LONGEST_NAME} characters.")
    if notes is not None:
        notes = as_text(notes).replace("\r\n", "\n").strip()
        if len(notes) > LONGEST_NOTES:
            raise InputError(
                f"Notes hold {LONGEST_NOTES:,} characters, and these have {len(notes):,}. Shorten them."
            )
    with store.write() as session:
        run = find_run(session, id_or_name)
        run.name = name or run.name
        if notes is not None:
            run.user_notes = notes or None
    return run
