"""Messages name settings by their keys in a recipe. On a page they are called what the form calls them."""

import re
from functools import cache

from .recipe_form import CLUSTER, form_fields, label

_PIECE = re.compile(
    # A user's own text stays as it is: an indented line of code, and whatever is quoted.
    r"^ {4}.*|\"[^\"\n]*\"|(?<!\w)'[^'\n]*'|\{[^{}\n]*\}"
    r"|(?P<verb>\b[Ss]et )?`(?P<named>[a-z_]+)(?:: (?P<value>[^`\n]+))?`|`[^`\n]+`"
    r"|(?<=differ in )(?P<listed>[a-z_]+(?:, [a-z_]+)*)(?=, so )"
    r"|^(?P<leading>[a-z_]+)(?=: )"
    r"|(?<![\w./=-])(?P<bare>[a-z_]+)(?![\w/=(-]|\.\w)",
    re.MULTILINE,
)
# The keys without an underscore that are not plain words as well.
_NOT_WORDS = ("holdout", "warmup")


@cache
def _titles() -> dict[str, str]:
    fields = form_fields()
    of_cluster = {
        name.removeprefix(CLUSTER): field for name, field in fields.items() if name.startswith(CLUSTER)
    }
    # A reward has a time limit too, and this would be the wrong label for it.
    of_cluster.pop("time_limit", None)
    return {name: field.title for name, field in (of_cluster | fields).items()}


def in_form_words(message: str) -> str:
    return _PIECE.sub(_reworded, message)


def _reworded(piece: re.Match[str]) -> str:
    if piece["listed"]:
        return ", ".join(f"“{_titles().get(key, key)}”" for key in piece["listed"].split(", "))
    key, value = piece["named"] or piece["leading"] or piece["bare"], piece["value"]
    if (title := _titles().get(key)) is None:
        return piece[0]
    if piece["leading"]:
        return title
    if value:
        value = value[1:-1] if value[0] == value[-1] == '"' else value
        shown = label(value) if label(value) != value else f"`{value}`"
        return f"{piece['verb']}“{title}” to {shown}" if piece["verb"] else f"{shown} as “{title}”"
    # `prompt` or `system` by itself may as well be a column or a role.
    return f"{piece['verb'] or ''}“{title}”" if "_" in key or key in _NOT_WORDS else piece[0]
