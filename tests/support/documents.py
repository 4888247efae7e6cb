"""Documents for tests, written by other libraries than those that read them where there is one."""

import io
import zipfile

import docx
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

SCAN = "a picture of a page"


def pdf(*pages, **options):
    """A page is SCAN or its lines. One that begins with "# " is large, and one with "@ " is bookmarked."""
    canvas = Canvas(out := io.BytesIO(), invariant=True, **options)
    for lines in pages:
        if lines == SCAN:
            canvas.drawImage(ImageReader(Image.new("L", (40, 40), 200)), 50, 50, 400, 600)
        for place, line in enumerate(() if lines == SCAN else lines):
            if line.startswith("@ "):
                canvas.bookmarkPage(line)
                canvas.addOutlineEntry(line[2:], line)
            canvas.setFont("Helvetica", 18 if line.startswith("# ") else 10)
            canvas.drawString(50, 800 - 22 * place, line.removeprefix("# ").removeprefix("@ "))
        canvas.showPage()
    canvas.save()
    return out.getvalue()


def word(*paragraphs, change=lambda document: None):
    """One that begins with "# " is a heading, and a list of lists is a table."""
    document = docx.Document()
    for paragraph in paragraphs:
        if isinstance(paragraph, list):
            table = document.add_table(len(paragraph), len(paragraph[0]))
            for row, texts in zip(table.rows, paragraph, strict=True):
                for cell, text in zip(row.cells, texts, strict=True):
                    cell.text = text
        elif paragraph.startswith("# "):
            document.add_heading(paragraph[2:])
        else:
            document.add_paragraph(paragraph)
    change(document)
    document.save(out := io.BytesIO())
    return out.getvalue()


def zip_of(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def folder_of(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def manuals():
    """Six passages: two in each file."""
    return {
        "kettle.pdf": pdf(
            ["# Filling", "Fill the kettle to the mark, and never above it."],
            ["# Descaling", "Descale it each month with vinegar and water."],
        ),
        "returns.docx": word(
            "# Returns", "Goods may come back within 30 days.", "# Refunds", "Allow a week."
        ),
        "shop/hours.md": "# Weekdays\n\nThe shop opens at nine.\n\n# Sundays\n\nIt stays closed.\n",
    }
