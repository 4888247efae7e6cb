"""A folder of images, each kept once, as it was given, under the hash of its bytes."""

import hashlib
import io
from pathlib import Path

from PIL import Image

from ...errors import NotFoundError
from ...files import link_or_copy
from .decoding import decode, measure
from .marks import IMAGE_ID, ImageRef

# In a table folder, and in a prepared one.
IMAGES = "images"


def image_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class ImageStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, id: str) -> bool:
        return bool(IMAGE_ID.fullmatch(id)) and (self.folder / id).is_file()

    def path(self, id: str) -> Path:
        if id not in self:
            raise NotFoundError(f"The image {id} is no longer here. Add its dataset again.")
        return self.folder / id

    def add(self, content: bytes) -> ImageRef:
        """Raises BadImage for one that cannot be used."""
        image = ImageRef(image_id(content), *measure(content))
        self.keep(image.id, content)
        return image

    def keep(self, id: str, content: bytes) -> None:
        if id not in self:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / id).write_bytes(content)

    def take(self, id: str, other: "ImageStore") -> None:
        """Where the disk allows, the two share one file."""
        if id not in self:
            self.folder.mkdir(parents=True, exist_ok=True)
            link_or_copy(other.path(id), self.folder / id)

    def open(self, id: str) -> Image.Image:
        """Upright, in RGB and at its full size: the model's processor scales it."""
        return decode(self.path(id).read_bytes())

    def thumbnail(self, id: str, side: int) -> bytes:
        """A JPEG."""
        out = io.BytesIO()
        decode(self.path(id).read_bytes(), side).save(out, "JPEG", quality=85)
        return out.getvalue()
