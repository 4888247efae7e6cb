"""The Recipe, its YAML files, and the presets."""

from .parsing import parse_recipe
from .schema import Method, Parallelism, Precision, Recipe, RecipeError, Sampler

__all__ = ["Method", "Parallelism", "Precision", "Recipe", "RecipeError", "Sampler", "parse_recipe"]
