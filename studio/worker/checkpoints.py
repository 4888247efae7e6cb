"""Checkpoint folders. One gets its name only when it is whole, so a half-written one is never resumed."""

import os
import shutil
from pathlib import Path

from ..planning.costs import KEPT_CHECKPOINTS


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.unfinished = folder / "unfinished"
        shutil.rmtree(self.unfinished, ignore_errors=True)

    def steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self._folder.glob("step-*"))

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def publish(self, written: Path, step: int) -> None:
        move_into_place(written, self.path(step))
        for old in self.steps()[:-KEPT_CHECKPOINTS]:
            shutil.rmtree(self.path(old))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def move_into_place(written: Path, target: Path) -> None:
    # Without this, a power cut could leave the new name on files that never reached the disk.
    for path in written.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    shutil.rmtree(target, ignore_errors=True)
    written.rename(target)
