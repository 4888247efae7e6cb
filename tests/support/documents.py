"""Documents for tests, written by other libraries than those that read them where there is one."""

import io
import zipfile

import docx
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

SCAN = "a picture of a page"
STAMPED_SCAN = "the same, with the scanner's name as text"


def pdf(*pages, **options):
    """A page is SCAN or its lines. One that begins with "# " is large, and one with "@ " is bookmarked."""
    canvas = Canvas(out := io.BytesIO(), invariant=True, **options)
    for lines in pages:
        if lines == SCAN:
            canvas.drawImage(ImageReader(Image.new("L", (40, 40), 200)), 50, 50, 400, 600)
        elif lines == STAMPED_SCAN:
            canvas.drawImage(ImageReader(Image.new("L", (40, 40), 200)), 0, 20, 595, 820)
            lines = ["Scanned with a phone"]
        for place, line in enumerate(() if lines == SCAN else lines):
            if line.startswith("@ "):
                canvas.bookmarkPage(line)
                canvas.addOutlineEntry(line[2:], line)
            canvas.setFont("Helvetica", 18 if line.startswith("# ") else 10)
            canvas.drawString(50, 800 - 22 * place, line.removeprefix("# ").removeprefix("@ "))
        canvas.showPage()
    canvas.save()
    return out.getvalue()


def pdf_in_any_script(line):
    """Its letters as they stand from left to right. Each is drawn as a Latin one, and mapped to its own."""
    codes = {letter: f"{0x41 + place:02x}" for place, letter in enumerate(dict.fromkeys(line))}
    pairs = " ".join(f"<{code}> <{ord(letter):04x}>" for letter, code in codes.items())
    cmap = f"1 begincodespacerange <00> <ff> endcodespacerange {len(codes)} beginbfchar {pairs} endbfchar"
    drawn = f"BT /F 10 Tf 50 700 Td <{''.join(codes[letter] for letter in line)}> Tj ET"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<</Font<</F 4 0 R>>>>/Contents 5 0 R>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Courier/ToUnicode 6 0 R>>",
        *(f"<</Length {len(text)}>>\nstream\n{text}\nendstream" for text in (drawn, cmap)),
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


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
