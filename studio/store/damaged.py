"""Reads around the damaged pages of an SQLite file, which it never writes to."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

Values = tuple[Any, ...]
_DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError)


class DamagedDatabase:
    def __init__(self, file: Path) -> None:
        self._connection = sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, isolation_level=None)
        with suppress(*_DAMAGE):
            # Without the first, a file that is cut short cannot be read at all.
            self._connection.executescript("PRAGMA writable_schema=ON; PRAGMA cell_size_check=ON; BEGIN")

    def close(self) -> None:
        self._connection.close()

    def scan(self, query: str, *values: Any) -> tuple[list[Values], bool]:
        """The rows up to the first damage, and whether those are all."""
        rows = []
        try:
            for row in self._connection.execute(query, values):
                rows.append(row)
        except _DAMAGE:
            return rows, False
        return rows, True

    def keys(self, table: str) -> tuple[list[str], list[Values], bool]:
        """The columns that find a row, their values in each row that is found, and whether those are all.

        A table and its index are on different pages, and each can be walked from either end.
        """
        primary = self.scan("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", table)[0]
        names = [f'"{name}"' for (name,) in primary]
        has_rowid = self.scan(f'SELECT rowid FROM "{table}" LIMIT 0')[1]
        key = ["rowid"] if has_rowid else names
        found: dict[Values, None] = {}
        for order in (key, names):
            for direction in ("ASC", "DESC"):
                by = ", ".join(f"{name} {direction}" for name in order)
                keys, are_all = self.scan(f'SELECT {", ".join(key)} FROM "{table}" ORDER BY {by}')
                found |= dict.fromkeys(keys)
                if are_all:
                    return key, list(found), True
        return key, list(found), False

    def rows(self, table: str, columns: str = "*") -> Iterator[Values | None]:
        """None stands for a row that is lost, or for an unknown number of them."""
        key, keys, are_all = self.keys(table)
        for values in keys:
            yield self.row(table, columns, key, values)
        if not are_all:
            yield None

    def row(self, table: str, columns: str, key: Sequence[str], values: Values) -> Values | None:
        where = " AND ".join(f"{name} = ?" for name in key)
        return next(iter(self.scan(f'SELECT {columns} FROM "{table}" WHERE {where}', *values)[0]), None)
