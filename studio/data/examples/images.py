"""Puts a row's images into its conversation, as marks: where its parts or its `<image>`s say, or first."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..images.catalog import Catalog, catalog_of
from ..images.decoding import BadImage
from ..images.marks import MARK, images_of
from ..images.references import IMAGE_KEY, is_image_part, names_in, source_of
from ..table import Cells, Row, TableFolder, cell_text, fold
from ..wording import counted
from .mapping import Template, cell
from .messages import CONTENT_KEYS, MEDIA_NAME, BadRow, Message, is_blank, is_turn, role_of, unpacked
from .providers import read_parts

# As the `image` template, it leaves a table's images out.
NO_IMAGES = "none"
ONLY_SUPERVISED = "It has an image, and only `task: sft` learns from images."
# LLaVA follows its mark with a line break, which is no part of the question. MMMU numbers them.
_SLOT = re.compile(r"<image(?:[ _]?([1-9][0-9]?))?>\n?")
# Stands for a part that has no image of its own, until the row's are known.
_EMPTY_PART = "<image\0>"


class UnusableImage(BadRow):
    """The row names an image that is missing or cannot be read."""


def image_columns(table: TableFolder, sample: Sequence[Row]) -> list[str]:
    """Those that are called so, or else the only one whose cells name stored images."""
    columns = table.table.columns
    catalog = catalog_of(table.path)
    named = [name for name in columns if _is_for_images(name, catalog)]
    if not catalog.marks:
        return named

    def holds_images(column: str) -> bool:
        return any(
            catalog.has(name, row.number) for row in sample for name in _names(cell(row.cells, column))
        )

    holding = list(filter(holds_images, columns))
    if both := [
        name for name in named if name in holding or all(is_blank(r.cells.get(name)) for r in sample)
    ]:
        return both
    return holding if len(holding) == 1 else named


def _is_for_images(name: str, catalog: Catalog) -> bool:
    """Where no image came with the rows, a column called `photo` may be text."""
    return bool(IMAGE_KEY.fullmatch(fold(name)) and (catalog.marks or MEDIA_NAME.fullmatch(fold(name))))


def _names(value: Any) -> list[str]:
    if isinstance(value := unpacked(value), list):
        return [name for item in value for name in _names(item)]
    if isinstance(value, dict):
        return [source] if (source := source_of(value)) else []
    text = cell_text(value)
    return [found[0] for found in MARK.finditer(text)] or names_in(text)


class ImagePlacer:
    def __init__(
        self, table: TableFolder, sample: Sequence[Row], template: str | None, is_recognised: bool
    ) -> None:
        """Under the user's own templates, a column is taken for images only if some came with the table."""
        self._catalog: Catalog = catalog_of(table.path)
        self.is_off = (template or "").strip().lower() == NO_IMAGES
        self.template, self._has_placed = None, False
        self.columns: list[str] = []
        if template and not self.is_off:
            self.template = Template("image", template, table.table.columns)
            self.template.check_fields(table)
            self.columns = self.template.columns
        elif not self.is_off and (is_recognised or table.table.images):
            self.columns = image_columns(table, sample)

    def describe(self) -> str | None:
        if self.template:
            return "its template"
        return ", ".join(f'"{column}"' for column in self.columns) if self._catalog.marks else None

    def notes(self) -> list[str]:
        if self._has_placed or self.is_off or not (count := len(self._catalog.marks)):
            return []
        return [
            f"The data came with {counted(count, 'image')}, and no row uses one. To use them, give "
            'a template that makes each file\'s name, such as `image: "{id}.jpg"`.'
        ]

    def marks(self, row: Row) -> list[str]:
        """Of the images beside the row's text."""
        if self.template is None:
            return [mark for column in self.columns for mark in self._marks_in(row, column)]
        names = (name for text in self.template.fill_each(row.cells) for name in _names(text))
        return [self._mark(name, row.number) for name in names]

    def _marks_in(self, row: Row, column: str) -> list[str]:
        return [self._mark(name, row.number, column) for name in _names(cell(row.cells, column))]

    def for_templates(self, row: Row) -> Cells:
        """A template that names an image's column puts the image there."""
        if self.template or not self._catalog.marks:
            return row.cells
        return row.cells | {column: "".join(self._marks_in(row, column)) for column in self.columns}

    def with_marks(self, value: Any, row: int) -> Any:
        """A cell whose turns or parts hold images, with marks in their place. Any other as it is."""
        if isinstance(value, str):
            if not value.lstrip().startswith("[") or not re.search("image|img|inline", value):
                return value
            parsed = unpacked(value)
            changed = self.with_marks(parsed, row) if isinstance(parsed, list) else parsed
            return value if changed == parsed or not any(map(is_turn, changed)) else changed
        if not isinstance(value, list):
            return value
        if any(is_image_part(part) and "type" in part for part in value):
            return self._parts(value, row)
        return [self._turn(turn, row) if isinstance(turn, dict) else turn for turn in value]

    def _turn(self, turn: dict[str, Any], row: int) -> dict[str, Any]:
        if len(turn) == 2 and isinstance(turn.get("content"), str):
            return turn
        key = next((key for key in turn if key.lower() in CONTENT_KEYS), "content")
        beside = [name for name in turn if _is_for_images(name, self._catalog) and _names(turn[name])]
        content = turn.get(key)
        has_parts = isinstance(content, list) and any(map(is_image_part, content))
        if not (beside or has_parts) or role_of(turn) in (None, "tool", "call"):
            return turn
        parts = self._parts(content if isinstance(content, list) else [cell_text(content)], row)
        if beside and not self.is_off:
            marks = [self._mark(name, row) for column in beside for name in _names(turn[column])]
            text = {"role": "user", "content": parts[0]["text"]}
            _fill([text], marks)
            parts[0]["text"] = text["content"]
        return {name: item for name, item in turn.items() if name not in beside} | {key: parts}

    def _parts(self, parts: list[Any], row: int) -> list[Any]:
        """One text, since parts are otherwise joined by line breaks, then the parts of other kinds."""
        text, others, follows_text = "", [], False
        for part in parts:
            if is_image_part(part):
                if not self.is_off:
                    text += self._mark(source, row) if (source := source_of(part)) else _EMPTY_PART
                follows_text = False
            elif texts := read_parts([part]).texts:
                text, follows_text = text + "\n" * follows_text + texts[0], True
            else:
                others.append(part)
        return [{"type": "text", "text": text}, *others]

    def place(self, turns: list[Message], marks: list[str], row: int) -> bool:
        """Changes the turns, and says whether they have an image."""
        if not marks and not any("<image" in turn["content"] for turn in turns):
            return False
        asking = [turn for turn in turns if turn["role"] == "user"]
        has_empty_part = any(_EMPTY_PART in turn["content"] for turn in turns)
        for turn in turns:
            turn["content"] = turn["content"].replace(_EMPTY_PART, "<image>\n")
        placed = {image.mark for image in images_of(turns)}
        marks = [mark for mark in marks if mark not in placed]
        if self.is_off:
            for turn in asking:
                turn["content"] = _SLOT.sub("", MARK.sub("", turn["content"]))
        # In a table of text, `<image>` is text.
        elif marks or has_empty_part or (self.columns and self._catalog.marks):
            _fill(asking, marks)
        if images_of(turn for turn in turns if turn["role"] != "user"):
            raise BadRow("An image is in a turn that is not the user's. Move it to the user's turn.")
        found = [self._mark(image.mark, row) for image in images_of(asking)]
        self._has_placed |= bool(found)
        return bool(found)

    def _mark(self, name: str, row: int, column: str = "") -> str:
        try:
            return self._catalog.find(name, row).mark
        except BadImage as error:
            called = "An image" if MARK.fullmatch(name) or name.startswith("unreadable ") else ""
            shown = name if len(name) <= 120 else f"{name[:60]}…{name[-59:]}"
            subject = (called or f'The image "{shown}"') + (f' in "{column[:60]}"' if column else "")
            raise UnusableImage(f"{subject} {error.problem}") from None


def _fill(turns: Iterable[Message], marks: list[str]) -> None:
    turns = list(turns)
    slots = [number for turn in turns for number in _SLOT.findall(turn["content"])]
    if not slots and turns:
        turns[0]["content"] = "".join(marks) + turns[0]["content"]
        return
    places = [int(number) - 1 for number in slots] if all(slots) else list(range(len(slots)))
    if set(places) != set(range(len(marks))):
        raise UnusableImage(
            f"It has {counted(len(marks), 'image')}, and its prompts have "
            f"{counted(len(slots), '`<image>` mark')}. Give each image one mark, or use none."
        )
    wanted = (marks[place] for place in places)
    for turn in turns:
        turn["content"] = _SLOT.sub(lambda _: next(wanted), turn["content"])
