"""Recipes as YAML. Values stay the text that was typed, until the Recipe gives each its type."""

import os
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..files import typed_path
from .chat_templates import template_file
from .schema import Recipe

MAX_RECIPE_BYTES = 1_000_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _as_typed(loader: _Loader, node: Any) -> Any:
    return loader.construct_scalar(node)


# YAML would make 7 of 007, 8 of 010, false of no, and a date of a run's name.
for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_typed)


def read_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def read_settings(path: Path, needs: str = "`model: ...` and `dataset: ...`") -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(f"{path} is over 1 MB, too large for a recipe. Name the data under `dataset:`.")
        values = read_yaml(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}\nCorrect that line, in UTF-8.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. It needs the lines {needs}.")
    return values


def locate(name: str, settings_file: Path) -> str:
    """A path is looked for beside the file, then in the working directory. Any other name stays."""
    places = (folder / typed_path(name) for folder in (settings_file.parent, Path.cwd()))
    # Path.exists raises for a name that is too long.
    return next((str(place.resolve()) for place in places if os.path.exists(place)), name)  # noqa: PTH110


def locate_files(recipe: Recipe, path: Path) -> Recipe:
    names = {field: getattr(recipe, field) for field in ("model", "dataset", "eval_dataset")}
    located: dict[str, Any] = {field: locate(name, path) for field, name in names.items() if name}
    located["mix"] = [
        entry.model_copy(update={"dataset": locate(entry.dataset, path)}) for entry in recipe.mix
    ]
    if file := template_file(recipe.chat_template):
        is_beside = os.path.exists(path.parent / file)  # noqa: PTH110 (Path.exists raises for a long name)
        located["chat_template"] = str((path.parent / file if is_beside else file).absolute())
    return recipe.model_copy(update=located)
