"""Examples for people to read: a table's first ones for the form, and all of a file's for `data show`."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ...tasks import task_named
from ..importing import import_file
from ..table import Skip, TableFolder
from .flags import ThumbsDown
from .layouts import prompts_layout
from .mapper import FIX_THE_ROWS, SAMPLE_ROWS, Example, Mapper, nothing_usable, table_layout
from .mapping import Mapping, MappingError
from .proposals import propose

# Rows that a preview's notes go by.
PREVIEW_ROWS = 200
# Called with each note for the user, such as which sheet was read or which columns are not used.
Tell = Callable[[str], object]


@dataclass(frozen=True)
class ExamplePreview:
    # True if the table needs no templates.
    recognised: bool
    # Templates to start from, if it does and there is a safe guess.
    proposal: Mapping | None
    # How the columns are read, in words, and the task that follows: a `TaskName`.
    layout: str | None = None
    task: str | None = None
    examples: list[Example] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    # Why the mapping cannot be used, and the setting to change.
    error: str | None = None
    error_field: str | None = None
    # Such as the columns that are not used, from the table's first rows.
    notes: list[str] = field(default_factory=list)
    # Rows are skipped for their thumbs-down, which a task that learns from feedback would use.
    skips_thumbs_down: bool = False


def preview(table: TableFolder, mapping: Mapping, limit: int = 5) -> ExamplePreview:
    """The first examples under a mapping, quickly enough to follow typing. A mistake is in the result."""
    wants_prompts = task_named(mapping.task).example_kind == "prompt"
    has_prompts = wants_prompts and "prompt" in prompts_layout(table.table.columns).parts
    recognised = bool(table_layout(table) or has_prompts)
    guess = Mapping() if recognised else propose(table.page(0, SAMPLE_ROWS))
    proposal = guess if guess.prompt else None
    try:
        mapper = Mapper(table, mapping)
    except MappingError as error:
        return ExamplePreview(recognised, proposal, error=str(error), error_field=error.field)
    examples: list[Example] = []
    skipped: list[Skip] = []
    for item in mapper:
        if isinstance(item, Example):
            examples.append(item)
        else:
            skipped.append(item)
        if len(examples) >= max(limit, PREVIEW_ROWS) or len(skipped) >= 2000:
            break
    problem = None
    if not examples and len(skipped) == table.table.source_rows:
        problem = str(nothing_usable(Counter(skip.reason for skip in skipped), FIX_THE_ROWS))
    notes = mapper.notes()
    if notes and (read := len(examples) + len(skipped)) < table.table.source_rows:
        notes.append(f"These notes go by the first {read:,} rows. The audit covers them all.")
    return ExamplePreview(
        recognised,
        proposal,
        mapper.describe(),
        mapper.task,
        examples[:limit],
        skipped[:limit],
        problem,
        notes=notes,
        skips_thumbs_down=any(isinstance(skip, ThumbsDown) for skip in skipped),
    )


def read_file(file: Path, mapping: Mapping, tell: Tell | None = None) -> Iterator[Example | Skip]:
    """Every row of a file, in order. A file with nothing usable is refused before the first is given.

    The reader's notes are told before the rows, and the mapper's after them.
    """
    tell = tell or (lambda note: None)
    with tempfile.TemporaryDirectory(prefix="tuneloft-") as scratch:
        for note in import_file(file, Path(scratch) / "table", is_local=True).notes:
            tell(note)
        mapper = Mapper(TableFolder(Path(scratch) / "table"), mapping)
        items = iter(mapper)
        leading: list[Skip] = []
        for item in items:
            if isinstance(item, Example):
                yield from chain(leading, [item], items)
                break
            leading.append(item)
        else:
            raise nothing_usable(Counter(skip.reason for skip in leading), FIX_THE_ROWS)
        for note in mapper.notes():
            tell(note)


def write_document(file: Path, mapping: Mapping, out: IO[str], tell: Tell | None = None) -> None:
    """Stream `{"examples": [...], "skipped": [...], "notes": [...]}`, unless the file is refused."""
    notes: list[str] = []

    def keep(note: str) -> None:
        notes.append(note)
        if tell:
            tell(note)

    write_json(read_file(file, mapping, keep), out, notes=notes)


def write_json(items: Iterable[Example | Skip], out: IO[str], **lists: Iterable[Any]) -> None:
    """Nothing is written before the first example, and the other `lists` are read after the last."""
    skipped, separator = [], '{"examples": [\n'
    for item in items:
        if isinstance(item, Skip):
            skipped.append(asdict(item))
        else:
            out.write(separator + json.dumps(item.data))
            separator = ",\n"
    for key, values in {"skipped": skipped, **lists}.items():
        out.write(f'\n], "{key}": [')
        out.writelines((",\n" if place else "\n") + json.dumps(value) for place, value in enumerate(values))
    out.write("\n]}\n")
