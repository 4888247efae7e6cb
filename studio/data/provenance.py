"""The columns that say where a model-written row came from. They travel with it, and are not trained."""

from collections.abc import Mapping, Sequence
from typing import Any

TEACHER_COLUMN = "teacher_model"
PROVENANCE = {TEACHER_COLUMN, "source_row", "source_passage", "source_file", "source_page", "source_heading"}
MOST_TEACHERS = 10


def note_teacher(teachers: list[str], cells: Mapping[str, Any]) -> None:
    """Add the row's to those of its table."""
    if isinstance(name := cells.get(TEACHER_COLUMN), str) and len(teachers) < MOST_TEACHERS:
        name = " ".join(name[:600].split())
        if name and name not in teachers:
            teachers.append(name)


def model_written(teachers: Sequence[str]) -> list[str]:
    """A table's note, if it has such rows."""
    return [f"Model-written: it has rows by {', '.join(teachers)}."] if teachers else []
