"""Typed values from Arrow, which Parquet files and Hub datasets share, as the cells of a row."""

import math
from collections.abc import Iterator
from typing import Any

from ..table import Cells, cell_text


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
