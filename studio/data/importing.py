"""A file or a Hub dataset becomes a table folder, whole or not at all."""

import gzip
import itertools
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from ..files import atomic_write
from ..protocol.specs import Progress
from . import limits
from .readers import delimited, json_rows, parquet, prose, workbook
from .readers.decoding import open_text
from .readers.hub import HubSplit
from .readers.hub_selection import HubSelection
from .table import Row, Skip, Table, write_table

_FORMATS = "JSON, JSONL, CSV, TSV, XLSX, Parquet, plain text or Markdown"
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`, or download it",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as plain XLSX or as CSV",
    b"\x80\x04\x95": "is a Python pickle, which is never opened. Save it as JSONL",
    b"%PDF-": "is a PDF. Save its text as a .txt or .md file",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Decompress it first",
    b"\xfd7zXZ": "is compressed with xz. Decompress it first",
    b"BZh91AY": "is compressed with bzip2. Decompress it first",
}


def no_progress(stage: str, done: int, total: int) -> None:
    pass


def import_file(file: Path, table: Path, progress: Progress = no_progress) -> Table:
    if not file.is_file():
        raise InputError(f"{file} is {'not a file' if file.exists() else 'not there'}. Check the path.")
    notes: list[str] = []
    with new_folder(table) as folder, _open_rows(file, folder, notes, progress) as (format, rows):
        return write_table(folder, rows, format, notes)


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
            return _hub_files(source, folder, notes, progress)
        return _reporting(source.rows(notes), lambda done: progress("Downloading", done, source.row_count))

    with new_folder(table) as folder:
        return write_table(folder, selection.rows(read, notes), "Hub", notes)


def _hub_files(source: HubSplit, folder: Path, notes: list[str], progress: Progress) -> Iterator[Row | Skip]:
    numbers = itertools.count(1)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for file in source.download(Path(scratch), progress):
            with _open_rows(file, folder, notes, progress) as (_, rows):
                for item, number in zip(rows, numbers, strict=False):
                    yield Row(number, item.cells) if isinstance(item, Row) else Skip(number, item.reason)


@contextmanager
def _open_rows(
    file: Path, scratch: Path, notes: list[str], progress: Progress
) -> Iterator[tuple[str, Iterator[Row | Skip]]]:
    """The file's format, and its rows."""
    limits.check_file_size(file.stat().st_size)
    with _open_unpacked(file, scratch, progress) as stream:
        size = stream.seek(0, 2)
        stream.seek(0)
        format, rows = _read(stream, Path(re.sub(r"(?i)\.gz(ip)?$", "", file.name)), notes)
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


@contextmanager
def _open_unpacked(file: Path, scratch: Path, progress: Progress) -> Iterator[BinaryIO]:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    with stream:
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
                raise InputError(f"{file.name} is a damaged or cut-off gzip file. Copy it again.") from None
            yield unpacked


def _read(stream: BinaryIO, name: Path, notes: list[str]) -> tuple[str, Iterator[Row | Skip]]:
    start, suffix = stream.read(64), name.suffix.lower()
    stream.seek(0)
    for signature, problem in _NOT_DATA.items():
        if start.startswith(signature):
            raise InputError(f"{name} {problem}.")
    if start.startswith(b"PAR1\x15"):
        return "Parquet", parquet.read(stream, notes)
    if start.startswith(b"PK\x03\x04"):
        return "XLSX", workbook.read(stream, notes)
    if (text := open_text(stream, notes)) is None:
        raise InputError(f"{name} holds binary data, not text. Give {_FORMATS}.")
    opening = text.read(2**20).lstrip()
    text.seek(0)
    if not opening and not start.strip():
        raise InputError(f"{name} is empty. Check that it was saved or downloaded in full.")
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
        return "Text", prose.read(text, markdown=False)
    raise InputError(f"{name} is in a format that is not read. Give {_FORMATS}, with its usual suffix.")
