"""The user's own mapping from columns to examples: templates that substitute and do nothing more."""

import difflib
import json
import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator

from ...errors import InputError
from ...recipe import Recipe
from ...tasks import TaskName
from ..table import Cells, cell_text, fold
from .messages import is_blank, unpacked

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE)


class Mapping(BaseModel):
    """With nothing set, the columns must be in a recognised layout."""

    model_config = ConfigDict(frozen=True)

    system: str | None = None
    prompt: str | None = None
    answer: str | None = None
    task: TaskName | None = None
    train_on: Literal["answers", "last_answer", "everything"] = "answers"

    @field_validator("*", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: object) -> object:
        return None if isinstance(value, str) and not value.strip() else value

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        return cls(**{name: getattr(recipe, name) for name in cls.model_fields})


class MappingError(InputError):
    def __init__(self, field: str, message: str) -> None:
        # The setting to change, so that a form can show the message beside it.
        self.field = field
        super().__init__(message)


class Template:
    """Text with `{column}` in it. Braces around anything unlike a name, as in JSON, are just text.

    Where the text is JSON, a cell is written so that it stays JSON.
    """

    def __init__(self, field: str, source: str, columns: Sequence[str]) -> None:
        self.source = source
        self.columns: list[str] = []
        self._texts = [""]
        # Nested JSON ends in "}}" too, so doubling only escapes in a template that also opens with it.
        pattern = r"\{\{|\}\}|\{([^{}\n]+)\}" if "{{" in source else r"\{([^{}\n]+)\}"
        position = 0
        for match in re.finditer(pattern, source):
            self._texts[-1] += source[position : match.start()]
            position = match.end()
            if match[1] is None:
                self._texts[-1] += match[0][0]
            elif (column := _find_column(field, match[1], columns)) is None:
                self._texts[-1] += match[0]
            else:
                self.columns.append(column)
                self._texts.append("")
        self._texts[-1] += source[position:]
        self._writers = _writers_between(self._texts)

    def fill(self, cells: Cells) -> str:
        values = (write(cell(cells, name)) for write, name in zip(self._writers, self.columns, strict=True))
        return self._texts[0] + "".join(v + text for v, text in zip(values, self._texts[1:], strict=True))

    def has_only_blanks(self, cells: Cells) -> bool:
        # In JSON, an empty list says something.
        values = zip(self._writers, (cell(cells, name) for name in self.columns), strict=True)
        return bool(self.columns) and all(
            not cell_text(value).strip() and (write is cell_text or value != []) for write, value in values
        )

    def joins_a_list(self, cells: Cells) -> bool:
        values = (cell(cells, n) for n, w in zip(self.columns, self._writers, strict=True) if w is cell_text)
        return any(isinstance(value, list) and cell_text(value)[:1] != "[" for value in values)


def _writers_between(texts: list[str]) -> list[Callable[[Any], str]]:
    """How to write each cell, by where it stands: in text, in a JSON string, or in place of a JSON value."""
    probe = "0".join(texts)
    places = [end - 1 for end in accumulate(len(text) + 1 for text in texts[:-1])]
    writers: dict[int, Callable[[Any], str]] = dict.fromkeys(places, cell_text)
    end = 0
    # Without a quotation mark, as in "[{label}]", brackets are more likely text.
    for opening in re.finditer(r'[\[{](?=[\s\[{]*")', probe):
        if (start := opening.start()) < end:
            continue
        try:
            end = json.JSONDecoder().raw_decode(probe, start)[1]
        except (ValueError, RecursionError):
            continue
        strings = [range(*found.span()) for found in _JSON_STRING.finditer(probe, start, end)]
        for place in (place for place in places if start < place < end):
            if any(place in string for string in strings):
                writers[place] = _json_text
            else:
                is_listed = probe[:place].rstrip().endswith("[") and probe[place + 1 :].lstrip()[:1] == "]"
                writers[place] = _json_items if is_listed else _json_value
    return list(writers.values())


def _json_text(value: Any) -> str:
    return json.dumps(cell_text(value), ensure_ascii=False)[1:-1]


def _json_value(value: Any) -> str:
    if isinstance(value, str) and (not value.strip() or _JSON_LITERAL.fullmatch(value.strip())):
        return value.strip().lower() or "null"
    return json.dumps(unpacked(value), ensure_ascii=False)


def _json_items(value: Any) -> str:
    if is_blank(value):
        return ""
    return _json_value(value)[1:-1] if isinstance(unpacked(value), list) else _json_value(value)


def cell(cells: Cells, column: str | None) -> object:
    """Rows of one JSON file may spell a column differently."""
    if column is None:
        return None
    if column in cells:
        return cells[column]
    return next((value for name, value in cells.items() if fold(name) == fold(column)), None)


def list_columns(columns: Sequence[str], most: int = 20) -> str:
    shown = ", ".join(f'"{column[:60]}"' for column in columns[:most])
    return shown + (f" and {len(columns) - most} more" if len(columns) > most else "")


def _find_column(field: str, name: str, columns: Sequence[str]) -> str | None:
    if name in columns:
        return name
    if not re.fullmatch(r"\s*\w[^\"']*", name):
        return None
    if same := [column for column in columns if fold(column) == fold(name)]:
        return same[0]
    folded = {fold(column): column for column in columns}
    near = difflib.get_close_matches(fold(name), list(folded), n=1)
    raise MappingError(
        field,
        f"The {field} template names {{{name[:60]}}}, but there is no such column. "
        + (f"Did you mean {{{folded[near[0]]}}}? " if near else "")
        + f"The columns are {list_columns(columns)}. For a brace as text, double it.",
    )
