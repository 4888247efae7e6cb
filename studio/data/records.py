"""Numbered JSON records on disk. Any page or number is found without reading the rest."""

import heapq
import json
import struct
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

# A record's number, and where its line starts.
_ENTRY = struct.Struct("<qq")
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class RecordWriter(ExitStack):
    """Writes STEM.jsonl and STEM.index. Numbers must rise."""

    def __init__(self, stem: Path) -> None:
        super().__init__()
        stem.parent.mkdir(parents=True, exist_ok=True)
        self._lines = self.enter_context(stem.with_suffix(".jsonl").open("wb"))
        self._index = self.enter_context(stem.with_suffix(".index").open("wb"))
        self.count = 0
        self.size = 0

    def add(self, number: int, record: Any) -> None:
        self.add_encoded(number, to_json(record).encode())

    def add_encoded(self, number: int, line: bytes) -> None:
        self._index.write(_ENTRY.pack(number, self.size))
        self.size += self._lines.write(line + b"\n")
        self.count += 1


class Records:
    def __init__(self, stem: Path) -> None:
        self._lines = stem.with_suffix(".jsonl")
        self._index = stem.with_suffix(".index")

    def __len__(self) -> int:
        return self._index.stat().st_size // _ENTRY.size if self._index.exists() else 0

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return ((number, json.loads(line)) for number, line in self.lines())

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each record's number and JSON, from a position on."""
        if not 0 <= start < len(self):
            return
        with self._index.open("rb") as index, self._lines.open("rb") as lines:
            index.seek(start * _ENTRY.size)
            while entry := index.read(_ENTRY.size):
                number, offset = _ENTRY.unpack(entry)
                lines.seek(offset)
                yield number, lines.readline()

    def page(self, offset: int, limit: int) -> list[tuple[int, Any]]:
        return [(number, json.loads(line)) for number, line in islice(self.lines(offset), max(limit, 0))]

    def find(self, number: int) -> Any:
        """The record with that number, or None."""
        found = self.page(self.position(number), 1)
        return found[0][1] if found and found[0][0] == number else None

    def position(self, number: int) -> int:
        """How many records come before that number."""
        if not len(self):
            return 0
        with self._index.open("rb") as index:

            def number_at(position: int) -> int:
                index.seek(position * _ENTRY.size)
                return int(_ENTRY.unpack(index.read(_ENTRY.size))[0])

            return bisect_left(range(len(self)), number, key=number_at)

    def numbers(self) -> Iterator[int]:
        if len(self):
            with self._index.open("rb") as index:
                while block := index.read(4096 * _ENTRY.size):
                    yield from (number for number, _ in _ENTRY.iter_unpack(block))

    def last_number(self) -> int:
        return next((number for number, _ in self.lines(len(self) - 1)), 0)


class ChangedRecords:
    """Records with changes laid over them: for a number, its new line, or None to leave it out."""

    def __init__(self, records: Records, changes: Mapping[int, bytes | None]) -> None:
        self._records, self._changes = records, changes
        self._new = sorted((number, line) for number, line in changes.items() if line)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return ((number, json.loads(line)) for number, line in self.lines())

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        kept = (number for number in self._records.numbers() if number not in self._changes)
        numbers = heapq.merge(kept, (number for number, _ in self._new))
        if start < 0 or (first := next(islice(numbers, start, None), None)) is None:
            return iter(())
        old = self._records.lines(self._records.position(first))
        return heapq.merge(
            (record for record in old if record[0] not in self._changes),
            (record for record in self._new if record[0] >= first),
        )

    def page(self, offset: int, limit: int) -> list[tuple[int, Any]]:
        return [(number, json.loads(line)) for number, line in islice(self.lines(offset), max(limit, 0))]

    def find(self, number: int) -> Any:
        if number in self._changes:
            return json.loads(self._changes[number] or "null")
        return self._records.find(number)
