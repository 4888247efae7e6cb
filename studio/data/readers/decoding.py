"""Bytes become text, and text becomes lines of bounded length."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO, TextIO, cast

import chardet

from .. import limits

_BLOCK = 2**16
# These show in the bytes, or in a byte order mark. Any other encoding is a guess.
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
# `surrogateescape` takes no byte under 128, such as half of a wide character.
_BREAKING = "tuneloft.broken_character"
codecs.register_error(_BREAKING, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


class _Text(io.TextIOWrapper):
    def close(self) -> None:
        """The stream belongs to whoever opened it."""


def open_text(stream: BinaryIO, notes: list[str]) -> TextIO | None:
    """None for binary data. A byte that does not decode spoils only its own row."""
    evidence = _evidence(stream)
    encoding = chardet.detect(
        evidence,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=["utf-7"],
    )["encoding"]
    stream.seek(0)
    if encoding is None:
        return None
    if encoding not in _CERTAIN:
        words = (
            word for word in re.findall(r"\S+", evidence.decode(encoding, "replace")) if not word.isascii()
        )
        shown = " ".join(word[:30] for word in islice(words, 4))
        notes.append(
            f"The text was read as {encoding}{shown and f', as in “{shown}”'}. "
            "If letters look wrong, save the file as UTF-8."
        )
    return _Text(stream, encoding, errors=_BREAKING)


def _evidence(stream: BinaryIO) -> bytes:
    """ASCII says nothing of the encoding, and a large file may begin with megabytes of it."""
    end = _end_of_content(stream)
    stream.seek(0)
    while block := stream.read(min(_BLOCK, end - stream.tell())):
        if not block.isascii() or b"\0" in block:
            return block + stream.read(min(_BLOCK, end - stream.tell()))
    return b""


def _end_of_content(stream: BinaryIO) -> int:
    """Nor do the zero bytes that a crash leaves at the end. A wide character has up to three of its own."""
    size = stream.seek(0, 2)
    for start in reversed(range(0, size, _BLOCK)):
        stream.seek(start)
        if content := stream.read(_BLOCK).rstrip(b"\0"):
            return start + len(content) if size - start - len(content) > 3 else size
    return size


def lines(text: TextIO) -> Iterator[str]:
    number = 0
    while line := text.readline(limits.MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > limits.MAX_ROW_CHARACTERS:
            raise limits.row_too_large(number)
        yield line
