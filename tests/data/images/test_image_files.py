"""Each format and mode comes out as a person sees it."""

import struct
import zlib

import numpy as np
import pytest
from pictures import encoded, picture
from PIL import ExifTags, Image

from tuneloft.data.images.decoding import BadImage, decode, measure

GREY_16 = Image.fromarray(np.full((8, 8), 0x8080, np.uint16))
CLEAR_PALETTE = Image.new("P", (8, 8), 0)
CLEAR_PALETTE.info["transparency"] = 0


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        *((Image.new("RGB", (8, 8), (200, 30, 30)), one, (200, 30, 30)) for one in ("JPEG", "WEBP", "TIFF")),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "PNG", (255, 127, 127)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", (255, 255, 255)),
        (CLEAR_PALETTE, "PNG", (255, 255, 255)),
        (Image.new("L", (8, 8), 70), "JPEG", (70, 70, 70)),
        (Image.new("1", (8, 8), 1), "TIFF", (255, 255, 255)),
        *((Image.new("CMYK", (8, 8), (0, 255, 255, 0)), one, (255, 0, 0)) for one in ("JPEG", "TIFF")),
        *((GREY_16, one, (128, 128, 128)) for one in ("PNG", "TIFF")),
        (Image.new("F", (8, 8), 0.5), "TIFF", (128, 128, 128)),
    ],
)
def test_a_mode_becomes_the_colour_that_is_seen(image, format, colour):
    content = encoded(image, format)
    assert measure(content) == (8, 8)
    assert decode(content).getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_taken_sideways_is_upright(format):
    sideways, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    sideways.paste("red", (0, 0, 32, 32))
    exif[ExifTags.Base.Orientation] = 6
    content = encoded(sideways, format, exif=exif)

    assert measure(content) == (upright := decode(content)).size == (32, 64)
    assert upright.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=8)
    assert decode(content, within=16).size == (8, 16)


def claiming(side):
    """A small PNG whose header says that it is large."""
    content = picture(0)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


NOISE = Image.effect_noise((200, 200), 60)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (encoded(NOISE, "JPEG")[:-4000], "damaged or cut off"),
        (encoded(NOISE, "PNG")[:-4000], "damaged or cut off"),
        (b"", "is no JPEG, PNG, WebP or TIFF"),
        (picture(0, format="GIF"), "is no JPEG, PNG, WebP or TIFF"),
        (claiming(9000), "over the limit of 80 megapixels"),
        (claiming(60_000), "over the limit of 80 megapixels"),
        (picture(0, 402, 2), "over 200 times as long as it is wide"),
    ],
    ids=range(7),
)
def test_an_image_that_cannot_be_used_says_why(content, reason):
    with pytest.raises(BadImage, match=reason):
        measure(content)
