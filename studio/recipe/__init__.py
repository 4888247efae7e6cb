"""The Recipe, its YAML files, and the presets."""

from .schema import Method, Parallelism, Precision, Recipe, RecipeError, Sampler, parse_recipe

__all__ = ["Method", "Parallelism", "Precision", "Recipe", "RecipeError", "Sampler", "parse_recipe"]
