"""Rows become examples: a conversation, a text, a preference pair or a prompt, whatever the file's form."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from ...tasks import TASKS, TaskName, task_named
from ..table import Cells, Row, Skip, TableFolder, fold
from ..wording import counted
from .converters import LabelConverter
from .flags import Flags, MarkedBad, Thumbs, ThumbsDown, is_thumb_name, sheet_errors
from .images import NO_IMAGES, ONLY_SUPERVISED, ImagePlacer, UnusableImage, image_columns
from .layouts import Layout, images_layout, prompts_layout, recognise
from .mapping import Mapping, MappingError, Template, cell, list_columns, remarks_on_fields
from .messages import BadRow, Message, as_context, is_answer
from .proposals import obstacle_to_proposing, propose, text_columns
from .usage import ColumnUsage, WatchedParts

# Rows looked at to recognise or propose a layout.
SAMPLE_ROWS = 50
_READING_ORDER = ("conversation", "prompt", "question", "context", "passage")
# The parts whose turns may hold images.
_ASKING = {"conversation", "prompt", "history", "chosen", "rejected"}


@dataclass(frozen=True, slots=True)
class Example:
    row: int
    # {"messages"}, {"text"} or {"prompt", "chosen", "rejected"}; a conversation may also have "tools".
    # For GRPO, "messages" is the prompt alone, beside an "answer" or None, and the row's own "columns".
    # For KTO, "messages" is beside a "label", which is true for a thumbs-up.
    data: dict[str, Any]
    # The row's columns that hold something, and are no part of `data`.
    unused: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class WithoutImage(Skip):
    """A row whose image is missing, or cannot be read."""


class Mapper:
    """Reads one table's rows as examples. A mapping that does not fit the table is a MappingError."""

    def __init__(self, table: TableFolder, mapping: Mapping) -> None:
        self.table = table
        self._mapping = mapping
        sample = table.page(0, SAMPLE_ROWS)
        self._templates = {
            part: Template(part, source, table.table.columns)
            for part in ("system", "prompt", "answer")
            if (source := getattr(mapping, part))
        }
        for template in self._templates.values():
            template.check_fields(table)
        self.layout = self._choose_layout(table_layout(table), sample)
        fitting = (task.name for task in TASKS.values() if task.example_kind == self.layout.kind)
        self.task: TaskName = task_named(mapping.task or next(fitting, None)).name
        self._kind = TASKS[self.task].example_kind
        self._in_templates = {name for template in self._templates.values() for name in template.columns}
        taken = set(map(fold, self._in_templates | set(self.layout.parts.values())))
        # A document's label judges no answer.
        others = [
            name for name in table.table.columns if fold(name) not in taken and self.layout.kind != "text"
        ]
        self._thumbs = Thumbs(others, sample) if self._kind == "feedback" else None
        if self._thumbs:
            others = [name for name in others if not is_thumb_name(name)]
        self._flags = Flags(others, sample, is_recognised="prompt" not in self._templates)
        # Whoever makes plain text of some columns has said what to leave out.
        image = mapping.image or (NO_IMAGES if self._kind == "text" and self._templates else None)
        self._images = ImagePlacer(table, sample, image, is_recognised="prompt" not in self._templates)
        self._usage = ColumnUsage()

    def describe(self) -> str:
        unread = {"reference"} if self._kind != "prompt" else {"reasoning"}
        unread |= {"question", "context", "passage"} if "prompt" in self._templates else set()
        unread |= {"reasoning", "reference"} if "answer" in self._templates else set()
        parts = {part: f'"{column}"' for part, column in self.layout.parts.items() if part not in unread}
        parts |= dict.fromkeys(self._templates, "its template")
        parts |= {"thumb": f'"{self._thumbs.column}"'} if self._thumbs else {}
        parts |= {"images": images} if (images := self._images.describe()) else {}
        ordered = [part for part in dict.fromkeys([*_READING_ORDER, *parts]) if part in parts]
        return f"{self.layout.name}: " + ", ".join(f"{part} from {parts[part]}" for part in ordered)

    def notes(self) -> list[str]:
        """What the user should know of the rows that were read so far, such as the columns left out."""
        fate = "not used, except by rewards of your own" if self._kind == "prompt" else "not used"
        return self._images.notes() + self._usage.notes(self.table.table.columns, fate)

    def column_notes(self) -> list[str]:
        """Those of the notes that name the columns in `Example.unused`."""
        return self._usage.column_notes(self.table.table.columns, "not used")

    def __iter__(self) -> Iterator[Example | Skip]:
        self._usage = ColumnUsage()
        for item in self.table.with_unreadable():
            yield self.read(item) if isinstance(item, Row) else item

    def read(self, row: Row) -> Example | Skip:
        try:
            return self._read(row, self._layout_of(row))
        except BadRow as reason:
            if isinstance(reason, MarkedBad):
                self._usage.marked_bad.add(reason.column, row.number)
                if is_thumb_name(reason.column) and self._kind == "conversation":
                    return ThumbsDown(row.number, str(reason))
            return (WithoutImage if isinstance(reason, UnusableImage) else Skip)(row.number, str(reason))

    def _choose_layout(self, layout: Layout | None, sample: list[Row]) -> Layout:
        given, task = self._templates.keys() - {"system"}, self._mapping.task
        wanted, name = (TASKS[task].example_kind, task.upper()) if task else (None, "")
        if wanted == "preference" and (layout is None or layout.kind != "preference"):
            raise MappingError(
                "task",
                f"{name} needs the columns `chosen` and `rejected`, and this table has "
                f"{list_columns(self.table.table.columns)}. Rename them, or choose another task.",
            )
        if wanted == "feedback" and layout and layout.kind == "preference" and len(given) < 2:
            raise MappingError(
                "task",
                f"{name} needs one answer and a thumb in each row, and this table has pairs of a chosen and "
                "a rejected answer. Set `task: dpo` to learn from those.",
            )
        if layout and layout.kind == "preference" and given == {"prompt"} and wanted != "text":
            return layout
        if wanted == "preference" and given:
            raise MappingError(
                "answer", f"{name} reads its answers from `chosen` and `rejected`. Remove this template."
            )
        if wanted == "prompt" and (layout is None or layout.kind == "text" or "prompt" in given):
            return self._prompts_layout()
        if len(given) == 2:
            return Layout("Templates", "pair", {})
        if wanted == "text" and given:
            return Layout("Plain text", "text", {})
        if wanted == "text" and layout is None:
            lengths = text_columns(sample)
            column = max(lengths, key=lambda name: (fold(name) == "text", lengths[name]), default="")
            return Layout("Plain text", "text", {"text": column})
        if given and wanted != "prompt" and (layout is None or layout.kind != "pair"):
            missing = "answer" if "prompt" in given else "prompt"
            raise MappingError(
                missing,
                f"The {missing} template is missing. Give one over the columns "
                f"{list_columns(self.table.table.columns)}, or set `task: text` to learn plain text.",
            )
        if layout is None or (layout.kind == "text" and wanted in ("conversation", "feedback")):
            raise MappingError("prompt", self._advice_on_columns(sample))
        return layout

    def _advice_on_columns(self, sample: list[Row]) -> str:
        guess = propose(sample)
        example = f'`prompt: "{guess.prompt or "{column}"}"` and `answer: "{guess.answer or "{column}"}"`'
        advice = obstacle_to_proposing(sample) or (
            f"Give templates, such as {example}, or set `task: text` to learn plain text."
            + " If those are cells and not names, add a header row."
            * (self.table.table.format in ("CSV", "XLSX"))
        )
        columns = list_columns(self.table.table.columns)
        return f"The columns {columns} are not recognised as a prompt and an answer. {advice}"

    def _prompts_layout(self) -> Layout:
        layout = prompts_layout(self.table.table.columns)
        if "prompt" in layout.parts or "prompt" in self._templates:
            return layout
        raise MappingError(
            "prompt",
            f"None of the columns {list_columns(self.table.table.columns)} is recognised as a prompt. "
            'Give a template, such as `prompt: "{column}"`.',
        )

    def _layout_of(self, row: Row) -> Layout:
        """A JSON file joined from several may change its layout from row to row."""
        main = next(iter(self.layout.parts.values()), None)
        if main is None or cell(row.cells, main) is not None or self._templates.keys() - {"system"}:
            return self.layout
        own = recognise((name for name, value in row.cells.items() if value is not None), [row])
        return own if own and {own.kind, self.layout.kind} <= {"pair", "conversation"} else self.layout

    def _read(self, row: Row, layout: Layout) -> Example:
        cells = row.cells
        used = {*self._in_templates, *self._flags.check_media(cells), *self._images.columns}
        images = self._images.marks(row)
        parts = WatchedParts({part: cell(cells, column) for part, column in layout.parts.items()})
        for part in parts.keys() & _ASKING - self._templates.keys():
            parts[part] = self._images.with_marks(dict.get(parts, part), row.number)
        filling = self._images.for_templates(row) if images and self._templates else cells
        for part, template in self._templates.items():
            is_empty = part != "system" and template.has_only_blanks(cells)
            parts[part] = "" if is_empty else template.fill(filling)
        converter = layout.converter(parts, self._templates, cells)
        example: dict[str, Any] = getattr(converter, f"as_{self._kind}")()
        turns = [
            turn for key in ("prompt", "chosen", "rejected", "messages") for turn in example.get(key, ())
        ]
        has_images = self._images.place(turns, images, row.number) if turns else bool(images)
        if not has_images and isinstance(converter, LabelConverter) and "prompt" not in self._templates:
            raise UnusableImage("It has no image, and no question of its own.")
        if has_images and self._kind != "conversation":
            raise BadRow(ONLY_SUPERVISED)
        # A pair says for itself which side is bad, and a prompt may have no answer to judge.
        if layout.kind != "preference" and example.get("answer", "") is not None:
            used.update(self._flags.check_answer(cells))
        used.update(layout.parts[part] for part in parts.read & layout.parts.keys() - self._templates.keys())
        errors = sheet_errors(cells, used)
        # Elsewhere than in a workbook, "#N/A" may have been typed.
        if errors and self.table.table.format == "XLSX":
            raise BadRow(f"{errors[0]}. Correct its formula.")
        remarks = {*converter.remarks, *errors, *remarks_on_fields(self._templates.values(), cells)}
        if "answer" in self._templates and self._templates["answer"].joins_a_list(cells):
            remarks.add("The answer template joins a list with commas, and does not keep it as JSON")
        if self._thumbs or (self._mapping.train_on == "last_answer" and self._kind == "conversation"):
            example["messages"] = _with_last_answer_only(example["messages"])
        if self._thumbs:
            example["label"] = self._thumbs.is_good(cells)
            self._usage.thumbs[example["label"]] += 1
            used.add(self._thumbs.column)
        unused = self._usage.add(row.number, cells, used | _repeated_in(example, cells), remarks)
        # Rewards are given every column.
        return Example(row.number, example, () if "columns" in example else unused)


