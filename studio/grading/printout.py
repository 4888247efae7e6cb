"""What a reward prints goes to the job's log, up to a limit."""

import os
from contextlib import suppress
from threading import Thread
from typing import IO

LOGGED_BYTES = 2**20
SHOWN_CHARACTERS = 10_000
# A character has up to four bytes, and one more shows that there is more.
_KEPT_BYTES = 4 * SHOWN_CHARACTERS + 4


class Printout:
    """Lasts over the restarts of a reward's process."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start = b""
        self._size = 0
        self._reader: Thread | None = None

    @property
    def start(self) -> str:
        return self._start.decode(errors="replace")

    def follow(self, pipe: IO[bytes]) -> None:
        self._reader = Thread(target=self._read, args=(pipe,), daemon=True)
        self._reader.start()

    def finish(self) -> None:
        """Once the process has ended. One that it started may hold the pipe for longer."""
        if self._reader:
            self._reader.join(timeout=2)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while piece := os.read(pipe.fileno(), 2**16):
                self._start += piece[: _KEPT_BYTES - len(self._start)]
                room, self._size = LOGGED_BYTES - self._size, self._size + len(piece)
                if room >= len(piece):
                    _log(piece)
                elif room >= 0:
                    notice = (
                        f"The reward {self._name} has printed {LOGGED_BYTES >> 20} MB. The rest is left out."
                    )
                    _log(piece[:room] + f"\n{notice}\n".encode())


def _log(piece: bytes) -> None:
    # On a full disk the pipe still has to be emptied, or the reward would wait for ever.
    with suppress(OSError):
        os.write(2, piece)
