"""Images' features on disk, so that a frozen tower reads each image once."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..distributed import ranks


class FeatureFiles:
    """For one worker's life, and so for one tower in one precision. Ranks read each other's files."""

    def __init__(self, folder: Path, budget: int, tell: Callable[[str], None] = print) -> None:
        self._folder, self._tell = folder, tell
        self.room = budget // ranks.count()
        # A worker that was killed may have left some, perhaps half written.
        self.discard()
        ranks.gather(None)
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, id: str) -> bool:
        return (self._folder / id).exists()

    def read(self, id: str, into: Tensor) -> None:
        with (self._folder / id).open("rb") as file:
            if file.readinto(_bytes_of(into)) != into.nbytes:
                raise OSError(f"{self._folder / id} was cut short while the run was using it")

    def keep(self, id: str, features: Tensor) -> None:
        """If there is room."""
        if features.nbytes > self.room:
            return
        partial = self._folder / f"{id}.{ranks.own()}"
        try:
            partial.write_bytes(_bytes_of(features))
            partial.replace(self._folder / id)
            self.room -= features.nbytes
        except OSError as error:
            partial.unlink(missing_ok=True)
            self.room = 0
            self._tell(f"No more image features fit ({error.strerror}). The rest are made at each use.")

    def discard(self) -> None:
        if ranks.is_first():
            shutil.rmtree(self._folder, ignore_errors=True)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
