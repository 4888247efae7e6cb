"""How long 1,000 pages of PDF take to become passages: `python benchmarks/pdf_pages.py [FILE_OR_FOLDER]`.

Without an argument, reportlab writes full pages of made-up words, once as one file and once as a zip of 100.
Each is read by the studio's import job, in a fresh process, whose start is included.
"""

import argparse
import random
import tempfile
import zipfile
from pathlib import Path

from data_scale import read
from reportlab.pdfgen.canvas import Canvas

from tuneloft.data.table import TableFolder

PAGES, FILES, LINES, WORDS = 1000, 100, 52, 15


def write_pdf(path: Path, pages: int) -> Path:
    chance = random.Random(path.name)
    words = ["".join(chance.choices("etaoinshrdlcu", k=chance.randint(2, 9))) for _ in range(5000)]
    canvas = Canvas(str(path))
    for page in range(pages):
        canvas.setFont("Helvetica-Bold", 16)
        canvas.drawString(50, 800, f"Section {page + 1}")
        canvas.setFont("Times-Roman", 10)
        for line in range(LINES):
            canvas.drawString(
                50, 775 - 14 * line, " ".join(chance.choices(words, k=WORDS)).capitalize() + "."
            )
        canvas.showPage()
    canvas.save()
    return path


def made_up(scratch: Path) -> list[Path]:
    with zipfile.ZipFile(scratch / f"{FILES}-files.zip", "w") as archive:
        for number in range(FILES):
            archive.write(write_pdf(scratch / f"{number}.pdf", PAGES // FILES), f"{number}.pdf")
    return [write_pdf(scratch / "one-file.pdf", PAGES), scratch / f"{FILES}-files.zip"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, nargs="?")
    source = parser.parse_args().source
    with tempfile.TemporaryDirectory() as folder:
        for file in [source.resolve()] if source else made_up(Path(folder)):
            scratch = Path(tempfile.mkdtemp(dir=folder))
            cost = read(file, scratch)
            table = TableFolder(scratch / "table")
            pages = len({(row.cells["file"], row.cells["page"]) for row in table})
            print(
                f"{file.name}: {pages:,} pages, {table.table.rows:,} passages, {cost.seconds:.1f} s, "
                f"{cost.cpu_seconds:.1f} s of CPU, {cost.peak_mb:.0f} MB"
            )


if __name__ == "__main__":
    main()
