"""Where an image lies among a row's tokens."""

from dataclasses import dataclass

from .marks import ImageRef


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
