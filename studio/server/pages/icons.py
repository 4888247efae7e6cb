"""The vendored icons, written into the page so that they take the colour of their text."""

import re
from functools import cache
from importlib.resources import files

from markupsafe import Markup

_DRAWN = (
    'viewBox="0 0 24 24" fill="none" stroke="currentColor" stroke-linecap="round" stroke-linejoin="round"'
)


@cache
def icon(name: str) -> Markup:
    source = (files("tuneloft.web") / "vendor" / "lucide" / f"{name}.svg").read_text(encoding="utf-8")
    shapes = "".join(re.findall(r"<\w+ [^<>]*/>", source))
    return Markup(f'<svg class="icon" {_DRAWN} aria-hidden="true">{shapes}</svg>')
