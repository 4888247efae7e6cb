"""Editing, excluding and adding rows. Changes gather until they are saved together as a new version."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlmodel import Session, col, select

from ..data.content_ids import id_of
from ..data.editing import RowChanges, as_cells, last_number, shares_rows, write_edited
from ..data.examples.mapping import list_columns
from ..data.examples.messages import ROLE_KEYS, is_conversation
from ..data.records import Records
from ..data.table import Cells, Edit, TableFolder, texts_in
from ..errors import ConflictError, InputError, NotFoundError
from ..files import as_text
from ..queue.kinds import find
from ..store.database import Store, table_folder
from ..store.tables import Dataset, Job, Status, UnsavedRow, now
from . import records, versions

MAX_NOTE_CHARACTERS = 500
# What is true of one version, and not of those that are edited from it.
_NOT_INHERITED = {*Job.model_fields, "from_hub", "first_id", "version", "parent_id", "table", "edit"}


@dataclass(frozen=True)
class Unsaved:
    # The version that the changes go on top of.
    dataset: Dataset
    next_version: int
    rows: dict[int, Cells | None]
    # Such as "2 rows edited, 1 excluded".
    summary: str


@dataclass(frozen=True)
class OpenRow:
    unsaved: Unsaved
    number: int
    # With any unsaved change. For an excluded row, as it last was; for an unreadable one, none.
    cells: Cells
    excluded: bool
    unreadable: str | None


class Editable:
    """The versions that come from one reading of a file, in which a row number means the same row."""

    def __init__(self, store: Store, session: Session, dataset_id: str) -> None:
        self._store, self._session = store, session
        self._family = versions.surviving_family(session, dataset_id)
        heirs = [one for one in self._family if one.edit and dataset_id in (one.parent_id, one.edit.base_id)]
        named = heirs[0] if heirs else find(session, Dataset, dataset_id)
        _check_is_read(named)
        # Newest first.
        self.versions = [one for one in self._family if versions.are_akin(one, named)] or [named]
        self.newest = self.versions[0]
        waiting = select(UnsavedRow).where(col(UnsavedRow.dataset_id).in_([one.id for one in self.versions]))
        self._waiting = {one.row: one for one in session.exec(waiting.order_by(col(UnsavedRow.row)))}

    @cached_property
    def table(self) -> TableFolder:
        return table_of(self._store, self.newest)

    def unsaved(self) -> Unsaved:
        rows = {number: one.cells for number, one in self._waiting.items()}
        summary = versions.count_changes(*_count(self.table, rows)) if rows else ""
        return Unsaved(self.newest, versions.next_number(self._family), rows, summary)

    def open(self, number: int) -> OpenRow:
        saved, reason = self.table.cells(number), self.table.why_unreadable(number)
        waiting = self._waiting.get(number)
        if (cells := waiting.cells if waiting else saved) is not None:
            return OpenRow(self.unsaved(), number, cells, False, None)
        if not (waiting or reason or number in self.table.changes):
            raise _no_row(self.newest, number)
        excluded = bool(waiting) or not reason
        return OpenRow(self.unsaved(), number, self.last_cells(self.newest, number), excluded, reason)

    def last_cells(self, dataset: Dataset, number: int) -> Cells:
        """As that version has the row, or had it before it was excluded. An unreadable one has none."""
        earlier = (one for one in self.versions if one.version <= dataset.version)
        kept = next(filter(None, (table_of(self._store, one).cells(number) for one in earlier)), None)
        # Every version holds the rows that were read, even once the first is deleted.
        return kept or Records(table_folder(self._store, dataset.id) / "rows").find(number) or {}

    def next_row(self) -> int:
        saved = (last_number(table_folder(self._store, one.id)) for one in self.versions)
        return 1 + max([*saved, *self._waiting])

    def keep(self, number: int, cells: Cells | None) -> None:
        if not _differs(self.table, number, cells):
            self.discard(number)
            return
        waiting = self._waiting.setdefault(number, UnsavedRow(dataset_id=self.newest.id, row=number))
        waiting.cells = cells
        self._session.add(waiting)

    def discard(self, number: int | None = None) -> None:
        for row in [row for row in self._waiting if number in (None, row)]:
            self._session.delete(self._waiting.pop(row))

    def save(self, earlier: Dataset, changes: RowChanges, added: Sequence[Cells], note: str) -> Dataset:
        """The same changes to the same version give the same version, so a repeated request is harmless."""
        table = table_of(self._store, earlier)
        changes = {number: cells for number, cells in changes.items() if _differs(table, number, cells)}
        if not (changes or added):
            return earlier
        id = id_of(earlier.id, json.dumps([sorted(changes.items()), added]))
        if known := self._session.get(Dataset, id):
            return known
        changes |= dict(enumerate(added, self.next_row()))
        edited, excluded, new = _count(table, changes)
        edit = Edit(
            base_id=versions.base_of(earlier),
            edited=edited,
            excluded=excluded,
            added=new,
            note=_checked(note),
        )
        inherited = {name: getattr(earlier, name) for name in Dataset.model_fields.keys() - _NOT_INHERITED}
        dataset = Dataset(**inherited, id=id, status=Status.finished, ended_at=now(), edit=edit)
        versions.make_next(self._session, dataset, earlier)
        dataset.parent_id = earlier.id
        dataset.table = write_edited(table, changes, folder := table_folder(self._store, id))
        edit.copied = not shares_rows(folder, table.path)
        self._session.add(dataset)
        return dataset


def _check_is_read(dataset: Dataset) -> None:
    if dataset.table is None:
        raise ConflictError(f"{dataset.name} has not been read, so it has no rows. Wait, or add it again.")


def table_of(store: Store, dataset: Dataset) -> TableFolder:
    _check_is_read(dataset)
    try:
        return TableFolder(table_folder(store, dataset.id))
    except FileNotFoundError:
        raise ConflictError(
            f"The rows of {dataset.name} are gone from the home. Add its file again, or restore a backup."
        ) from None


def unsaved_of(store: Store, dataset_id: str) -> Unsaved | None:
    """None if there are no rows left to edit, as after the dataset was deleted."""
    with store.read() as session, suppress(NotFoundError, ConflictError):
        return Editable(store, session, dataset_id).unsaved()
    return None


def unsaved_rows(store: Store, dataset_id: str) -> Unsaved:
    with store.read() as session:
        return Editable(store, session, dataset_id).unsaved()


def open_row(store: Store, dataset_id: str, number: int) -> OpenRow:
    """As the newest version that was edited from this one has it, so that no correction is lost."""
    with store.read() as session:
        return Editable(store, session, dataset_id).open(number)


def edit_row(store: Store, dataset_id: str, number: int, values: Mapping[str, Any]) -> None:
    """Cells that are not named stay. An excluded row comes back."""
    with store.write() as session:
        editable = Editable(store, session, dataset_id)
        editable.keep(number, _as_row({**editable.open(number).cells, **values}, f"Row {number}"))


def exclude_row(store: Store, dataset_id: str, number: int) -> None:
    with store.write() as session:
        editable = Editable(store, session, dataset_id)
        editable.keep(editable.open(number).number, None)


def add_row(store: Store, dataset_id: str, values: Mapping[str, Any]) -> int:
    """Its number."""
    with store.write() as session:
        editable = Editable(store, session, dataset_id)
        editable.keep(number := editable.next_row(), _as_row(values, "The new row"))
    return number


def discard(store: Store, dataset_id: str, number: int | None = None) -> None:
    """One row's unsaved change, or all."""
    with store.write() as session:
        Editable(store, session, dataset_id).discard(number)


