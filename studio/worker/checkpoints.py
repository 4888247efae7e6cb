"""Checkpoint folders. One gets its name only when it is whole, so a half-written one is never resumed."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from ..job_folder import JobFolder
from ..planning.costs import KEPT_CHECKPOINTS
from . import ranks

# Needed only to train on from a checkpoint, and most of its size.
TRAINING_STATE = ("*.pt", "*.pth", "trainer_state.json", "trainable.safetensors")


class Best(BaseModel):
    step: int
    loss: float


class Checkpoints:
    def __init__(self, job: JobFolder, keep: int) -> None:
        """`keep` is how many outlast the run."""
        self._folder, self._keep = job.checkpoints, keep
        self.steps, self.path = job.kept_steps, job.checkpoint
        self.unfinished = self._folder / "unfinished"
        if ranks.is_first():
            shutil.rmtree(self.unfinished, ignore_errors=True)

    def publish(self, written: Path, step: int) -> None:
        move_into_place(written, self.path(step))
        for old in self.steps()[: -max(KEPT_CHECKPOINTS, self._keep)] if ranks.is_first() else []:
            shutil.rmtree(self.path(old))

    def best(self) -> Best | None:
        found = (
            Best.model_validate_json(path.read_bytes()) for path in self._folder.glob("best-*/best.json")
        )
        return ranks.gather(
            min(found, key=lambda best: best.loss, default=None) if ranks.is_first() else None
        )[0]

    def best_path(self, best: Best) -> Path:
        return self._folder / f"best-{best.step}"

    def offer_best(self, offered: Best, save_weights: Callable[[Path], None]) -> Best:
        """Returns the best so far. Its weights are kept apart from the checkpoints, which come and go."""
        if (before := self.best()) and before.loss <= offered.loss:
            return before
        written = self.unfinished / "best"
        written.mkdir(parents=True, exist_ok=True)
        save_weights(written)
        if ranks.is_first():
            (written / "best.json").write_text(offered.model_dump_json(), encoding="utf-8")
        move_into_place(written, self.best_path(offered))
        if before and before.step != offered.step and ranks.is_first():
            shutil.rmtree(self.best_path(before))
        return offered

    def tidy(self) -> None:
        """Once the result is safe."""
        kept = [self.path(step) for step in self.steps()[::-1][: self._keep]]
        for path in set(self._folder.glob("*")).difference(kept) if kept else [self._folder]:
            shutil.rmtree(path, ignore_errors=True)
        for file in [file for path in kept for pattern in TRAINING_STATE for file in path.glob(pattern)]:
            file.unlink()


def move_into_place(written: Path, target: Path) -> None:
    """Every rank calls this, once it has written its part."""
    ranks.gather(None)
    if ranks.is_first():
        # Without this, a power cut could leave the new name on files that never reached the disk.
        for path in filter(Path.is_file, written.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(target, ignore_errors=True)
        written.rename(target)
    ranks.gather(None)
