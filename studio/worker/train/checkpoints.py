"""Checkpoint folders. One gets its name only when it is whole, and is checked again before it is resumed."""

import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from ...files import remove, rename_whole
from ...planning.costs import KEPT_CHECKPOINTS
from ...protocol import seals
from ...protocol.job_folder import JobFolder
from ..distributed import ranks
from ..reporting import announce, warn

# Needed only to train on from a checkpoint, and most of its size.
TRAINING_STATE = ("*.pt", "*.pth", "trainer_state.json", "trainable.safetensors", seals.FILE_NAME)
# What a folder from before there were seals must hold. The trainer would go on without some of these.
IN_A_CHECKPOINT = (
    "*.safetensors",
    "tuneloft.json",
    "trainer_state.json",
    "optimizer*",
    "scheduler.pt",
    "rng_state*.pth",
)
IN_THE_BEST = ("*.safetensors", "best.json")


class Best(BaseModel):
    step: int
    loss: float


class Checkpoints:
    def __init__(self, job: JobFolder, keep: int) -> None:
        """`keep` is how many outlast the run."""
        self._job, self._folder, self._keep = job, job.checkpoints, keep
        self.steps, self.path = job.kept_steps, job.checkpoint
        self.unfinished = self._folder / "unfinished"
        # Damaged ones wait here until there is a new checkpoint, in case somebody wants to look.
        self._damaged = self._folder / "damaged"
        if ranks.is_first():
            shutil.rmtree(self.unfinished, ignore_errors=True)

    def go_back_to_whole(self) -> int:
        """The step of the newest checkpoint that is as it was written, or 0. Later ones are set aside."""
        return ranks.gather(self._newest_whole() if ranks.is_first() else 0)[0]

    def _newest_whole(self) -> int:
        if self.steps():
            announce(self._job, "Checking the checkpoint")
        whole, problems = 0, {}
        for step in reversed(self.steps()):
            if not (damage := seals.damage(self.path(step), IN_A_CHECKPOINT)):
                whole = step
                break
            problems[self.path(step)] = f"The checkpoint of step {step:,} is damaged: {damage}."
        if problems:
            where = f"the checkpoint of step {whole:,}" if whole else "its first step"
            self._set_aside(list(problems), f"{' '.join(problems.values())} The run goes back to {where}.")
        for step in self._job.steps_named("best"):
            if damage := seals.damage(best := self._folder / f"best-{step}", IN_THE_BEST):
                self._set_aside(
                    [best],
                    f"The weights of the best step so far, {step:,}, are damaged: {damage}. "
                    f"The best is now chosen from the steps after {whole:,}.",
                )
        return whole

    def _set_aside(self, paths: list[Path], why: str) -> None:
        # Said first: after a kill or a full disk in between, the next launch would find nothing to tell.
        warn(self._job, why)
        self._damaged.mkdir(exist_ok=True)
        for path in paths:
            remove(self._damaged / path.name)
            path.rename(self._damaged / path.name)

    def publish(self, written: Path, step: int) -> None:
        _seal_into_place(written, self.path(step))
        if ranks.is_first():
            for old in self.steps()[: -max(KEPT_CHECKPOINTS, self._keep)]:
                shutil.rmtree(self.path(old))
            remove(self._damaged)

    def best(self) -> Best | None:
        files = (self._folder / f"best-{step}" / "best.json" for step in self._job.steps_named("best"))
        found = (Best.model_validate_json(file.read_bytes()) for file in files)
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
        _seal_into_place(written, self.best_path(offered))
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


def _seal_into_place(written: Path, target: Path) -> None:
    ranks.gather(None)
    if ranks.is_first():
        seals.seal(written, target.name)
    move_into_place(written, target)


def move_into_place(written: Path, target: Path) -> None:
    """Every rank calls this, once it has written its part."""
    ranks.gather(None)
    if ranks.is_first():
        rename_whole(written, target, over_a_folder=True)
    ranks.gather(None)
