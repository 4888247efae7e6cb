"""A file, a folder or a Hub dataset becomes a table folder, whole or not at all."""

import gzip
import itertools
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from ..files import as_text, atomic_write
from ..protocol.specs import Progress
from . import joining, limits
from .images.catalog import ImageWriter
from .images.references import IMAGE_FILE
from .passages import DOCUMENTS, Block, passages, prose_blocks
from .readers import (
    delimited,
    folders,
    json_rows,
    local_images,
    parquet,
    pdf,
    prose,
    web_page,
    word,
    workbook,
)
from .readers.decoding import open_text
from .readers.hub import HubSplit
from .readers.hub_selection import HubSelection
from .table import Row, Skip, Table, write_table

_FORMATS = "JSON, JSONL, CSV, TSV, XLSX, Parquet, PDF, DOCX, HTML, plain text or Markdown"
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`, or download it",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as plain XLSX, CSV or DOCX",
    b"\x80\x04\x95": "is a Python pickle, which is never opened. Save it as JSONL",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Decompress it first",
    b"\xfd7zXZ": "is compressed with xz. Decompress it first",
    b"BZh91AY": "is compressed with bzip2. Decompress it first",
}
# One with entries, and an empty one.
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_OFFICE_PART = "[Content_Types].xml"


def no_progress(stage: str, done: int, total: int) -> None:
    pass


def import_file(file: Path, table: Path, progress: Progress = no_progress, is_local: bool = False) -> Table:
    """`file` may be a folder or a zip. One that `is_local`, and no upload, may name images beside it."""
    if not (file.is_file() or file.is_dir()):
        raise InputError(f"{file} is {'not a file' if file.exists() else 'not there'}. Check the path.")
    notes: list[str] = []
    with new_folder(table) as folder, ExitStack() as stack:
        images = ImageWriter(folder)
        if (members := (is_local and with_its_images(file)) or _members(file, stack)) is None:
            format, rows = stack.enter_context(_open_rows(file, folder, notes, progress, images))
        else:
            # Beside the table, and named like it, so that what a killed import leaves is found.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(".partial", folder.name, table.parent))
            name = as_text(file.resolve().name)
            read = partial(_import_member, images)
            format, rows = joining.join(members, name, Path(scratch), read, notes, progress, images)
        return write_table(folder, rows, format, notes, images)


def with_its_images(file: Path) -> list[folders.Member]:
    """A table of this machine, and the images in or beneath its folder that it names. Empty if none."""
    if not local_images.may_name_images(file):
        return []
    try:
        with (
            tempfile.TemporaryDirectory(prefix="tuneloft-") as scratch,
            _open_rows(file, Path(scratch), [], no_progress, None) as (_, rows),
        ):
            return local_images.members(file, (row for row in rows if isinstance(row, Row)))
    except InputError:
        # The import says what is wrong with it.
        return []


def _members(file: Path, stack: ExitStack) -> list[folders.Member] | None:
    """None for a single file. Workbooks and Word files are zips too."""
    if file.is_dir():
        return folders.in_folder(file)
    stream = stack.enter_context(_open(file))
    if not stream.read(4).startswith(_ZIP) or _office_format(stream, as_text(file.name)):
        return None
    return stack.enter_context(folders.in_zip(stream, as_text(file.name)))


def _import_member(images: ImageWriter, file: Path, name: str, table: Path) -> None:
    notes: list[str] = []
    table.mkdir()
    with _open_rows(file, table, notes, no_progress, images, name) as (format, rows):
        if format in ("Markdown", "Text"):
            blocks = prose_blocks((row for row in rows if isinstance(row, Row)), format == "Markdown")
            format, rows = _document(blocks, name)
        write_table(table, rows, format, notes)


def import_hub(
    hub_id: str,
    config: str | None,
    split: str | None,
    table: Path,
    progress: Progress = no_progress,
    revision: str | None = None,
) -> Table:
    progress(f"Looking up {hub_id}", 0, 0)
    selection, notes = HubSelection(hub_id, config, split, revision), list[str]()

    def read(source: HubSplit) -> Iterator[Row | Skip]:
        notes.append(source.description)
        if source.is_text:
            return _hub_files(source, folder, notes, progress, images)
        rows = source.rows(notes, images)
        return _reporting(rows, lambda done: progress("Downloading", done, source.row_count))

    with new_folder(table) as folder:
        images = ImageWriter(folder)
        return write_table(folder, selection.rows(read, notes), "Hub", notes, images)


def _hub_files(
    source: HubSplit, folder: Path, notes: list[str], progress: Progress, images: ImageWriter
) -> Iterator[Row | Skip]:
    numbers = itertools.count(1)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for file in source.download(Path(scratch), progress):
            with _open_rows(file, folder, notes, progress, images) as (_, rows):
                for item, number in zip(rows, numbers, strict=False):
                    yield Row(number, item.cells) if isinstance(item, Row) else Skip(number, item.reason)


@contextmanager
def _open_rows(
    file: Path,
    scratch: Path,
    notes: list[str],
    progress: Progress,
    images: ImageWriter | None,
    name: str | None = None,
) -> Iterator[tuple[str, Iterator[Row | Skip]]]:
    """The file's format, and its rows."""
    limits.check_file_size(file.stat().st_size)
    name = name or as_text(file.name)
    with _open_unpacked(file, name, scratch, progress) as stream:
        size = stream.seek(0, 2)
        stream.seek(0)
        format, rows = _read(stream, Path(re.sub(r"(?i)\.gz(ip)?$", "", name)), notes, progress, images)
        if format == DOCUMENTS:
            yield format, rows
            return
        yield format, _reporting(rows, lambda _: progress("Reading rows", stream.tell(), size))


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that takes the name `path` once it is filled. An equal one made meanwhile stays."""
    with atomic_write(path, _same_summaries) as folder:
        folder.mkdir(parents=True)
        yield folder


def _same_summaries(ours: Path, theirs: Path) -> bool:
    twins = ((file, theirs / file.name) for file in ours.glob("*.json"))
    return all(twin.is_file() and twin.read_bytes() == file.read_bytes() for file, twin in twins)


def _reporting(rows: Iterator[Row | Skip], report: Callable[[int], None]) -> Iterator[Row | Skip]:
    for count, row in enumerate(rows):
        if count % 100 == 0:
            report(count)
        yield row


def _open(file: Path) -> BufferedReader:
    try:
        return file.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None


@contextmanager
def _open_unpacked(file: Path, name: str, scratch: Path, progress: Progress) -> Iterator[BinaryIO]:
    with _open(file) as stream:
        if not stream.peek(2).startswith(b"\x1f\x8b"):
            yield stream
            return
        size = file.stat().st_size
        with tempfile.TemporaryFile(dir=scratch) as unpacked, gzip.open(stream) as packed:
            try:
                while block := packed.read(2**20):
                    limits.check_expansion(stream.tell(), unpacked.tell() + len(block))
                    unpacked.write(block)
                    progress("Decompressing", stream.tell(), size)
            except (gzip.BadGzipFile, EOFError, zlib.error):
                raise InputError(f"{name} is a damaged or cut-off gzip file. Copy it again.") from None
            yield unpacked


def _office_format(stream: BinaryIO, name: str) -> str | None:
    """None for a zip of files."""
    with folders.open_zip(stream, name) as archive:
        parts, comment = set(archive.namelist()), archive.comment
    # People have folders called "word" too.
    if comment == folders.PACKED_MARK or (name.lower().endswith(".zip") and _OFFICE_PART not in parts):
        return None
    for folder, format in (("xl/", "XLSX"), ("word/", "DOCX")):
        if any(part.startswith(folder) and part.endswith((".xml", ".bin")) for part in parts):
            return format
    if {_OFFICE_PART, "mimetype"}.isdisjoint(parts):
        return None
    raise InputError(
        f"{name} is an office file or a book of a kind that is not read. Save it as PDF or XLSX."
    )


def _document(blocks: Iterator[Block], name: str) -> tuple[str, Iterator[Row | Skip]]:
    rows = passages(blocks, name)
    if (first := next(rows, None)) is None:
        raise InputError(f"{name} has no text. If it holds only pictures, run OCR on them first.")
    return DOCUMENTS, itertools.chain([first], rows)


def _read(
    stream: BinaryIO, name: Path, notes: list[str], progress: Progress, images: ImageWriter | None
) -> tuple[str, Iterator[Row | Skip]]:
    start, suffix = stream.read(64), name.suffix.lower()
    stream.seek(0)
    for signature, problem in _NOT_DATA.items():
        if start.startswith(signature):
            raise InputError(f"{name} {problem}.")
    if start.startswith(b"PAR1\x15"):
        return "Parquet", parquet.read(stream, notes, images)
    if start.startswith(_ZIP):
        if (format := _office_format(stream, str(name))) is None:
            raise InputError(f"{name} is a zip inside another file. Unpack it, or add it by itself.")
        if format == "XLSX":
            return format, workbook.read(stream, notes)
        return _document(word.read(stream, str(name), notes), str(name))
    if start.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in stream.read(1024)):
        return _document(pdf.read(stream, str(name), notes, partial(progress, "Reading pages")), str(name))
    if suffix in (".pdf", ".docx") and start:
        raise InputError(f"{name} is damaged, or is no {suffix[1:].upper()} file. Copy or save it again.")
    if IMAGE_FILE.search(name.name):
        raise InputError(
            f"{name} is one image. Give a folder or a zip of them, with a folder for each label, or with a "
            "CSV that names each image beside its answer."
        )
    if (text := open_text(stream, notes)) is None:
        raise InputError(f"{name} holds binary data, not text. Give {_FORMATS}.")
    opening = text.read(2**20).lstrip()
    text.seek(0)
    if not opening and not start.strip():
        raise InputError(f"{name} is empty. Check that it was saved or downloaded in full.")
    if suffix in (".html", ".htm", ".xhtml"):
        return _document(web_page.read(text, str(name)), str(name))
    if re.match(r"<!doctype html|<html", opening, re.IGNORECASE) and suffix not in (".txt", ".md"):
        raise InputError(f"{name} is a web page, not the data. Download the raw file.")
    if suffix in (".parquet", ".xlsx"):
        raise InputError(f"{name} holds text, not {suffix[1:]} data. Give it the suffix of its real format.")
    if suffix in (".md", ".markdown"):
        return "Markdown", prose.read(text, markdown=True)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', opening):
        return "JSON", json_rows.read(text, notes)
    if suffix in (".csv", ".tsv", ".tab") or delimited.has_known_header(text):
        return "CSV", delimited.read(text, "\t" if suffix != ".csv" else ",", notes)
    if suffix in (".txt", ".text", ""):
        if prose.is_list_of_prompts(opening):
            notes.append("Its lines are questions or requests, so each was read as a prompt.")
            return "Prompts", prose.read_prompts(text)
        return "Text", prose.read(text, markdown=False)
    raise InputError(f"{name} is in a format that is not read. Give {_FORMATS}, with its usual suffix.")
