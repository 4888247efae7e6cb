"""Thumbnails, in place of the marks that stand for images in a text."""

from functools import partial

from markupsafe import Markup

from ...data.examples.mapper import SAMPLE_ROWS
from ...data.images.catalog import catalog_of
from ...data.images.marks import MARK, ImageRef, split_at_images
from ...data.images.references import names_in, unfetched_addresses, with_references_changed
from ...data.table import Row, TableFolder

_MOST_SHOWN = 8
_THUMBNAIL = Markup(
    '<a class="thumbnail" href="{0}?side=1600" target="_blank"><img src="{0}" loading="lazy" '
    'width="{1.width}" height="{1.height}" alt="An image of {1.width} by {1.height} pixels"></a>'
)


def pictured(text: str, root: str, longest: int | None = None) -> str:
    """With its words cut after `longest` characters, and never inside a mark."""
    room, images, pieces = longest or len(text), 0, list[str]()
    if not MARK.search(text):
        # As Jinja's `truncate` cuts.
        return text if len(text) <= room + 5 else text[: room - 1] + "…"
    for piece in split_at_images(text):
        if isinstance(piece, ImageRef) and (images := images + 1) <= _MOST_SHOWN:
            pieces.append(_THUMBNAIL.format(f"{root}/api/images/{piece.id}", piece))
        elif isinstance(piece, str) and len(piece) <= room:
            pieces.append(piece)
            room -= len(piece)
        else:
            pieces.append(piece[:room] + "…" if isinstance(piece, str) else "…")
            break
    return Markup().join(pieces)


def with_images(table: TableFolder, rows: list[Row]) -> list[Row]:
    """For showing: each file's name follows its image."""
    if not table.table.images:
        return rows
    catalog = catalog_of(table.path)

    def show(row: int, text: str, is_image: bool) -> str:
        names = [] if MARK.search(text) or len(text) > 4096 else names_in(text)
        return "".join(catalog.find(name, row).mark for name in names if catalog.has(name, row)) + text

    return [Row(row.number, with_references_changed(row.cells, partial(show, row.number))) for row in rows]


def has_web_images(table: TableFolder) -> bool:
    """By its first rows."""
    return bool(unfetched_addresses(table.page(0, SAMPLE_ROWS), catalog_of(table.path)))
