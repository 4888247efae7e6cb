"""Printing. Results go to standard output; progress and notes go to standard error."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

# Without markup, brackets in a name or a cell are just brackets.
results = Console(markup=False, emoji=False, highlight=False)
remarks = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters in users' and models' text are shown, and not obeyed by the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "", style: str | None = None) -> None:
    results.print(printable(text), style=style, soft_wrap=True)


def remark(text: str, style: str | None = None) -> None:
    remarks.print(printable(text), style=style, soft_wrap=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=lambda record: record.model_dump(mode="json")))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(printable(title), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    # A pipe has no width to fit.
    (results if results.is_terminal else Console(markup=False, emoji=False, width=10_000)).print(table)


def advice(text: str, fix: dict[str, Any] | None) -> str:
    settings = ", ".join(f"{name}: {json.dumps(value)}" for name, value in (fix or {}).items())
    return f"{text} (In the recipe: {settings})" if settings else text
