"""Parquet, a small batch at a time, and the typed values that it shares with Hub datasets."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from ...errors import InputError
from .. import limits
from ..images.catalog import ImageWriter
from ..images.references import IMAGE_KEY
from ..table import Cells, Row, cell_text, texts_in

_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)


class ArrowCells:
    """Makes cells of record batches, and stores the images in them."""

    def __init__(
        self,
        notes: list[str],
        images: ImageWriter | None = None,
        features: dict[str, Any] | None = None,
        read_file: Callable[[str], bytes | None] = lambda path: None,
    ) -> None:
        """`features` are the columns as `datasets` describes them."""
        self._notes, self._images, self._read_file = notes, images, read_file
        self._features = features or {}
        self._image_columns = {name for name, kind in self._features.items() if '"Image"' in json.dumps(kind)}
        self._decided: set[str] = set()

    @property
    def has_images(self) -> bool:
        return bool(self._image_columns)

    def of(self, batch: Any) -> Iterator[Cells]:
        """The rows of a record batch or an Arrow table."""
        import pyarrow as pa

        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if self._images and self._holds_images(name, column):
                columns[name] = [self._stored(cell, self._images) for cell in column.to_pylist()]
            elif _is_media(column):
                note = f'The column "{name}" holds data that is not text, and was left out.'
                self._notes += [note] * (note not in self._notes)
            elif pa.types.is_float32(column.type):
                # Widened to 64 bits, 0.1 would be spelt 0.10000000149011612.
                columns[name] = [cell and float(cell) for cell in column.cast(pa.string()).to_pylist()]
            else:
                columns[name] = column.to_pylist(maps_as_pydicts="lossy")
        for name in columns if self.has_images else ():
            # What an image shows is answered by its class's name, and not by its number.
            if isinstance(kind := self._features.get(name), dict) and kind.get("_type") == "ClassLabel":
                columns[name] = list(map(dict(enumerate(kind["names"])).get, columns[name]))
        for values in zip(*columns.values(), strict=True):
            plain = map(_plain, values)
            yield {
                name: cell_text(value) if isinstance(value, int | float) else value
                for name, value in zip(columns, plain, strict=True)
            }

    def _holds_images(self, name: str, column: Any) -> bool:
        """By the first bytes in it, where nothing says so."""
        if name in self._image_columns or name in self._decided or "binary" not in str(column.type):
            return name in self._image_columns
        if found := list(_bytes_in(column.to_pylist())):
            (self._image_columns if any(map(_IMAGE_START.match, found)) else self._decided).add(name)
        return name in self._image_columns or (not found and bool(IMAGE_KEY.fullmatch(name)))

    def _stored(self, value: Any, images: ImageWriter) -> Any:
        if isinstance(value, list):
            return [self._stored(item, images) for item in value]
        if isinstance(value, dict) and "bytes" in value and value.keys() <= {"bytes", "path"}:
            path = value.get("path")
            value = value["bytes"] or (path and self._read_file(path)) or path
        if isinstance(value, dict):
            return {key: self._stored(item, images) for key, item in value.items()}
        return images.add(value) if isinstance(value, bytes) else value


def cells_of(batch: Any, notes: list[str]) -> Iterator[Cells]:
    """The text of one batch."""
    return ArrowCells(notes).of(batch)


def _bytes_in(value: Any) -> Iterator[bytes]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _bytes_in(item)
    elif isinstance(value, bytes):
        yield value


def _features_of(schema: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _is_media(column: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        # Some writers store text as bytes.
        try:
            column.cast(pa.large_string())
        except pa.ArrowInvalid:
            return True
    return bool(pa.types.is_struct(column.type) and "bytes" in column.type.names)


def _plain(value: Any) -> Any:
    if isinstance(value, str | int) or value is None:
        return value
    if isinstance(value, dict):
        # Arrow gives every object the keys of all the others, as nulls: each call, every tool's arguments.
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return str(value)


def read(stream: BinaryIO, notes: list[str], images: ImageWriter | None = None) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    size = stream.seek(0, 2)
    try:
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        limits.check_columns(len(file.schema_arrow))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_expansion(size, sum(group.total_byte_size for group in groups))
        batches = file.iter_batches(batch_size=32, use_threads=False)
        reader = ArrowCells(notes, images, _features_of(file.schema_arrow))
        rows = (cells for batch in batches for cells in reader.of(batch))
        unpacked = 0
        for number, cells in enumerate(rows, 1):
            # The sizes on record count a repeated value once.
            unpacked += sum(map(len, texts_in(cells)))
            limits.check_expansion(size, unpacked)
            yield Row(number, cells)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"The Parquet file is damaged or cut off. Copy it again. ({error})") from None
