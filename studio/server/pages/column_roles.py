"""A column's role, as the table's header shows and changes it. The templates are all that is kept."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ...data.examples.images import ImagePlacer
from ...data.examples.mapper import SAMPLE_ROWS, table_layout
from ...data.examples.mapping import MappingError, Template
from ...data.table import TableFolder

# The parts of a recognised layout that each template takes the place of, in the order that they are read.
_REPLACED = {
    "system": ("system",),
    "prompt": ("prompt", "question", "context", "passage"),
    "answer": ("answer",),
}


@dataclass(frozen=True)
class ColumnRoles:
    # By column: a template's name, or another part of a recognised layout, such as `chosen`.
    of: dict[str, str]
    # Conversations and preference pairs have no columns to exchange.
    can_change: bool
    has_images: bool


def roles_in(table: TableFolder, values: Mapping[str, str]) -> ColumnRoles:
    layout, written = table_layout(table), {name for name in _REPLACED if values.get(name, "").strip()}
    roles = {}
    if layout and not {"prompt", "answer"} <= written:
        roles = {column: part for part, column in layout.parts.items() if not _template_for(part)}
    for name, source in _templates(table, values).items():
        with suppress(MappingError):
            roles |= dict.fromkeys(Template(name, source, table.table.columns).columns, name)
    with suppress(MappingError):
        if table.table.images:
            images = ImagePlacer(table, table.page(0, SAMPLE_ROWS), values.get("image", "").strip(), True)
            roles |= dict.fromkeys(images.columns, "image")
    can_change = layout is None or layout.kind in ("pair", "text") or bool(written - {"system"})
    return ColumnRoles(roles, can_change, bool(table.table.images))


def with_role(table: TableFolder, values: Mapping[str, str], column: str, role: str) -> dict[str, str]:
    """The templates that change when the column leaves the others and joins that of `role`, if any."""
    named = re.compile(rf"\{{\s*{re.escape(column)}(?:[.\[][^{{}}\n]*)?\s*\}}", re.IGNORECASE)
    changed = {}
    for name, source in _templates(table, values).items():
        if name == role and not named.search(source):
            changed[name] = f"{source.rstrip()}\n\n{{{column}}}".lstrip()
        elif name != role and named.search(source):
            changed[name] = re.sub(r"\n{3,}", "\n\n", named.sub("", source)).strip()
    return changed


def _template_for(part: str) -> str | None:
    return next((name for name, parts in _REPLACED.items() if part in parts), None)


def _templates(table: TableFolder, values: Mapping[str, str]) -> dict[str, str]:
    """Where one is empty, the template that says what the recognised layout does in its place."""
    layout = table_layout(table)
    is_replaced = all(values.get(name, "").strip() for name in ("prompt", "answer"))
    parts = layout.parts if layout and not is_replaced else {}
    return {
        name: values.get(name, "")
        if values.get(name, "").strip()
        else "\n\n".join(f"{{{parts[part]}}}" for part in replaced if part in parts)
        for name, replaced in _REPLACED.items()
    }
