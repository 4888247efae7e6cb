"""The user's own mapping from columns to examples: templates that substitute and do nothing more."""

import difflib
import re
from collections.abc import Sequence
from statistics import mean
from typing import Self

from pydantic import BaseModel, ConfigDict, field_validator

from ..errors import InputError
from ..recipe import Recipe, Task
from .layouts import fold
from .table import Cells, Row, cell_text

_PROMPT_NAMES = ("prompt", "question", "instruction", "input", "text", "source", "sentence", "article")
_ANSWER_NAMES = ("answer", "response", "output", "target", "label", "category", "intent", "summary")


class Mapping(BaseModel):
    """With nothing set, the columns must be in a recognised layout."""

    model_config = ConfigDict(frozen=True)

    system: str | None = None
    prompt: str | None = None
    answer: str | None = None
    task: Task | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: object) -> object:
        return None if isinstance(value, str) and not value.strip() else value

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        return cls(system=recipe.system, prompt=recipe.prompt, answer=recipe.answer, task=recipe.task)


class MappingError(InputError):
    def __init__(self, field: str, message: str) -> None:
        # The setting to change, so that a form can show the message beside it.
        self.field = field
        super().__init__(message)


class Template:
    """Text with `{column}` in it. Braces around anything unlike a name, as in JSON, are just text."""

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

    def fill(self, cells: Cells) -> str:
        values = (cell_text(cell(cells, column)) for column in self.columns)
        return self._texts[0] + "".join(v + text for v, text in zip(values, self._texts[1:], strict=True))

    def has_only_blanks(self, cells: Cells) -> bool:
        return bool(self.columns) and not any(cell_text(cell(cells, name)).strip() for name in self.columns)


def cell(cells: Cells, column: str | None) -> object:
    """Rows of one JSON file may spell a column differently."""
    if column is None:
        return None
    if column in cells:
        return cells[column]
    return next((value for name, value in cells.items() if fold(name) == fold(column)), None)


def list_columns(columns: Sequence[str]) -> str:
    shown = ", ".join(f'"{column[:60]}"' for column in columns[:20])
    return shown + (f" and {len(columns) - 20} more" if len(columns) > 20 else "")


def text_columns(rows: Sequence[Row]) -> dict[str, float]:
    """Each column's mean length, without numbering and ids unless there is nothing else."""
    names = [name for name in dict.fromkeys(name for row in rows for name in row.cells) if name]
    values = {name: [cell_text(row.cells.get(name)).strip() for row in rows] for name in names}
    lengths = {name: mean(map(len, texts)) for name, texts in values.items()}
    numbering = re.compile(r"(\w+_)?id|idx|index|no|unnamed\w*|column_\d+")
    return {n: size for n, size in lengths.items() if size and not numbering.fullmatch(fold(n))} or lengths


def propose(rows: Sequence[Row]) -> Mapping:
    """A first guess at templates for columns in no recognised layout, from some of the rows."""
    lengths = text_columns(rows)
    named = {fold(column): column for column in lengths}
    answer = next((named[name] for name in _ANSWER_NAMES if name in named), None)
    prompt = next((named[name] for name in _PROMPT_NAMES if name in named), None)
    # Otherwise the two longest columns, in the order of the file.
    longest = sorted(lengths.keys() - {prompt, answer}, key=lambda name: (-lengths[name], name))
    others = [name for name in lengths if name in longest[: (prompt, answer).count(None)]]
    if prompt is None and others:
        prompt = others.pop(0)
    if answer is None and others:
        answer = others.pop(0)
    if prompt and answer:
        return Mapping(prompt=f"{{{prompt}}}", answer=f"{{{answer}}}")
    return Mapping(prompt=f"{{{prompt or answer}}}" if lengths else None, task="text")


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
