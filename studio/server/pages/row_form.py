"""A row's cells as the fields of a form, and what was typed into those as cells again."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...data.editing import as_cells
from ...data.examples.messages import CONTENT_KEYS, ROLE_KEYS, BadRow, is_conversation, is_turn, read_messages
from ...data.table import Cells, Row, cell_text
from ...errors import InputError


@dataclass
class CellField:
    name: str
    label: str
    column: str
    text: str
    is_json: bool = False
    # For a part of a conversation: which turn, and the key of its text unless the whole turn is shown.
    turn: int | None = None
    key: str | None = None
    problem: str = ""
    # The problem is only a doubt, which the user may overrule.
    may_stand: bool = False


class RowForm:
    """With `whole`, a conversation is one field of JSON, in which turns can be added and removed."""

    def __init__(
        self, columns: Sequence[str], cells: Cells, sample: Sequence[Row], whole: bool = False
    ) -> None:
        self._cells = cells
        self._usual = {name: cell for row in reversed(sample) for name, cell in row.cells.items() if cell}
        self.fields = [
            field
            for place, column in enumerate(columns)
            for field in self._fields_of(f"cell-{place}", column, whole)
        ]

    def _fields_of(self, name: str, column: str, whole: bool) -> Iterator[CellField]:
        value, label = self._cells.get(column), column or "(no name)"
        if isinstance(value, list) and is_conversation(value) and not whole:
            for place, turn in enumerate(value):
                yield _turn_field(f"{name}-{place}", label, column, place, turn)
        elif isinstance(self._usual.get(column) if value is None else value, list | dict):
            yield CellField(name, label, column, "" if value is None else _pretty(value), is_json=True)
        else:
            yield CellField(name, label, column, cell_text(value))

    @property
    def has_turns(self) -> bool:
        return any(field.turn is not None for field in self.fields)

    @property
    def has_problems(self) -> bool:
        return any(field.problem for field in self.fields)

    def read(self, posted: Mapping[str, str]) -> Cells:
        """The cells that were changed. Each field then holds what was typed, and what is wrong with it."""
        changed: Cells = {}
        for field in self.fields:
            shown, field.text = field.text, posted.get(field.name, field.text)
            if _as_browsers_send(field.text) == _as_browsers_send(shown):
                continue
            try:
                value = _parse(field.text) if field.is_json else field.text
            except InputError as error:
                field.problem = str(error)
                continue
            if not (field.is_json or f"{field.name}-as-text" in posted):
                _doubt(field, shown or (self._usual.get(field.column) if field.turn is None else None))
            if field.turn is None:
                changed[field.column] = value
                continue
            turns: list[Any] = changed.setdefault(field.column, list(self._cells[field.column]))
            turns[field.turn] = turns[field.turn] | {field.key: value} if field.key else value
        for column, value in changed.items():
            fields = [field for field in self.fields if field.column == column]
            if not any(field.problem for field in fields):
                fields[0].problem = self._problem_in(column, value)
        return changed

    def _problem_in(self, column: str, value: Any) -> str:
        try:
            as_cells({column: value}, "This cell")
            if value and is_conversation(self._cells.get(column) or self._usual.get(column)):
                read_messages(value)
        except (InputError, BadRow) as error:
            return str(error)
        return ""


def blank_row(sample: Sequence[Row]) -> Cells:
    """Where the rows hold conversations, an exchange to fill in."""
    turns = [{"role": role, "content": ""} for role in ("user", "assistant")]
    return {name: turns for row in sample for name, cell in row.cells.items() if is_conversation(cell)}


def _turn_field(name: str, label: str, column: str, place: int, turn: Any) -> CellField:
    known = turn if is_turn(turn) else {}
    role = next((f": {known[key]}" for key in ROLE_KEYS if key in known), "")
    label = f"{label}, turn {place + 1}{role}"
    key = next((key for key in CONTENT_KEYS if isinstance(known.get(key), str)), None)
    if key and known.keys() <= {key, *ROLE_KEYS}:
        return CellField(name, label, column, known[key], turn=place, key=key)
    return CellField(name, label, column, _pretty(turn), is_json=True, turn=place)


def _doubt(field: CellField, earlier: Any) -> None:
    """JSON that is held as text, as an answer often is, is easily broken by hand."""
    if not (isinstance(earlier, str) and earlier.lstrip()[:1] in ("{", "[") and field.text.strip()):
        return
    with suppress(InputError):
        _parse(earlier)
        try:
            _parse(field.text)
        except InputError as error:
            field.problem, field.may_stand = str(error), True


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_twins) if text.strip() else None
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 10].strip()
        raise InputError(
            f"This is not valid JSON. {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}, near: {' '.join(near.split())}"
        ) from None
    except (ValueError, RecursionError):
        raise InputError("This JSON is nested too deeply, or has too long a number. Simplify it.") from None


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f'The key "{key[:60]}" stands twice in one object. Remove one of them.')
        found[key] = value
    return found


def _pretty(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def _as_browsers_send(text: str) -> str:
    """So that a cell which nobody touched keeps its own line endings."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")
