"""Columns that hold JSON. One that cannot be read costs its own row that value, and no more."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError
from sqlalchemy import JSON, ColumnElement, Dialect, Text, TypeDecorator, case, func, type_coerce

from ..errors import InputError
from ..recipe import Recipe
from ..recipe.parsing import explain


class UnreadableRecipe(Recipe):
    """In the place of a stored recipe, so that its job can still be listed, exported and deleted."""

    _stored: str
    _cause: str

    @classmethod
    def of(cls, stored: str, error: Exception) -> "UnreadableRecipe":
        recipe = cls.model_validate({"model": "unknown", "dataset": "unknown"})
        cause = ": ".join(explain(error.errors()[0])) if isinstance(error, ValidationError) else str(error)
        recipe._stored, recipe._cause = stored, cause.rstrip(".")
        return recipe

    @property
    def problem(self) -> str:
        return (
            f"The stored recipe cannot be read ({self._cause}), so it cannot be trained, resumed or cloned. "
            "Start a new run."
        )


def readable(recipe: Recipe) -> Recipe:
    if isinstance(recipe, UnreadableRecipe):
        raise InputError(recipe.problem)
    return recipe


class ModelJson(TypeDecorator[BaseModel]):
    """What cannot be read is None, or an `UnreadableRecipe`. The stored text stays as it is."""

    impl = Text
    cache_ok = True

    def __init__(self, model: type[BaseModel]) -> None:
        super().__init__()
        self.model = model

    def process_bind_param(self, value: BaseModel | None, dialect: Dialect) -> str | None:
        if isinstance(value, UnreadableRecipe):
            return value._stored
        return None if value is None else value.model_dump_json()

    def process_result_value(self, value: str | None, dialect: Dialect) -> BaseModel | None:
        try:
            return None if value is None else self.model.model_validate_json(value)
        except (ValueError, InputError) as error:
            return UnreadableRecipe.of(value or "", error) if self.model is Recipe else None


class ReportJson(TypeDecorator[Any]):
    """Plain JSON that only reports on a job. What cannot be read is None."""

    impl = JSON
    cache_ok = True

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], Any]:
        def read(text: Any) -> Any:
            with suppress(ValueError, TypeError):
                return value if isinstance(value := json.loads(text), dict) else None
            return None

        return read


def json_at(column: Any, path: str) -> ColumnElement[Any]:
    """None where the text is not JSON. By itself, SQLite would fail the whole query."""
    text = type_coerce(column, Text)
    return case((func.json_valid(text) == 1, func.json_extract(text, path)))