def save(store: Store, dataset_id: str, note: str = "") -> Dataset:
    """The version that holds the unsaved changes. Without any, the newest."""
    with store.write() as session:
        editable = Editable(store, session, dataset_id)
        saved = editable.save(editable.newest, editable.unsaved().rows, [], note)
        editable.discard()
    return saved


def make_version(
    store: Store,
    dataset_id: str,
    edit: Mapping[int, Mapping[str, Any]],
    exclude: Sequence[int] = (),
    add: Sequence[Mapping[str, Any]] = (),
    note: str = "",
) -> Dataset:
    """From exactly this version, in one step. Unsaved changes stay unsaved."""
    if not (edit or exclude or add):
        raise InputError("There is nothing to change. Give rows to `edit`, `exclude` or `add`.")
    if both := edit.keys() & set(exclude):
        raise InputError(f"Row {min(both)} is both edited and excluded. Choose one.")
    added = [_as_row(values, f"New row {place}") for place, values in enumerate(add, 1)]
    earlier = records.get(store, Dataset, dataset_id)
    table, changes = table_of(store, earlier), dict[int, Cells | None]()
    with store.read() as session:
        editable = Editable(store, session, dataset_id)
    for number in (*edit, *exclude):
        cells = table.cells(number)
        if cells is None and not (number in table.changes or table.why_unreadable(number)):
            raise _no_row(earlier, number)
        changes[number] = None
        if number in edit:
            before = cells or editable.last_cells(earlier, number)
            changes[number] = _as_row({**before, **edit[number]}, f"Row {number}")
    # Only the pages show a user the columns, so a program's misspelt name would quietly become a new one.
    for values in (*edit.values(), *added):
        _check_columns(values, table)
    with store.write() as session:
        return Editable(store, session, dataset_id).save(
            find(session, Dataset, dataset_id), changes, added, note
        )


def _check_columns(values: Mapping[str, Any], table: TableFolder) -> None:
    if unknown := [name for name in values if name not in table.table.columns]:
        raise InputError(
            f"The dataset has no column {list_columns(unknown[:1])}. Its columns are "
            f"{list_columns(table.table.columns)}. For a new column, upload the next version as a file."
        )


def _as_row(values: Mapping[str, Any], row: str) -> Cells:
    cells = as_cells(values, row)
    if not any(text.strip() for cell in cells.values() for text in texts_in(_without_roles(cell))):
        raise InputError(f"{row} is empty. Fill in a cell, or leave the row out.")
    return cells


def _without_roles(cell: Any) -> Any:
    """A new row's form starts with those filled in."""
    if not is_conversation(cell):
        return cell
    return [turn | dict.fromkeys(ROLE_KEYS) if isinstance(turn, dict) else turn for turn in cell]


def _differs(table: TableFolder, number: int, cells: Cells | None) -> bool:
    # As JSON, in which the order of keys counts and 1 is not true: both are trained as they are written.
    return json.dumps(cells) != json.dumps(table.cells(number)) or bool(table.why_unreadable(number))


def _count(table: TableFolder, changes: RowChanges) -> tuple[int, int, int]:
    """Edited, excluded and added."""
    kept = [number for number, cells in changes.items() if cells is not None]
    edited = sum(bool(table.cells(number) or table.why_unreadable(number)) for number in kept)
    return edited, len(changes) - len(kept), len(kept) - edited


def _checked(note: str) -> str:
    if len(note := as_text(note).strip()) > MAX_NOTE_CHARACTERS:
        raise InputError(f"The note is over the limit of {MAX_NOTE_CHARACTERS} characters. Shorten it.")
    return note


def _no_row(dataset: Dataset, number: int) -> NotFoundError:
    return NotFoundError(f"{dataset.name} has no row {number}. Its page shows each row's number.")
