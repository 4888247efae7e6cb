"""The user's own mapping from columns to examples: templates that substitute and do nothing more."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator

from ...errors import InputError
from ...recipe import Recipe
from ...tasks import TaskName
from ..table import Cells, TableFolder, cell_text, fold
from ..wording import listed
from .messages import is_blank, unpacked

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE)


class Mapping(BaseModel):
    """With nothing set, the columns must be in a recognised layout."""

    model_config = ConfigDict(frozen=True)

    system: str | None = None
    prompt: str | None = None
    answer: str | None = None
    image: str | None = None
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

    `{reply.text}` and `{choices.0.text}` reach into a cell. Where the text is JSON, a cell is written so that
    it stays JSON.
    """

    def __init__(self, field: str, source: str, columns: Sequence[str]) -> None:
        self.source = source
        self._field = field
        self._paths: list[FieldPath] = []
        self._texts = [""]
        # Nested JSON ends in "}}" too, so doubling only escapes in a template that also opens with it.
        pattern = r"\{\{|\}\}|\{([^{}\n]+)\}" if "{{" in source else r"\{([^{}\n]+)\}"
        position = 0
        for match in re.finditer(pattern, source):
            self._texts[-1] += source[position : match.start()]
            position = match.end()
            if match[1] is None:
                self._texts[-1] += match[0][0]
            elif (path := _find_path(field, match[1], columns)) is None:
                self._texts[-1] += match[0]
            else:
                self._paths.append(path)
                self._texts.append("")
        self._texts[-1] += source[position:]
        self._writers = _writers_between(self._texts)
        self.columns = [path.column for path in self._paths]

    def _values(self, cells: Cells) -> Iterator[tuple[Callable[[Any], str], Any]]:
        """Each with its writer."""
        return zip(self._writers, (path.value(cells) for path in self._paths), strict=True)

    def fill(self, cells: Cells) -> str:
        values = (write(value) for write, value in self._values(cells))
        return self._texts[0] + "".join(v + text for v, text in zip(values, self._texts[1:], strict=True))

    def fill_each(self, cells: Cells) -> list[str]:
        """Once for each item, where its only cell is a list. Nothing where its cells are empty."""
        if self.has_only_blanks(cells):
            return []
        if len(self._paths) == 1 and isinstance(items := unpacked(self._paths[0].value(cells)), list):
            return [cell_text(item).join(self._texts) for item in items if not is_blank(item)]
        return [self.fill(cells)]

    def has_only_blanks(self, cells: Cells) -> bool:
        # In JSON, an empty list says something.
        values = self._values(cells)
        return bool(self.columns) and all(
            not cell_text(value).strip() and (write is cell_text or value != []) for write, value in values
        )

    def joins_a_list(self, cells: Cells) -> bool:
        values = (value for write, value in self._values(cells) if write is cell_text)
        return any(isinstance(value, list) and cell_text(value)[:1] != "[" for value in values)

    def check_fields(self, table: TableFolder) -> None:
        """A field that no row has is a typing mistake."""
        for path in self._paths:
            if not path.fields or any(path.value(row.cells) is not None for row in table):
                continue
            first = next((value for row in table if (value := cell(row.cells, path.column))), None)
            problem = f"there is no such column. Did you mean {{{path.column}}}? It has no fields."
            if isinstance(unpacked(first), dict | list):
                problem = f'no row has that field. A cell of "{path.column}" holds {cell_text(first)[:120]}'
            raise MappingError(self._field, f"The {self._field} template names {{{path}}}, but {problem}")


@dataclass(frozen=True)
class FieldPath:
    """A column, and the keys or positions that lead into its cells."""

    column: str
    fields: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join([self.column, *self.fields])[:80]

    def value(self, cells: Cells) -> Any:
        value = cell(cells, self.column)
        for name in self.fields:
            value = unpacked(value)
            if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", name):
                value = value[int(name)] if -len(value) <= int(name) < len(value) else None
            else:
                value = cell(value, name) if isinstance(value, dict) else None
        return value


def remarks_on_fields(templates: Iterable[Template], cells: Cells) -> Iterator[str]:
    """The fields that templates name and this row lacks, and those beside them that are not used."""
    paths = [path for template in templates for path in template._paths]
    for path in (path for path in paths if path.fields):
        if path.value(cells) is None:
            yield f"{{{path}}} is missing, and is left empty"
        holder, depth = FieldPath(path.column, path.fields[:-1]), len(path.fields) - 1
        if isinstance(beside := unpacked(holder.value(cells)), dict) and holder not in paths:
            inside = (one for one in paths if FieldPath(one.column, one.fields[:depth]) == holder)
            named = {fold(one.fields[depth]) for one in inside}
            for name in (name for name in beside if fold(name) not in named and not is_blank(beside[name])):
                yield f"The field {{{FieldPath(path.column, (*holder.fields, name))}}} is not used"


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
    return listed([f'"{column[:60]}"' for column in columns], most)


def _find_path(field: str, name: str, columns: Sequence[str]) -> FieldPath | None:
    """A column whose own name has a dot comes before a field of that name."""
    if fold(name) not in map(fold, columns):
        steps = re.sub(r"\[(-?\d+)\]", r".\1", name.strip()).split(".")
        for count in range(len(steps) - 1, 0, -1):
            head = ".".join(steps[:count])
            if (
                all(steps)
                and fold(head) in map(fold, columns)
                and (column := _find_column(field, head, columns))
            ):
                return FieldPath(column, tuple(steps[count:]))
    column = _find_column(field, name, columns)
    return None if column is None else FieldPath(column)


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
