"""How much the studio reads. Each limit lies well above real use, and docs/data.md states them all."""

from ..errors import InputError

MAX_UPLOAD_BYTES = 10 * 2**30
MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 64
MAX_COLUMNS = 2000
MAX_MESSAGES = 1000
# A compressed file may always grow to the first size, and beyond it by the factor. Text grows 3 to 10 times.
FREE_EXPANSION_BYTES = 256 * 2**20
MAX_EXPANSION = 200
# A workbook's text is held in memory while it is read.
MAX_WORKBOOK_BYTES = 2**30
# So is a JSON object that holds a table by column or by id.
MAX_DOCUMENT_CHARACTERS = 100_000_000
# In a folder or a zip, apart from its images.
MAX_FILES = 10_000
MAX_IMAGES = 200_000
# Of one image, which takes four bytes a pixel while it is read.
MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 100 * 2**20
MAX_ASPECT_RATIO = 200
# Of all the PDFs in a dataset.
MAX_PAGES = 50_000
# These are parsed whole, into many times their size.
MAX_HTML_BYTES = 10 * 2**20
MAX_WORD_MARKUP_BYTES = 100 * 2**20


def check_files(count: int) -> None:
    if count > MAX_FILES:
        raise InputError(
            f"There are over {MAX_FILES:,} files, which is the limit. Give a folder with fewer, or join them."
        )


def check_images(count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"There are over {MAX_IMAGES:,} images, which is the limit. Use a part of them.")


def check_pages(count: int) -> None:
    if count > MAX_PAGES:
        raise InputError(
            f"There are over {MAX_PAGES:,} pages of PDF, which is the limit. Use a part of them."
        )


def check_markup(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{name} is over the limit of {limit >> 20} MB of markup. Split it into several files."
        )


def check_file_size(size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise InputError(f"The data is over the limit of {MAX_UPLOAD_BYTES >> 30} GB. Use a part of it.")


def check_expansion(packed: int, unpacked: int) -> None:
    check_file_size(unpacked)
    if unpacked > max(FREE_EXPANSION_BYTES, packed * MAX_EXPANSION):
        raise InputError(
            f"The file decompresses to over {MAX_EXPANSION} times its size, which is the limit. "
            "If it really holds a dataset, give it as uncompressed JSONL or CSV."
        )


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"The data has over {MAX_COLUMNS:,} columns, which is the limit. "
            "Give each example a row, and every row the same columns."
        )


def row_too_large(number: int) -> InputError:
    return InputError(
        f"Row {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
    )


def row_too_deep(number: int) -> InputError:
    return InputError(
        f"Row {number} is nested more than {MAX_NESTING} levels deep, which is the limit. "
        "Flatten or remove it."
    )
