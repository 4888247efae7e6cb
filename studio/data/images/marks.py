"""An image stands in a text as a mark, `<image 640x480 ID>`, so whatever carries the text carries it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

IMAGE_ID = re.compile(r"[0-9a-f]{32}")
MARK = re.compile(rf"<image ([1-9][0-9]{{0,5}})x([1-9][0-9]{{0,5}}) ({IMAGE_ID.pattern})>")


@dataclass(frozen=True, slots=True)
class ImageRef:
    # The start of the SHA-256 of its file.
    id: str
    # Once it is upright.
    width: int
    height: int

    @property
    def mark(self) -> str:
        return f"<image {self.width}x{self.height} {self.id}>"


@dataclass(frozen=True)
class ImageSpan:
    """Where an image lies in a row: from its first soft token to just past its last."""

    id: str
    width: int
    height: int
    start: int
    end: int
    # The soft tokens, whose embeddings the image's features replace. Others may part its rows or tiles.
    tokens: int

    @property
    def mark(self) -> str:
        return ImageRef(self.id, self.width, self.height).mark


def images_in(text: str) -> list[ImageRef]:
    return [ImageRef(id, int(width), int(height)) for width, height, id in MARK.findall(text)]


def images_of(messages: Iterable[Mapping[str, Any]]) -> list[ImageRef]:
    """In the order that the model meets them."""
    return [image for message in messages for image in images_in(message.get("content") or "")]


def split_at_images(text: str) -> list[str | ImageRef]:
    """Without empty texts."""
    pieces: list[str | ImageRef] = []
    position = 0
    for found in MARK.finditer(text):
        pieces += [text[position : found.start()], *images_in(found[0])]
        position = found.end()
    return [piece for piece in (*pieces, text[position:]) if piece]
