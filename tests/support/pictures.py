"""Small image files, and uploads that hold them."""

import base64
import io
import json
import zipfile

from PIL import Image

from tuneloft.data.images.marks import ImageRef
from tuneloft.data.images.store import image_id


def encoded(image, format="PNG", **options):
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def picture(shade, width=40, height=30, format="PNG"):
    return encoded(Image.new("RGB", (width, height), (shade % 256, shade // 256, 90)), format)


def mark(content):
    return ImageRef(image_id(content), *Image.open(io.BytesIO(content)).size).mark


def data_url(content, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def zipped(files):
    """A list of rows is written as JSONL."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in files.items():
            is_rows = isinstance(content, list)
            archive.writestr(name, "".join(json.dumps(row) + "\n" for row in content) if is_rows else content)
    return out.getvalue()
