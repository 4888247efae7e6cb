"""Weights for a stand-in worker, kept by the real checkpoint code, and ways to spoil a checkpoint.

Each step's loss follows from every byte of the state, so a run that resumes from a wrong byte shows it.
"""

import hashlib
import importlib.util
import os
import random
from types import SimpleNamespace
from unittest.mock import patch

from tuneloft.protocol.events import CheckpointEvent
from tuneloft.worker import distributed

FILES = {"adapter_model.safetensors": 200_000, "optimizer.pt": 400_000, "trainer_state.json": 100}
# The real module imports torch, which takes longer than a stand-in's whole run.
ALONE = SimpleNamespace(is_first=lambda: True, gather=lambda value: [value])


def checkpoints_without_torch(job, keep=0):
    """From a private copy of the module, so that the real one keeps its ranks."""
    spec = importlib.util.find_spec("tuneloft.worker.train.checkpoints")
    module = importlib.util.module_from_spec(spec)
    with patch.object(distributed, "ranks", ALONE, create=True):
        spec.loader.exec_module(module)
    return module.Checkpoints(job, keep)


class Weights:
    def __init__(self, job):
        self._job, self.checkpoints = job, checkpoints_without_torch(job)
        self.resumed_step = self.checkpoints.go_back_to_whole()
        self._state = {name: bytes(size) for name, size in FILES.items()}
        if self.resumed_step:
            folder = self.checkpoints.path(self.resumed_step)
            self._state = {name: (folder / name).read_bytes() for name in FILES}

    def take_step(self):
        """Gives the loss."""
        chance = random.Random(hashlib.sha256(b"".join(self._state.values())).digest())
        self._state = {name: chance.randbytes(size) for name, size in FILES.items()}
        return chance.random()

    def save(self, step):
        written = self.checkpoints.unfinished / f"checkpoint-{step}"
        written.mkdir(parents=True)
        for name, content in self._state.items():
            (written / name).write_bytes(content)
        self.checkpoints.publish(written, step)
        self._job.append(CheckpointEvent(step=step))


def _overwrite_the_middle(file):
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        byte = opened.read(1) or b"\0"
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes([byte[0] ^ 0xFF]))


TEARS = {
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: os.truncate(file, 0),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "one byte changed": _overwrite_the_middle,
    "lost": lambda file: file.unlink(),
}
