"""The places in a row that name or hold an image."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .catalog import WEB_ADDRESS, Catalog, ImageWriter
from .decoding import BadImage, data_url_bytes

if TYPE_CHECKING:
    from ..table import Row

# Those that are not read are listed too, so that a row which names one is told why.
IMAGE_SUFFIX = r"\.(jpe?g|jfif|png|webp|tiff?|hei[cf]|avif|gif|bmp)"
IMAGE_FILE = re.compile(rf"{IMAGE_SUFFIX}\Z", re.IGNORECASE)
# A column, or a key in a turn.
IMAGE_KEY = re.compile(
    r"(input_?)?(image|img|photo|picture)s?([ _-]?(url|path|file|filename|name)s?)?([ _-]?\d+)?",
    re.IGNORECASE,
)
# A part's type, or its only key.
_IMAGE_PART = re.compile(r"(input_?)?image(_?url)?|inline_?data", re.IGNORECASE)
# Where a part, or an object in a cell, keeps the image itself.
_SOURCE_KEYS = (
    *("image_url", "image", "inline_data", "inlineData", "source"),
    *("url", "path", "data", "bytes", "base64", "value", "src"),
)
# How a JPEG, a PNG, a WebP and a TIFF begin in base64.
_OPENINGS = ("/9j/", "iVBORw0KGgo", "UklGR", "SUkqA", "TU0AK")
_EMBEDDED = re.compile(rf"data:image/(?!svg)[\w.+-]+;base64,|({'|'.join(_OPENINGS)})[\w+/=\s]{{24,}}\Z")
_SIGNS = [sign.encode() for sign in ("data:image/", *_OPENINGS)]


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if isinstance(kind := part.get("type"), str):
        return bool(_IMAGE_PART.fullmatch(kind))
    keys = [key for key, value in part.items() if value is not None]
    if len(keys) != 1 or not _IMAGE_PART.fullmatch(keys[0]):
        return False
    # Gemini's inline data may be a sound.
    inner = part[keys[0]] if isinstance(part[keys[0]], dict) else {}
    return str(inner.get("mime_type") or inner.get("mimeType") or "image").startswith("image")


def source_of(value: Any) -> str | None:
    """The path, address or mark in a part or an object. None for a part that only keeps a place."""
    if isinstance(value, dict):
        return next(filter(None, (source_of(value.get(key)) for key in _SOURCE_KEYS)), None)
    return value.strip() or None if isinstance(value, str) else None


def with_references_changed(cells: dict[str, Any], change: Callable[[str, bool], str]) -> dict[str, Any]:
    """`change` gets each whole cell and each text in an image's place, with whether it is in one."""

    def visit(value: Any, is_image: bool, is_cell: bool) -> Any:
        if isinstance(value, list):
            return [visit(item, is_image, is_cell) for item in value]
        if isinstance(value, dict):
            is_image = is_image or is_image_part(value)
            return {
                key: visit(item, key in _SOURCE_KEYS if is_image else _is_in_turn(key, value), False)
                for key, item in value.items()
            }
        if not isinstance(value, str) or not (is_image or is_cell):
            return value
        if is_cell and value.lstrip().startswith("["):
            with suppress(ValueError, RecursionError):
                changed = visit(parsed := json.loads(value), is_image, False)
                return value if changed == parsed else json.dumps(changed, ensure_ascii=False)
        return change(value, is_image)

    return {name: visit(value, bool(IMAGE_KEY.fullmatch(name)), True) for name, value in cells.items()}


def _is_in_turn(key: str, holder: dict[str, Any]) -> bool:
    return bool(IMAGE_KEY.fullmatch(key)) and not {"role", "from"}.isdisjoint(holder)


def references_in(cells: dict[str, Any]) -> list[str]:
    """The paths and addresses that seem to be of images."""
    found: list[str] = []

    def note(text: str, is_image: bool) -> str:
        if len(text) < 4096 and (is_image or IMAGE_FILE.search(text.strip())):
            found.extend(names_in(text))
        return text

    with_references_changed(cells, note)
    return found


def unfetched_addresses(rows: "Iterable[Row]", catalog: Catalog) -> list[str]:
    names = (name for row in rows for name in references_in(row.cells))
    return list(
        dict.fromkeys(name for name in names if WEB_ADDRESS.match(name) and name not in catalog.names)
    )


def names_in(text: str) -> list[str]:
    """A sheet's cell may list several files. An address may have commas of its own."""
    names = [name.strip(" '\"[]") for name in re.split(r"[,;|\n]", text) if name.strip()]
    if (len(names) > 1 or text.lstrip().startswith("[")) and all(map(IMAGE_FILE.search, names)):
        return names
    return [text.strip()] if text.strip() else []


def may_embed(line: bytes) -> bool:
    """Quick, since every row of every import is asked."""
    return any(sign in line for sign in _SIGNS)


def with_images_stored(cells: dict[str, Any], images: ImageWriter) -> dict[str, Any]:
    """Data URLs and base64 give way to marks."""

    def store(text: str, is_image: bool) -> str:
        if not _EMBEDDED.match(text) or not (is_image or text.startswith("data:")):
            return text
        try:
            return images.add(data_url_bytes(text))
        except BadImage as error:
            return images.refuse(error.problem)

    return with_references_changed(cells, store)
