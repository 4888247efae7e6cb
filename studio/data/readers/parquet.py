"""Parquet, a small batch at a time."""

from collections.abc import Iterator
from typing import BinaryIO

from ...errors import InputError
from .. import limits
from ..table import Row, texts_in
from .arrow_values import cells_of


def read(stream: BinaryIO, notes: list[str]) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    size = stream.seek(0, 2)
    try:
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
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
