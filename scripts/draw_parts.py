#!/usr/bin/env python
"""Draws the sample `parts`: `scripts/draw_parts.py [FILE.zip] [--count N] [--seed S]`.

A red part is scrap, and the others are sorted by shape. No model can know the bins' names beforehand.
"""

import argparse
import csv
import io
import random
import zipfile
from pathlib import Path

from PIL import Image, ImageDraw

SAMPLE = Path(__file__).parents[1] / "studio" / "data" / "samples" / "parts.zip"
QUESTION = "Which bin does this part go in: Alder, Birch, Cedar or Scrap?"
# By the number of sides.
BINS = {64: "Alder", 4: "Birch", 3: "Cedar"}
RED, COLOURS = (210, 40, 40), [(40, 90, 200), (40, 150, 80), (235, 185, 30), (60, 60, 70)]
SIDE, SMOOTHING = 160, 3


def draw(chance: random.Random, sides: int, colour: tuple[int, int, int]) -> bytes:
    side = SIDE * SMOOTHING
    image = Image.new("RGB", (side, side), tuple(chance.randint(215, 250) for _ in range(3)))
    radius = round(side * chance.uniform(0.22, 0.38))
    centre = [chance.randint(radius + 8, side - radius - 8) for _ in range(2)]
    shade = tuple(value + chance.randint(-20, 20) for value in colour)
    ImageDraw.Draw(image).regular_polygon((*centre, radius), sides, chance.uniform(0, 360), shade)
    out = io.BytesIO()
    image.reduce(SMOOTHING).quantize(8).save(out, "PNG", optimize=True)
    return out.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=SAMPLE)
    parser.add_argument("--count", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, table = random.Random(options.seed), io.StringIO()
    rows = csv.writer(table)
    rows.writerow(["image", "question", "answer"])
    with zipfile.ZipFile(options.file, "w") as archive:
        for number in range(1, options.count + 1):
            name, sides, is_scrap = (
                f"images/{number:03}.png",
                chance.choice(list(BINS)),
                chance.random() < 0.25,
            )
            archive.writestr(
                zipfile.ZipInfo(name), draw(chance, sides, RED if is_scrap else chance.choice(COLOURS))
            )
            rows.writerow([name, QUESTION, "Scrap" if is_scrap else BINS[sides]])
        archive.writestr(zipfile.ZipInfo("parts.csv"), table.getvalue(), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
