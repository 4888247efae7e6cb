"""Counts and lists, as notes and errors put them."""

from collections.abc import Sequence

# Begins each note about what was not read. The pages gather those under one heading.
LEFT_OUT = "Left out: "


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[object], most: int = 20, total: int | None = None) -> str:
    """As in "a, b and 3 more". `total` is for a list of which only the first are given."""
    shown = items[:most]
    more = (total or len(items)) - len(shown)
    return ", ".join(map(str, shown)) + (f" and {more:,} more" if more and shown else "")