def _with_last_answer_only(messages: list[Message]) -> list[Message]:
    last = max(place for place, message in enumerate(messages) if is_answer(message))
    return as_context(messages[:last]) + messages[last:]


def _repeated_in(example: dict[str, Any], cells: Cells) -> set[str]:
    """Columns that only repeat a turn, as `prompt` often does beside `messages`."""
    turns = [turn["content"] for turn in example.get("messages") or example.get("prompt") or ()]
    return {column for column, value in cells.items() if value and value in turns}


def table_layout(table: TableFolder) -> Layout | None:
    """The table's layout, or None if the user has to give templates."""
    columns, sample = table.table.columns, table.page(0, SAMPLE_ROWS)
    layout = recognise(columns, sample)
    if layout is None and len(columns) == 2 and image_columns(table, sample):
        # So that each row says why its image is not here.
        return images_layout(columns)
    if table.table.images and (layout is None or layout.kind == "text"):
        # Beside images, `text` is their caption.
        is_seen = layout is None or image_columns(table, sample)
        return (images_layout(columns) if is_seen else None) or layout
    return layout


def nothing_usable(reasons: Counter[str], advice: str) -> InputError:
    causes = " ".join(f"{counted(count, 'row')}: {reason}" for reason, count in reasons.most_common(3))
    if any("is marked as bad" in reason for reason in reasons):
        advice += " To learn from answers that are marked as bad, set `task: kto`."
    return InputError(f"No usable rows. {causes} {advice}")


FIX_THE_ROWS = "Correct the rows, choose other columns with templates, or set `task: text` for plain text."
