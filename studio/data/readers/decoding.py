"""Bytes become text, and text becomes lines of bounded length."""

import io
from collections.abc import Iterator
from typing import BinaryIO, TextIO

import chardet

from .. import limits

_BLOCK = 2**16


class _Text(io.TextIOWrapper):
    def close(self) -> None:
        """The stream belongs to whoever opened it."""


def open_text(stream: BinaryIO, notes: list[str]) -> TextIO | None:
    """None for binary data. A byte that does not decode spoils only its own row."""
    encoding = chardet.detect(
        _evidence(stream),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=["utf-7"],
    )["encoding"]
    stream.seek(0)
    if encoding is None:
        return None
    if not encoding.startswith("utf"):
        notes.append(f"The text was read as {encoding}. If letters look wrong, save the file as UTF-8.")
    return _Text(stream, encoding, errors="surrogateescape")


def _evidence(stream: BinaryIO) -> bytes:
    """ASCII says nothing of the encoding, and a large file may begin with megabytes of it."""
    while block := stream.read(_BLOCK):
        if not block.isascii() or b"\0" in block:
            return block + stream.read(_BLOCK)
    return b""


def lines(text: TextIO) -> Iterator[str]:
    number = 0
    while line := text.readline(limits.MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise limits.row_too_large(number)
        yield line
