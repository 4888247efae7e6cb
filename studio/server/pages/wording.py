"""Template filters that put numbers and messages into words."""

import re
from collections.abc import Callable
from datetime import datetime
from pathlib import PurePath

from markupsafe import Markup, escape

from ...data.table import cell_text
from ...store.tables import Export, RunSummary, now
from ...units import duration, size
from ...verdict import Verdict
from .recipe_form import as_text, label

MEASURES = {
    "loss": "Lower is better",
    "exact_match": "The same as the expected answer",
    "final_number": "The last number is the expected one",
    "chrf": "Overlap with the expected answer, 0 to 100",
    "stops": "Ends before the length limit",
    "general_loss": "A rise is a sign of forgetting",
    "preference_accuracy": "The chosen answer has gained on the rejected one",
    "likelier_chosen": "By its probability itself, not by its gain",
    "reward": "The weighted sum. Higher is better",
}


def amount(value: float, noun: str = "") -> str:
    plural = "s" if noun and value != 1 else ""
    return f"{value:,.0f} {noun}{plural}".strip()


def figure(value: float | None) -> str:
    if value is None:
        return "–"
    return amount(value) if 999 < abs(value) < 1e9 else f"{value:.3g}"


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


def phase(run: RunSummary) -> str:
    """A run's status, which is "queued" both while it is prepared and while it waits for the device."""
    if run.stopping:
        return "Stopping"
    return "Preparing" if run.active and run.stage != "train" else run.status.capitalize()


def grounds(verdict: Verdict) -> str:
    """Its sentence, for where the headline already stands."""
    rest = verdict.sentence.removeprefix(f"{verdict.headline}: ")
    return rest[:1].upper() + rest[1:]


def about_measure(name: str) -> str:
    return MEASURES[name]


def setting(value: object) -> str:
    """A recipe's value, for a table."""
    if isinstance(value, dict):
        if "weight" in value:
            return f"{value['name']} × {value['weight']:g} {value.get('pattern') or ''}".strip()
        return ", ".join(f"{name}: {as_text(part)}" for name, part in value.items() if part)
    if isinstance(value, list):
        return "\n".join(map(setting, value)) or "–"
    return label(as_text(value)) or "–"


def export_name(export: Export) -> str:
    name = f"{label(export.format)} {export.quantisation or ''}".strip()
    return f"{name}, step {export.checkpoint:,}" if export.checkpoint else name


def prose(message: str) -> Markup:
    """Messages are written for a terminal too, with code between backticks."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(message))))


FILTERS: list[Callable[..., str]] = [
    about_measure,
    ago,
    amount,
    cell_text,
    duration,
    export_name,
    figure,
    grounds,
    label,
    parameters,
    phase,
    prose,
    setting,
    short_name,
    size,
]
