"""Who dispatches: one process at a time, and a server rather than a command for as long as it is awake."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import BaseFileLock, FileLock, Timeout

from ..home import Home
from ..store.suspension import suspended_holder

BEAT_SECONDS = 1
ASLEEP_AFTER_SECONDS = 5


class Turns:
    def __init__(self, home: Home, is_server: bool) -> None:
        self._is_server = is_server
        self._turn_file, self._lead_file = home.root / "dispatcher.lock", home.root / "server.lock"
        self._turn = FileLock(self._turn_file, thread_local=False)
        self._lead = FileLock(self._lead_file, thread_local=False)
        self._beat_file = home.root / "server.beat"
        self._beaten_at = self._searched_at = -float("inf")
        self._holder: str | None = None
        # For the user, while another process is asleep with a lock.
        self.obstacle: str | None = None

    def is_wanted(self) -> bool:
        """False while another process is the server, and awake."""
        self.obstacle = None
        if self._lead.is_locked or _take(self._lead):
            if self._is_server:
                self._beat()
            else:
                self._lead.release()
            return True
        if not self._server_is_asleep():
            return False
        if holder := self._suspended_holder():
            self.obstacle = f"{holder} Until then, the studio's pages do not answer."
        return True

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """False if another process is in the middle of its own."""
        if not _take(self._turn):
            if holder := suspended_holder(self._turn_file):
                self.obstacle = f"{holder} Until then, no job is started or followed."
            yield False
            return
        try:
            yield True
        finally:
            self._turn.release()

    def leave(self) -> None:
        self._lead.release(force=True)

    def _beat(self) -> None:
        if time.monotonic() - self._beaten_at > BEAT_SECONDS:
            self._beaten_at = time.monotonic()
            with suppress(OSError):
                self._beat_file.touch()

    def _server_is_asleep(self) -> bool:
        """The beat also tells of one that is frozen in a container, or stuck."""
        with suppress(FileNotFoundError):
            if time.time() - self._beat_file.stat().st_mtime > ASLEEP_AFTER_SECONDS:
                return True
        return False

    def _suspended_holder(self) -> str | None:
        if time.monotonic() - self._searched_at > BEAT_SECONDS:
            self._searched_at, self._holder = time.monotonic(), suspended_holder(self._lead_file)
        return self._holder


def _take(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True
