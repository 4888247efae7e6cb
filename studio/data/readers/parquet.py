"""Parquet, a small batch at a time, and the typed values that it shares with Hub datasets."""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from ...errors import InputError
from .. import limits
from ..table import Cells, Row, cell_text, texts_in


def cells_of(batch: Any, notes: list[str]) -> Iterator[Cells]:
    """The rows of a record batch or an Arrow table."""
    import pyarrow as pa

    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if _is_media(column):
            if (note := f'The column "{name}" holds data that is not text, and was left out.') not in notes:
                notes.append(note)
        elif pa.types.is_float32(column.type):
            # Widened to 64 bits, 0.1 would be spelt 0.10000000149011612.
            columns[name] = [cell and float(cell) for cell in column.cast(pa.string()).to_pylist()]
        else:
            columns[name] = column.to_pylist(maps_as_pydicts="lossy")
    for values in zip(*columns.values(), strict=True):
        plain = map(_plain, values)
        yield {
            name: cell_text(value) if isinstance(value, int | float) else value
            for name, value in zip(columns, plain, strict=True)
        }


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


def read(stream: BinaryIO, notes: list[str]) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    size = stream.seek(0, 2)
    try:
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        limits.check_columns(len(file.schema_arrow))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_expansion(size, sum(group.total_byte_size for group in groups))
        batches = file.iter_batches(batch_size=32, use_threads=False)
        rows = (cells for batch in batches for cells in cells_of(batch, notes))
        unpacked = 0
        for number, cells in enumerate(rows, 1):
            # The sizes on record count a repeated value once.
            unpacked += sum(map(len, texts_in(cells)))
            limits.check_expansion(size, unpacked)
            yield Row(number, cells)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"The Parquet file is damaged or cut off. Copy it again. ({error})") from None
