"""The time and memory that a zip of photos takes to read and audit: `python benchmarks/photo_import.py`.

The photos are JPEGs of smooth noise, with about the bytes a pixel of real ones. Every hundredth has 12
megapixels. They repeat a few pictures with different comments, so each is stored and decoded anew.
"""

import argparse
import io
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from data_scale import audit, read, report
from PIL import Image

from tuneloft.data.table import TableFolder
from tuneloft.models.snapshots import find_model


def photo(seed: int, width: int, height: int) -> bytes:
    noise = np.random.default_rng(seed).integers(0, 256, (height // 12, width // 12, 3), np.uint8)
    out = io.BytesIO()
    Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC).save(out, "JPEG", quality=80)
    return out.getvalue()


def write_zip(file: Path, count: int) -> None:
    usual, large = [photo(seed, 1024, 768) for seed in range(10)], photo(0, 4000, 3000)
    with zipfile.ZipFile(file, "w") as archive:
        for number in range(count):
            content = usual[number % 10] if number % 100 else large
            comment = b"\xff\xfe" + struct.pack(">HI", 6, number)
            archive.writestr(f"label-{number % 10}/{number}.jpg", content[:2] + comment + content[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a Hub id or a folder")
    options = parser.parse_args()
    model = find_model(options.model).snapshot.path
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_zip(file := scratch / "photos.zip", options.count)
        report(f"{file.stat().st_size / 1e9:.2f} GB of photos, read", read(file, scratch))
        report(f"{TableFolder(scratch / 'table').table.images:,} photos, audited", audit(scratch, model))


if __name__ == "__main__":
    main()
