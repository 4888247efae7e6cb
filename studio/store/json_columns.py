"""Columns that hold JSON. One that cannot be read costs its own row that value, and no more."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ValidationError
from sqlalchemy import JSON, ColumnElement, Dialect, Text, TypeDecorator, case, func, type_coerce

from ..errors import InputError
from ..recipe import Recipe
from ..recipe.generation import GenerationSettings
from ..recipe.parsing import explain

Settings = TypeVar("Settings", bound=BaseModel)


class _Unreadable(BaseModel):
    """In the place of a job's stored settings, so that it can still be listed, exported and deleted."""

    PLACEHOLDERS: ClassVar[dict[str, Any]]
    PROBLEM: ClassVar[str]
    _stored: str
    _cause: str

    @classmethod
    def of(cls, stored: str, error: Exception) -> Self:
        settings = cls.model_validate(cls.PLACEHOLDERS)
        cause = ": ".join(explain(error.errors()[0])) if isinstance(error, ValidationError) else str(error)
        settings._stored, settings._cause = stored, cause.rstrip(".")
        return settings

    @property
    def problem(self) -> str:
        return self.PROBLEM.format(self._cause)


class UnreadableRecipe(_Unreadable, Recipe):
    PLACEHOLDERS: ClassVar = {"model": "unknown", "dataset": "unknown"}
    PROBLEM = (
        "The stored recipe cannot be read ({}), so it cannot be trained, resumed or cloned. Start a new run."
    )


class _UnreadableGeneration(_Unreadable, GenerationSettings):
    PLACEHOLDERS: ClassVar = {"source": "unknown", "make": "answers", "teacher": "unknown"}
    PROBLEM = "The stored settings cannot be read ({}), so this generation cannot go on. Start a new one."


_IN_PLACE_OF: dict[type[BaseModel], type[_Unreadable]] = {
    Recipe: UnreadableRecipe,
    GenerationSettings: _UnreadableGeneration,
}


def readable(settings: Settings) -> Settings:
    if isinstance(settings, _Unreadable):
        raise InputError(settings.problem)
    return settings


class ModelJson(TypeDecorator[BaseModel]):
    """What cannot be read is None, or for settings an `_Unreadable`. The stored text stays as it is."""

    impl = Text
    cache_ok = True

    def __init__(self, model: type[BaseModel]) -> None:
        super().__init__()
        self.model = model

    def process_bind_param(self, value: BaseModel | None, dialect: Dialect) -> str | None:
        if isinstance(value, _Unreadable):
            return value._stored
        return None if value is None else value.model_dump_json()

    def process_result_value(self, value: str | None, dialect: Dialect) -> BaseModel | None:
        try:
            return None if value is None else self.model.model_validate_json(value)
        except (ValueError, InputError) as error:
            unreadable = _IN_PLACE_OF.get(self.model)
            return unreadable.of(value or "", error) if unreadable else None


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
