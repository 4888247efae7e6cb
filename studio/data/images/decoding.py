"""An image's bytes become upright RGB pixels, as a person sees them."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ...errors import InputError
from .. import limits

# Pillow reads dozens more, some through other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF")
_QUARTER_TURNS = (5, 6, 7, 8)
_DATA_URL = re.compile(r"data:[\w/+.-]*(;[\w=-]+)*;base64,", re.IGNORECASE)


class BadImage(InputError):
    def __init__(self, problem: str) -> None:
        # The rest of a sentence that begins with the image's name.
        self.problem = problem
        super().__init__(f"The image {problem}")


def measure(content: bytes) -> tuple[int, int]:
    """Its upright width and height. All of it is decoded, since damage may lie anywhere."""
    with _opened(content) as image:
        if image.format not in ("JPEG", "MPO"):
            # A TIFF turns itself as it loads.
            image.load()
        width, height = image.size
        image.draft(None, (1, 1))
        image.load()
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    if max(width, height) > limits.MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(f"is over {limits.MAX_ASPECT_RATIO} times as long as it is wide. Crop it.")
    return (height, width) if is_turned else (width, height)


def decode(content: bytes, within: int | None = None) -> Image.Image:
    """With `within`, it is shrunk to that many pixels a side. Of several pages or frames, the first."""
    with _opened(content) as image:
        if within:
            image.draft(None, (within, within))
        ImageOps.exif_transpose(image, in_place=True)
        pixels = _as_rgb(image)
    if within:
        pixels.thumbnail((within, within))
    return pixels


def media_type(content: bytes) -> str:
    with _opened(content) as image:
        return "image/jpeg" if image.format == "MPO" else f"image/{image.format}".lower()


def data_url_bytes(text: str) -> bytes:
    """Of a data URL, or of base64 alone."""
    header = _DATA_URL.match(text)
    digits = "".join(text[header.end() if header else 0 :].split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise BadImage("is not valid base64. Encode it again.") from None


def too_many_bytes() -> BadImage:
    return BadImage(f"is over the limit of {limits.MAX_IMAGE_BYTES >> 20} MB. Scale it down.")


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    if len(content) > limits.MAX_IMAGE_BYTES:
        raise too_many_bytes()
    too_large = BadImage(f"is over the limit of {limits.MAX_PIXELS // 10**6} megapixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), "r", FORMATS) as image:
            if image.width * image.height > limits.MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadImage("is damaged, or is no JPEG, PNG, WebP or TIFF. Save it as one of those.") from None
    except (BadImage, MemoryError):
        raise
    except Exception:
        # Each of Pillow's decoders fails in its own way.
        raise BadImage("is damaged or cut off. Copy or save it again.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    # Converting alone would show whatever colour lies under the transparent parts, often black.
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip these at 255, which leaves a white page. Values with no fixed range are stretched."""
    import numpy as np

    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    low, high = (0.0, 65535.0) if "16" in image.mode else (min(values.min(), 0), max(values.max(), 1))
    values -= low
    values *= 255 / (high - low)
    return Image.fromarray(values.round().astype(np.uint8))
