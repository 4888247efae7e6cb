"""Room set aside on the database's disk, so that a full disk can still be looked at and cleared up."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 16 * 2**20
# Given up a little at a time, since whatever filled the disk may still be writing.
STEP_BYTES = 2 * 2**20
FULL_BELOW_BYTES = 2**20


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "reserve"

    def top_up(self) -> None:
        held = self._held()
        if held >= RESERVE_BYTES or self._room_beside(self._folder) < 2 * STEP_BYTES:
            return
        with suppress(OSError), self._file.open("ab") as file:
            try:
                # Asking for more finds a quota, which free space does not show.
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES + STEP_BYTES)
                held = RESERVE_BYTES
            finally:
                file.truncate(held)

    def spend(self) -> None:
        with suppress(OSError):
            os.truncate(self._file, max(0, self._held() - STEP_BYTES))

    def make_room(self) -> None:
        """For a small write, if the disk has none."""
        if shutil.disk_usage(self._folder).free < FULL_BELOW_BYTES:
            self.spend()

    def is_full(self, place: Path) -> bool:
        """Whether that folder's disk has no room but what the reserve gave up."""
        return self._room_beside(place) < FULL_BELOW_BYTES

    def _room_beside(self, place: Path) -> int:
        shares_our_disk = place.stat().st_dev == self._folder.stat().st_dev
        owed = max(0, RESERVE_BYTES - self._held()) if shares_our_disk else 0
        return shutil.disk_usage(place).free - owed

    def _held(self) -> int:
        try:
            return self._file.stat().st_size
        except FileNotFoundError:
            return 0
