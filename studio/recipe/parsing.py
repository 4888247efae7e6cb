"""A Recipe from a user's values, with each mistake in plain words."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from .schema import Recipe, RecipeError

_PLAIN_WORDS = {
    "int_parsing": "Give a whole number, in digits alone.",
    "int_from_float": "Give a whole number, in digits alone.",
    "float_parsing": "Give a number, written like 3, 0.05 or 2e-4.",
    "bool_parsing": "Give true or false.",
    "model_type": "Give each entry with its keys, as in {key: value, other_key: value}.",
    "list_type": "Give a list, as in [first, second].",
}


def parse_recipe(values: Mapping[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise RecipeError(dict(map(explain, error.errors()))) from None


def explain(mistake: Mapping[str, Any], settings: type[BaseModel] = Recipe) -> tuple[str, str]:
    """The setting that one of pydantic's errors is in, and the problem in plain words."""
    field, *inside = [part for part in mistake["loc"] if isinstance(part, str)] or ["recipe"]
    name = inside[-1] if inside else field
    known = (_model_of(field, settings) if inside else settings).model_fields
    if mistake["type"] == "extra_forbidden":
        near = difflib.get_close_matches(re.sub(r"[ -]", "_", name.lower()), list(known), n=1)
        problem = "There is no such setting. " + (f"Did you mean {near[0]}?" if near else "Remove it.")
    elif mistake["type"] == "missing":
        problem = (
            f"This is required. {known[name].description or ''}" if name in known else "This is required."
        )
    elif mistake["type"] == "string_type" and isinstance(mistake["input"], dict):
        problem = 'Put the text in quotes, as in "{column}": YAML reads bare braces as a mapping.'
    else:
        problem = _PLAIN_WORDS.get(mistake["type"], mistake["msg"].removeprefix("Value error, ") + ".")
    return field, (f"{name}: {problem}" if inside else problem).strip()


def _model_of(field: str, settings: type[BaseModel]) -> type[BaseModel]:
    """The one that a field holds: by itself, in a list or perhaps."""
    annotation = settings.model_fields[field].annotation if field in settings.model_fields else None
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), settings)
