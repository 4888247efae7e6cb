"""Template filters that put numbers and messages into words."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from inspect import isfunction
from math import isfinite
from pathlib import PurePath
from typing import Any

from markupsafe import Markup, escape

from ...data.table import cell_text
from ...service.versions import title_of
from ...store.tables import Dataset, Export, RunSummary, now
from ...units import duration, size
from .form_words import in_form_words
from .recipe_form import as_text, label

_TURN_KEYS = (("role", "content"), ("from", "value"))
_CODE = re.compile(r"`([^`\n]+)`")


def amount(value: float, noun: str = "") -> str:
    plural = "s" if noun and value != 1 else ""
    return f"{value:z,.0f} {noun}{plural}".strip()


def figure(value: float | None) -> str:
    if value is None:
        return "–"
    return amount(value) if 999 < abs(value) < 1e9 else f"{value:z.3g}"


def fixed(value: float, places: int, signed: bool = False) -> str:
    """What rounds to zero has no minus sign."""
    return f"{value:{'+' * signed}z.{places}f}"


def ago(moment: datetime) -> str:
    seconds = (now() - moment).total_seconds()
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{amount(seconds // length, unit)} ago"
    return "just now"


def parameters(value: float) -> str:
    return f"{value / 1e9:.1f}".removesuffix(".0") + "B" if value >= 1e9 else f"{value / 1e6:.0f}M"


def short_name(model: str) -> str:
    return PurePath(model).name


def last_words(name: str, room: int = 16) -> str:
    """As many as there is room for, or else the end of the last."""
    found = re.search(r"(?<=[\s_-]).+", name[-room - 1 :])
    return found[0] if found else name[-room:]


def phase(run: RunSummary) -> str:
    """A run's status, which is "queued" both while it is prepared and while it waits for the device."""
    if run.stopping:
        return "Stopping"
    return "Preparing" if run.active and run.stage != "train" else run.status.capitalize()


def headway(run: RunSummary) -> str:
    """The share of its steps while it takes them. Minutes can pass between the last one and the verdict."""
    if phase(run) != "Running" or not run.total_steps:
        return phase(run)
    return f"{100 * run.step // run.total_steps}%" if run.step < run.total_steps else "Finishing"


def doing(stage: str) -> str:
    """What a job that holds a device is doing there."""
    verbs = {"train": "Training", "evaluate": "Scoring", "export": "Exporting", "chat": "Serving"}
    return verbs.get(stage, "Writing")


def sparkline(values: list[float]) -> str:
    """The points of a line that fills a box of 100 by 100."""
    finite = list(filter(isfinite, values))
    if len(finite) < 2:
        return ""
    low, high = min(finite), max(finite)
    heights = ((value - low) / (high - low) if high > low else 0.5 for value in finite)
    return " ".join(f"{100 * at / (len(finite) - 1):.0f},{100 * (1 - y):.0f}" for at, y in enumerate(heights))


def setting(value: object) -> str:
    """A recipe's value, for a table."""
    if isinstance(value, dict):
        if "weight" in value:
            return f"{value['name']} × {value['weight']:g} {value.get('pattern') or ''}".strip()
        return ", ".join(f"{name}: {as_text(part)}" for name, part in value.items() if part)
    if isinstance(value, list):
        return "\n".join(map(setting, value)) or "–"
    return label(as_text(value)) or "–"


def turns_in(cell: object) -> list[tuple[str, str]]:
    """Each speaker and their words, if the cell is a conversation. Whatever else a turn holds follows."""
    turns = []
    for turn in cell if isinstance(cell, list) else ():
        keys = next((pair for pair in _TURN_KEYS if isinstance(turn, dict) and pair[0] in turn), None)
        if keys is None:
            return []
        rest = (
            f"{key}: {cell_text(part)}" for key, part in turn.items() if key not in keys and part is not None
        )
        turns.append((cell_text(turn[keys[0]]), "\n".join([cell_text(turn.get(keys[1])), *rest]).strip()))
    return turns


def message_text(message: Mapping[str, Any]) -> str:
    """What it says, and then each tool call on a line, as a function is called."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    lines = (f"{call.get('name')}({cell_text(call.get('arguments'))})" for call in calls)
    return "\n".join(filter(None, [cell_text(message.get("content")), *lines]))


def tool_names(tools: Iterable[Mapping[str, Any]]) -> str:
    return ", ".join(cell_text(tool.get("function", tool).get("name")) for tool in tools)


def export_name(export: Export) -> str:
    name = f"{label(export.format)} {export.quantisation or ''}".strip()
    return f"{name}, step {export.checkpoint:,}" if export.checkpoint else name


def told_apart(things: Iterable[Any]) -> dict[str, str]:
    """By id, the name of each run, sweep or dataset, with the id where another has the same name."""
    names = {thing.id: title_of(thing) if isinstance(thing, Dataset) else thing.name for thing in things}
    counts = Counter(names.values())
    return {id: f"{name} ({id})" if counts[name] > 1 else name for id, name in names.items()}


def with_code(text: str) -> Markup:
    return Markup(_CODE.sub(r"<code>\1</code>", str(escape(text))))


def prose(message: str) -> Markup:
    """Messages are written for a terminal too, with a recipe's keys, and with code between backticks."""
    return with_code(in_form_words(message))


# Each function above, and five that are not only for pages.
FILTERS: list[Callable[..., object]] = [
    one for one in vars().values() if isfunction(one) and one.__module__ == __name__
]
FILTERS += [cell_text, duration, label, size, title_of]
