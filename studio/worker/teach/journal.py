"""Every reply and score that a generation has had, written as it arrives so that none is asked for twice."""

import threading
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ...openai_client import EndpointReply

# A prompt's or a passage's number in the source, and which of its samples.
Key = tuple[int, int]


class JournalEntry(BaseModel):
    row: int
    sample: int
    reply: EndpointReply
    # By the clock.
    asked_at: float
    seconds: float
    # The graders' sum, in a later line.
    score: float | None = None


class Journal:
    """Only each entry's place in the file is held in memory. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("a+b"), threading.Lock()
        self._places: dict[Key, int] = {}
        self._file.seek(0)
        place = 0
        for line in self._file:
            # A kill may have left half a line.
            with suppress(ValidationError):
                entry = JournalEntry.model_validate_json(line)
                self._places[entry.row, entry.sample] = place
            place += len(line)
        self.earlier = frozenset(self._places)

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def add(self, entry: JournalEntry) -> None:
        """Of two replies to one request, the first is kept."""
        key = entry.row, entry.sample
        with self._lock:
            if key not in self._places or entry.score is not None:
                place = self._file.seek(0, 2) + 1
                self._file.write(b"\n" + entry.model_dump_json().encode() + b"\n")
                self._file.flush()
                self._places[key] = place

    def get(self, key: Key) -> JournalEntry:
        with self._lock:
            self._file.seek(self._places[key])
            return JournalEntry.model_validate_json(self._file.readline())

    def close(self) -> None:
        with self._lock:
            self._file.close()
