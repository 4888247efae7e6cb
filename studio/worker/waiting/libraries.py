"""For each of `specs.Libraries`: what a waiting worker imports ahead, and how it clears up after a job."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

import psutil

from ...protocol.job_folder import JobFolder
from ...protocol.specs import PrepareSpec, TrainSpec
from ..__main__ import hide_torch, import_for_good

Step = Callable[[], object]
# A reader of data that has grown past this is replaced.
MOST_DATA_BYTES = 600 * 2**20
# Of a CUDA context, which torch's allocator does not count.
CONTEXT_BYTES = 500 * 2**20


class ImportedLibraries:
    def imports(self) -> Iterator[Step]:
        raise NotImplementedError

    def load_base(self, planned: JobFolder) -> None:
        raise NotImplementedError

    def before_job(self, folder: JobFolder) -> None:
        pass

    def tidy_after(self, folder: JobFolder) -> bool:
        """True if the next job will go as it would in a new process."""
        return False

    def held_bytes(self) -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - memory.shared)


class DataLibraries(ImportedLibraries):
    def __init__(self) -> None:
        hide_torch()
        self._environment = dict(os.environ)

    def imports(self) -> Iterator[Step]:
        return _importing(
            ".jobs.import_dataset", ".jobs.prepare", "transformers.models.auto.tokenization_auto"
        )

    def tidy_after(self, folder: JobFolder) -> bool:
        spec = folder.read_spec()
        os.environ.clear()
        os.environ.update(self._environment)
        gc.collect()
        ran_foreign_code = isinstance(spec, PrepareSpec) and spec.recipe.trust_remote_code
        return not ran_foreign_code and self.held_bytes() < MOST_DATA_BYTES


class TorchLibraries(ImportedLibraries):
    """Without Unsloth, whose patches would change what scoring and checks measure. It does one job."""

    def imports(self) -> Iterator[Step]:
        yield from _importing(".jobs.evaluate", ".jobs.export", ".export.merging", ".generate.chat")
        yield _compile_conversions
        yield import_for_good(".export.checker").start_ahead

    def before_job(self, folder: JobFolder) -> None:
        if not folder.read_spec().kind.startswith("export"):
            import_for_good(".export.checker").dismiss()


class UnslothLibraries(ImportedLibraries):
    """It loads one base in its life, since Unsloth's patches for a model cannot be taken back."""

    def imports(self) -> Iterator[Step]:
        yield from _importing(".jobs.train", "trl.trainer.sft_trainer", "peft.tuners.lora.bnb")
        yield _compile_conversions

    def load_base(self, planned: JobFolder) -> None:
        spec, train = planned.read_spec(), self._train()
        assert isinstance(spec, PrepareSpec | TrainSpec)
        train.load_ahead(spec.recipe, planned)
        # Unsloth searches for garbage nine times as it adds an adapter.
        gc.collect()
        gc.freeze()

    def before_job(self, folder: JobFolder) -> None:
        # If it fails, so does the job's own import, which tells the user.
        with suppress(Exception):
            self._train()

    def tidy_after(self, folder: JobFolder) -> bool:
        import torch
        from torch._inductor.async_compile import shutdown_compile_workers

        from ..engine.packed.modeling import current

        if folder.read_spec().kind != "train":
            return False
        # Kernels that were compiled for one run's sizes would round the next one's differently.
        torch._dynamo.reset()
        # The queue ends whatever a job has started.
        shutdown_compile_workers()
        # It holds tensors of the run's last pass.
        vars(current).clear()
        if reason := self._train().keeper.take_back():
            print(f"The base model is not kept for another run: {reason}.", flush=True)
            return False
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of RAM.
        return True

    def held_bytes(self) -> int:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return super().held_bytes()
        has_context = torch._C._cuda_hasPrimaryContext(0)
        return int(torch.cuda.memory_reserved() + CONTEXT_BYTES * has_context)

    def _train(self) -> ModuleType:
        train = import_for_good(".jobs.train")
        train.keeper.keeps = True
        return train


def _importing(*names: str) -> Iterator[Step]:
    return (partial(import_for_good, name) for name in names)


def _compile_conversions() -> None:
    """The first model to be loaded would compile 700 regular expressions."""
    import_for_good("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


LIBRARIES: dict[str, Callable[[], ImportedLibraries]] = {
    "data": DataLibraries,
    "torch": TorchLibraries,
    "unsloth": UnslothLibraries,
}
