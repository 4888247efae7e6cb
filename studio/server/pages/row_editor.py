"""The row editor, the ways into it, and the page of unsaved changes."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlencode, urlsplit

from fastapi import APIRouter, Path, Request
from fastapi.responses import Response
from pydantic import ValidationError

from ...data.audit.report import MIXED, Source
from ...data.examples.mapper import SAMPLE_ROWS
from ...data.examples.mapping import Mapping
from ...data.examples.messages import read_messages
from ...data.examples.reversing import cells_for
from ...data.records import to_json
from ...data.table import Cells, is_too_deep
from ...errors import InputError, NotFoundError
from ...protocol.chat import Conversation
from ...service import editing, playground, records, versions
from ...store.database import Store
from ...store.json_columns import readable
from ...store.tables import Dataset, PlanJob
from ..dependencies import LARGEST, Count, TheStore
from . import drafts
from .rendering import PAGE_SIZE, Posted, redirect, render, root_of
from .row_form import RowForm, blank_row

router = APIRouter()
RowNumber = Annotated[int, Path(ge=0, le=LARGEST)]
# The form holds the row twice, and a request has its own limit.
MAX_ROW_BYTES = 500_000
IN_THE_WIZARD = re.compile(r"/new/([0-9a-f]{12})/\w+")


class RowEditor:
    """For the row with that number, or for a new one."""

    def __init__(self, request: Request, store: Store, id: str, number: int | None, back: str) -> None:
        self._request, self._store, self._id, self._number = request, store, id, number
        self._back = _inside(request, back)
        self._row = None if number is None else editing.open_row(store, id, number)
        self._unsaved = self._row.unsaved if self._row else editing.unsaved_rows(store, id)
        self.table = editing.table_of(store, self._unsaved.dataset)
        self._sample = self.table.page(0, SAMPLE_ROWS)
        # The cells that the form began with. Only what differs from them is a change.
        self.start = self._row.cells if self._row and self._row.cells else blank_row(self._sample)
        self._whole = False

    def _form(self, typed: Cells | None = None) -> RowForm:
        return RowForm(self.table.table.columns, self.start | (typed or {}), self._sample, self._whole)

    def show(self, form: RowForm | None = None, status: int = 200, **more: Any) -> Response:
        start = to_json(self.start)
        page: dict[str, Any] = {"note": "", "error": None, "exchange": [], "form": form or self._form()}
        return render(
            self._request,
            "datasets/edit.html",
            status,
            asked_id=self._id,
            row=self._row,
            unsaved=self._unsaved,
            newest=versions.newest_version(self._store, self._unsaved.dataset.id),
            start=start,
            too_large=len(start.encode()) > MAX_ROW_BYTES,
            whole=self._whole,
            back=self._back,
            **(page | more),
        )

    def take(self, posted: dict[str, str]) -> Response:
        action, note = posted.get("action", "save"), posted.get("note", "")
        self.start, self._whole = (
            _cells_in(posted["start"]) if "start" in posted else self.start,
            "whole" in posted,
        )
        form = self._form()
        changed = form.read(posted)
        if form.has_problems and action != "exclude":
            return self.show(form, 400, note=note)
        if action == "whole":
            self._whole = True
            return self.show(self._form(changed), note=note)
        try:
            if self._number is None:
                editing.add_row(self._store, self._id, self.start | changed)
            elif action == "exclude":
                editing.exclude_row(self._store, self._id, self._number)
            else:
                editing.edit_row(self._store, self._id, self._number, changed)
        except InputError as error:
            return self.show(form, 400, note=note, error=str(error))
        if action == "save":
            return _save(self._request, self._store, self._id, note, self._back)
        return redirect(self._request, self._back or f"/datasets/{self._unsaved.dataset.id}")


def _cells_in(text: str) -> Cells:
    with suppress(ValueError, RecursionError):
        if isinstance(cells := json.loads(text), dict) and not is_too_deep(cells):
            to_json(cells).encode()
            return cells
    raise InputError("The form did not arrive whole. Open the row again.")


def _inside(request: Request, address: str) -> str:
    """As a path of this studio without its prefix, or nothing: `back` never leads to another site."""
    try:
        parts = urlsplit(address)
    except ValueError:
        return ""
    root = root_of(request)
    path = parts.path.removeprefix(root) if parts.path.startswith(root + "/") else parts.path
    if parts.netloc not in ("", request.url.netloc) or not re.match(r"/(?![/\\])", path):
        return ""
    return parts._replace(scheme="", netloc="", path=path).geturl()


def _save(request: Request, store: Store, id: str, note: str, back: str) -> Response:
    saved = editing.save(store, id, note)
    earlier = {
        id,
        *(one.id for one in versions.versions_of(store, saved.id) if versions.are_akin(one, saved)),
    }
    path = urlsplit(back).path
    if found := IN_THE_WIZARD.fullmatch(path):
        _move_draft(store, found[1], earlier, saved)
    elif path.startswith("/datasets/") and path.removeprefix("/datasets/") in earlier:
        back = back.replace(path, f"/datasets/{saved.id}", 1)
    return redirect(request, back or f"/datasets/{saved.id}")


def _move_draft(store: Store, draft_id: str, earlier: set[str], saved: Dataset) -> None:
    """Rows that were mended from a review are wanted in its run."""
    with suppress(NotFoundError), drafts.editing(store, drafts.read_draft(store, draft_id)) as draft:
        for name in ("dataset", "eval_dataset"):
            if draft.values.get(name) in earlier:
                draft.enter({name: saved.id, f"{name}_config": "", f"{name}_split": ""})
        if draft.mapped in earlier:
            draft.mapped = saved.id


@router.get("/datasets/{id}/rows/new")
def new_row(request: Request, store: TheStore, id: str, back: str = "") -> Response:
    return RowEditor(request, store, id, None, back).show()


@router.post("/datasets/{id}/rows/new")
def add_row(request: Request, store: TheStore, id: str, posted: Posted, back: str = "") -> Response:
    return RowEditor(request, store, id, None, back).take(posted)


@router.get("/datasets/{id}/rows/{row}/edit")
def open_row(request: Request, store: TheStore, id: str, row: RowNumber, back: str = "") -> Response:
    return RowEditor(request, store, id, row, back).show()


@router.post("/datasets/{id}/rows/{row}/edit")
def change_row(
    request: Request, store: TheStore, id: str, row: RowNumber, posted: Posted, back: str = ""
) -> Response:
    return RowEditor(request, store, id, row, back).take(posted)


@router.get("/datasets/{id}/changes")
def unsaved_changes(
    request: Request, store: TheStore, id: str, back: str = "", offset: Count = 0
) -> Response:
    unsaved = editing.unsaved_rows(store, id)
    table = editing.table_of(store, unsaved.dataset)
    shown = list(unsaved.rows.items())[offset : offset + PAGE_SIZE + 1]
    changes = [(number, table.cells(number), cells) for number, cells in shown]
    page = {"unsaved": unsaved, "changes": changes, "offset": offset, "back": _inside(request, back)}
    return render(request, "datasets/changes.html", 200, **page)


@router.post("/datasets/{id}/changes/save")
def save_changes(request: Request, store: TheStore, id: str, posted: Posted, back: str = "") -> Response:
    return _save(request, store, id, posted.get("note", ""), _inside(request, back))


@router.post("/datasets/{id}/changes/discard")
def discard_changes(
    request: Request, store: TheStore, id: str, back: str = "", row: Count | None = None
) -> Response:
    editing.discard(store, id, row)
    back = _inside(request, back)
    if editing.unsaved_rows(store, id).rows:
        return redirect(request, f"/datasets/{id}/changes?{urlencode({'back': back})}")
    return redirect(request, back or f"/datasets/{id}")


@router.get("/reviews/{plan_id}/rows/{row}/edit")
def from_a_finding(
    request: Request, store: TheStore, plan_id: str, row: RowNumber, source: Source = "dataset"
) -> Response:
    """A plan does not know its draft, so the way back is the page that the link was on."""
    plan = records.get(store, PlanJob, plan_id)
    ids: dict[str, str | None] = {"dataset": plan.dataset_id, "evaluation": plan.eval_dataset_id}
    ids |= {name: entry.dataset for name, entry in zip(MIXED, plan.recipe.mix, strict=False)}
    if not (id := ids.get(source)):
        raise NotFoundError("This review has no such dataset. Reload its page.")
    back = _inside(request, request.headers.get("referer", "")).partition("?")[0]
    return redirect(request, f"/datasets/{id}/rows/{row}/edit?{urlencode({'back': back})}")


@router.post("/playground/row")
def from_the_playground(request: Request, store: TheStore, posted: Posted) -> Response:
    """A new row for the run's dataset, filled in from an exchange with its model."""
    run, _ = playground.find_model(store, posted.get("model", ""))
    try:
        exchange = read_messages(Conversation.model_validate_json(posted.get("exchange", "")).messages)
    except ValidationError:
        raise InputError("The conversation did not arrive whole. Ask the model again.") from None
    editor = RowEditor(request, store, run.dataset_id, None, "")
    editor.start |= cells_for(editor.table, Mapping.from_recipe(readable(run.recipe)), exchange)
    return editor.show(exchange=exchange)
