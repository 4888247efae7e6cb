"""Keeps a loaded base from one run to the next, as it was before the first adapter was put on it."""

import gc
import os
import traceback
from collections import OrderedDict
from hashlib import sha256
from pathlib import Path
from typing import Any

from .loading import load_base  # isort: skip (Unsloth is first)

import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig

from ...files import files_in
from ...models.fingerprints import fingerprint_of
from ...protocol.job_folder import MARK
from ...protocol.results import Prepared
from ...protocol.waiting import BaseLoading, leaves_base_as_loaded
from ...recipe import Recipe
from .memory import free_memory
from .precision import DTYPES, inference

# Tensors up to this size are copied, and put back: Unsloth widens some norms, and rotary tables grow.
COPIED_BYTES = 2**16
SUMMED_AT_ONCE = 2**24
# cuBLAS never frees its workspaces. More than this, left on the GPU by a run, is missing from the next plan.
LEFTOVER_BYTES = 256 * 2**20
WARMING_TOKENS = 32
_CONTAINERS = (dict, OrderedDict, list, set)


class ModelAsLoaded:
    """PEFT, Unsloth, TRL and accelerate each rewrite a model in place, and none can undo it all."""

    def __init__(self, model: Any) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._classes: list[tuple[Any, type]] = []
        self._tensors: list[tuple[Tensor, bool, Tensor | None]] = []
        self._remember(model, set())
        self._checksums = self._sum_large_tensors()

    def restore(self) -> bool:
        """False if a weight is no longer what it was."""
        for thing, kind in self._classes:
            if type(thing) is not kind:
                thing.__class__ = kind
        # In place, since modules share some containers, and hooks know theirs by identity.
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for tensor, requires_grad, copy in self._tensors:
            if copy is not None:
                tensor.data = copy.clone()
            tensor.grad = None
            tensor.requires_grad_(requires_grad)
        return self._sum_large_tensors() == self._checksums

    def _remember(self, thing: Any, seen: set[int]) -> None:
        if id(thing) in seen:
            return
        seen.add(id(thing))
        if type(thing) in _CONTAINERS:
            self._containers.append((thing, thing.copy()))
            for part in thing.values() if isinstance(thing, dict) else thing:
                self._remember(part, seen)
        elif isinstance(thing, torch.nn.Module | Tensor | PreTrainedConfig | GenerationConfig):
            self._classes.append((thing, type(thing)))
            self._remember(vars(thing), seen)
            if isinstance(thing, Tensor) and thing.is_leaf and not thing.is_meta:
                copy = thing.data.clone() if thing.nbytes <= COPIED_BYTES else None
                self._tensors.append((thing, thing.requires_grad, copy))

    def _sum_large_tensors(self) -> list[tuple[object, ...]]:
        large = (tensor.data for tensor, _, copy in self._tensors if copy is None)
        return [(one.dtype, one.shape, one.device, _checksum(one)) for one in large]


def _checksum(tensor: Tensor) -> int:
    raw = tensor.as_subclass(Tensor).reshape(-1).view(torch.uint8)
    words = raw if len(raw) % 8 or raw.storage_offset() % 8 else raw.view(torch.int64)
    return sum(int(piece.sum()) for piece in words.split(SUMMED_AT_ONCE))


class BaseKeeper:
    """Gives a run its base. Only in a waiting worker does it hold on to it."""

    def __init__(self) -> None:
        self.keeps = False
        self._model: Any = None
        self._known_as: object = None
        self._as_loaded: ModelAsLoaded | None = None
        self._environment: dict[str, str] = {}
        self._allocated_bytes = 0
        self._tokenizer: dict[object, Any] = {}

    def load(self, recipe: Recipe, prepared: Prepared) -> None:
        known_as = BaseLoading.of(recipe, prepared), fingerprint_of(prepared.model.path)
        if self._model is not None and known_as == self._known_as:
            print("The base model is loaded already.", flush=True)
            return
        if self._model is not None:
            print("The base model has changed since it was loaded, and is loaded again.", flush=True)
            self._model = self._as_loaded = None
            gc.unfreeze()
            free_memory()
        self._model, self._known_as = load_base(recipe, prepared), known_as
        try:
            self._as_loaded = ModelAsLoaded(self._model)
        except Exception:  # A kind of tensor that cannot be summed, say. It still serves one run.
            traceback.print_exc()
        # Unsloth notes there what it has loaded, and later what it trains.
        self._environment = {name: value for name, value in os.environ.items() if name != MARK}
        self._allocated_bytes = torch.cuda.memory_allocated()

    def warm_up(self, prepared: Prepared) -> None:
        """A first pass loads kernels and sets up cuBLAS, which takes seconds on a GPU."""
        if self._as_loaded is None:
            return
        model = self._model
        try:
            with inference(model, DTYPES[prepared.plan.execution.precision]):
                ids = torch.arange(WARMING_TOKENS, device=model.device)[None]
                model(input_ids=ids, use_cache=False, logits_to_keep=1)
        finally:
            if not self._as_loaded.restore():
                self._known_as = None

    def take(self, recipe: Recipe, prepared: Prepared) -> Any:
        if not self.keeps:
            return load_base(recipe, prepared)
        self.load(recipe, prepared)
        model = self._model
        if not leaves_base_as_loaded(recipe, prepared):
            self._model = self._as_loaded = None
        return model

    def load_tokenizer(self, folder: Path, recipe: Recipe) -> None:
        self._tokenizer = {_contents(folder): self.take_tokenizer(folder, recipe)}

    def take_tokenizer(self, folder: Path, recipe: Recipe) -> Any:
        """One that was loaded ahead serves once, since trainers change it."""
        ahead, self._tokenizer = self._tokenizer, {}
        if ahead and (tokenizer := ahead.get(_contents(folder))) is not None:
            tokenizer.name_or_path = str(folder)
            return tokenizer
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)

    def take_back(self) -> str | None:
        """After a run. Returns why the next one cannot have this base."""
        if self._as_loaded is None:
            return "it cannot be put back as it was loaded, after this kind of run"
        if not self._as_loaded.restore():
            return "the run has changed the base's weights"
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)
        free_memory()
        if (left := torch.cuda.memory_allocated() - self._allocated_bytes) > LEFTOVER_BYTES:
            return f"the run has left {left:,} bytes on the GPU"
        return None


def _contents(folder: Path) -> object:
    return tuple((file.name, sha256(file.read_bytes()).digest()) for file in files_in(folder))


keeper = BaseKeeper()
