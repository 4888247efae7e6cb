"""Copies a run's figures to TensorBoard or Weights & Biases, if its recipe asks. Neither can fail the run."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from ...extras import how_to_install
from ...protocol.job_folder import JobFolder
from ...recipe import Recipe
from ..distributed import ranks
from ..reporting import inform, warn


class Tracker(Protocol):
    # Where the user finds the figures.
    address: str

    def log(self, step: int, figures: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: JobFolder, recipe: Recipe, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        path = folder.path / "tensorboard"
        # Hides what an earlier launch logged after the checkpoint.
        self._writer = SummaryWriter(
            str(path), purge_step=resumed_step + 1 if path.exists() else None, flush_secs=10
        )
        self.address = f"run `tensorboard --logdir {path}`"

    def log(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: JobFolder, recipe: Recipe, resumed_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "tuneloft"),
            id=folder.path.name,
            resume="allow",
            name=recipe.name,
            dir=folder.path,
            config=recipe.model_dump(),
            # The log may quote rows, and the working directory's repository is none of the run's business.
            settings=wandb.Settings(console="off", disable_git=True, save_code=False, init_timeout=30),
        )
        # Its own step counter refuses to go back, as a resumed run does.
        self._run.define_metric("*", step_metric="step")
        self.address = (
            self._run.url
            if not self._run.offline and self._run.url
            else f"offline, in {folder.path / 'wandb'}"
        )

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


# By their setting in the recipe, which is also their package's name.
TRACKERS: dict[str, Callable[[JobFolder, Recipe, int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}


class Tracking(AbstractContextManager["Tracking"]):
    def __init__(self, folder: JobFolder, recipe: Recipe, resumed_step: int) -> None:
        self._folder = folder
        self._trackers: dict[str, Tracker] = {}
        for name, start in TRACKERS.items():
            if getattr(recipe, name) and ranks.is_first():
                with self._guarded(name):
                    self._trackers[name] = tracker = start(folder, recipe, resumed_step)
                    inform(folder, f"{_title(name)}: {tracker.address}")

    def log(self, step: int, group: str, figures: Mapping[str, float | None]) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._guarded(name):
                tracker.log(step, {f"{group}/{key}": x for key, x in figures.items() if x is not None})

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._guarded(name):
                tracker.close(failed=isinstance(error, Exception))

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._trackers.pop(name, None)
            missing = isinstance(error, ImportError)
            cause = f"It is not installed. {how_to_install(name)}" if missing else str(error)[:300]
            warn(self._folder, f"The run goes on without {_title(name)}. {cause}")


def _title(name: str) -> str | None:
    return Recipe.model_fields[name].title
