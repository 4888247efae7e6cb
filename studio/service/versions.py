"""The versions of a dataset. Each is a dataset of its own, with an id, and never changes."""

import re
from collections.abc import Iterable
from typing import Any

from sqlmodel import Session, col, or_, select

from ..errors import InputError
from ..files import as_text
from ..queue.kinds import find
from ..store.database import Store
from ..store.tables import Dataset, Status

NAMED = re.compile(r"(.+)@(latest|\d{1,9})")
NOT_FAILED = col(Dataset.status).not_in([Status.failed, Status.stopped])


def family_of(session: Session, dataset: Dataset) -> list[Dataset]:
    """Newest first, without those whose import did not succeed."""
    first_id = dataset.family
    related = or_(col(Dataset.first_id) == first_id, col(Dataset.id) == first_id)
    found = session.exec(select(Dataset).where(related, NOT_FAILED).order_by(col(Dataset.version).desc()))
    return [one for one in found if one.family == first_id]


def versions_of(store: Store, dataset_id: str) -> list[Dataset]:
    with store.read() as session:
        return family_of(session, find(session, Dataset, dataset_id))


def newest_version(store: Store, dataset_id: str) -> Dataset | None:
    """The newest that can be trained on, which may be this one. None if no version is known to be left."""
    with store.read() as session:
        family = surviving_family(session, dataset_id)
        return next((one for one in family if one.status == Status.finished), None)


def surviving_family(session: Session, dataset_id: str) -> list[Dataset]:
    """The version may have been deleted, while another still names it."""
    id = as_text(dataset_id)
    naming = select(Dataset).where(or_(col(Dataset.first_id) == id, col(Dataset.parent_id) == id))
    known = session.get(Dataset, id) or session.exec(naming).first()
    return family_of(session, known) if known else []


def newest_of_each(datasets: Iterable[Dataset]) -> list[Dataset]:
    newest = {one.family: one for one in sorted(datasets, key=lambda one: one.version)}
    return sorted(newest.values(), key=lambda one: one.created_at, reverse=True)


def named_version(session: Session, text: str) -> Dataset | None:
    """What `NAME@3` or `NAME@latest` means, or None if the text is not of that form."""
    if not (named := NAMED.fullmatch(text)):
        return None
    name, wanted = named.groups()
    called = select(Dataset).where(or_(col(Dataset.name) == name, col(Dataset.id) == name), NOT_FAILED)
    found = newest_of_each(session.exec(called))
    if not found:
        raise InputError(f"There is no file {text}, and no dataset here is called {name}. Check the name.")
    if len(found) > 1:
        choices = " or ".join(f"{one.id}@{wanted}" for one in found[:5])
        raise InputError(f"Several datasets are called {name}. Name one by its id, as in {choices}.")
    family = family_of(session, found[0])
    for one in family:
        if wanted == "latest" or one.version == int(wanted):
            return one
    numbers = ", ".join(str(one.version) for one in reversed(family[:10]))
    raise InputError(f"{name} has no version {wanted}. Choose from {numbers}, or write {name}@latest.")


def last_like(session: Session, **columns: Any) -> Dataset | None:
    """The dataset with these values that was added last."""
    alike = select(Dataset).filter_by(**columns).where(NOT_FAILED)
    return session.exec(alike.order_by(col(Dataset.created_at).desc())).first()


def next_number(family: Iterable[Dataset]) -> int:
    return 1 + max((max(one.version, one.retired_version) for one in family), default=0)


def make_next(session: Session, dataset: Dataset, earlier: Dataset) -> None:
    """Make `dataset` the newest version in the family of `earlier`."""
    if family := [one for one in family_of(session, earlier) if one.id != dataset.id]:
        dataset.first_id, dataset.version = earlier.family, next_number(family)
        dataset.parent_id = family[0].id


def retire(session: Session, dataset: Dataset) -> None:
    """Before it is deleted: runs go on showing its number, so no later version may get that."""
    family = family_of(session, dataset)
    highest = next_number(family) - 1
    for one in family:
        one.retired_version = highest


def base_of(dataset: Dataset) -> str:
    return dataset.edit.base_id if dataset.edit else dataset.id


def are_akin(one: Dataset, other: Dataset) -> bool:
    """Whether they come from one reading of a file, and so share its rows and their numbers."""
    return base_of(one) == base_of(other)


def title_of(dataset: Dataset) -> str:
    return f"{dataset.name}, version {dataset.version}" if dataset.version > 1 else dataset.name


def what_changed(dataset: Dataset) -> str:
    """Such as "2 rows edited, 1 excluded"."""
    if edit := dataset.edit:
        return count_changes(edit.edited, edit.excluded, edit.added)
    return "read from the Hub" if dataset.from_hub else f"read from {dataset.name}"


def count_changes(edited: int, excluded: int, added: int) -> str:
    counts = [(n, verb) for n, verb in ((edited, "edited"), (excluded, "excluded"), (added, "added")) if n]
    return ", ".join(
        f"{n:,} {verb}" if place else f"{n:,} row{'s' * (n > 1)} {verb}"
        for place, (n, verb) in enumerate(counts)
    )
