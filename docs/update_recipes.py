"""Rewrites the table of settings in docs/recipes.md from the Recipe's fields."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from tuneloft.recipe import Recipe

PAGE = Path(__file__).with_name("recipes.md")
HEADER = "| Setting | Default | Meaning |\n|---|---|---|\n"


def page() -> str:
    rows = []
    for name, field in Recipe.model_fields.items():
        empty = field.default in (None, [])
        default = "required" if field.is_required() else "" if empty else f"`{json.dumps(field.default)}`"
        kinds = (field.annotation, *get_args(field.annotation))
        choices = [
            f"`{choice}`" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)
        ]
        meaning = f"{field.description} One of {', '.join(choices)}." if choices else field.description
        rows.append(f"| `{name}` | {default.replace(chr(34), '')} | {meaning} |\n")
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
