"""The recipes in examples/, as the wizard offers them."""

from dataclasses import dataclass
from importlib.resources import files

from .parsing import parse_recipe
from .schema import Recipe
from .yaml_files import read_yaml


@dataclass(frozen=True)
class Preset:
    id: str
    title: str
    summary: str
    recipe: Recipe


def _read(name: str, text: str) -> Preset:
    title, summary = (line.removeprefix("# ") for line in text.splitlines()[:2])
    return Preset(name, title, summary, parse_recipe(read_yaml(text)))


_FOUND = [
    _read(file.name.removesuffix(".yaml"), file.read_text(encoding="utf-8"))
    for file in files("tuneloft.examples").iterdir()
    if file.name.endswith(".yaml")
]
# The sample first, and those that need a cluster last.
PRESETS = {
    preset.id: preset
    for preset in sorted(_FOUND, key=lambda one: (one.id != "sample", bool(one.recipe.cluster), one.id))
}
