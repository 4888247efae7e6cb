"""Adds an adapter to its base model's weights, without loading the model.

Several weights are read and added to at once, while the shard before them is written.
"""

import itertools
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ...errors import TuneloftError
from ...hardware.detect import cpu
from ...protocol.manifest import Manifest
from ...protocol.specs import Progress
from ..model.adapters import ADAPTER_FILE
from ..model.four_bits import rounded
from ..model.memory import current_device
from ..model.precision import DTYPES
from ..model.stored import WeightFiles, weight_groups
from ..model.weights import Weights

INDEX_FILE = "model.safetensors.index.json"
# A base stored as one huge file is written as several, and memory holds two of them at most.
SHARD_BYTES = 2**30
# With less RAM free, it holds one.
SHARDS_OF_RAM_TO_OVERLAP = 4
THREADS = 4
SIDE_BY_SIDE_BYTES = 128 * 2**20


def merge(
    adapter: Path, base: Path, manifest: Manifest, out: Path, progress: Progress, in_32_bits: bool = False
) -> None:
    """The files keep the base's keys and layout. What it stores quantised comes out in 16 bits."""
    _, outline = Weights.of(manifest, base, adapter).outline()
    files, device = WeightFiles(base), current_device()
    groups = {next(iter(group.sources)): group for group in weight_groups(files, outline)}
    changes, stored = _Changes(adapter, manifest, outline), _widened if in_32_bits else _narrowed
    sizes = {
        key: (1 + in_32_bits) * sum(map(files.bytes_in_16_bits, group.sources))
        for key, group in groups.items()
    }
    one_at_a_time = threading.Lock()

    def merged(key: str) -> dict[str, Tensor]:
        group = groups[key]
        if group.name is None or not (group.converter or changes.touch(group.name)):
            return {key: stored(files.read(key)) for key in group.sources}
        is_rounded = any(map(files.four_bit_type, group.sources))
        # Converting sets the outline's state, and a large weight takes several times its size on the device.
        with one_at_a_time if group.converter or sizes[key] > SIDE_BY_SIDE_BYTES else nullcontext():
            loaded = group.load(files, outline, device)
            if in_32_bits:
                loaded = {name: weight.float() for name, weight in loaded.items()}
            changed = {name: changes.apply(name, weight, is_rounded) for name, weight in loaded.items()}
            return {key: stored(weight) for key, weight in group.as_stored(changed, outline).items()}

    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    total_bytes, done, processor = 0, itertools.count(), cpu()
    places: dict[str, str] = {}
    # On a CPU, torch's own threads have the cores.
    adding, writer = ThreadPoolExecutor(2 if device == "cpu" else THREADS), ThreadPoolExecutor(1)
    writing: Future[None] | None = None
    try:
        for file, firsts in split.filename_to_tensors.items():
            shard: dict[str, Tensor] = {}
            for weights in adding.map(merged, firsts):
                progress("Merging", next(done), len(groups))
                shard |= weights
            total_bytes += sum(tensor.nbytes for tensor in shard.values())
            places |= dict.fromkeys(shard, file)
            if writing:
                writing.result()
            writing = writer.submit(_write, shard, out / file)
            if processor.free_bytes < SHARDS_OF_RAM_TO_OVERLAP * SHARD_BYTES:
                writing.result()
            del weights
        if writing:
            writing.result()
    finally:
        for threads in (adding, writer):
            threads.shutdown(cancel_futures=True)
    if changes.pending:
        raise TuneloftError(
            f"The base model's files have no weight for {min(changes.pending)}. Export the adapter instead."
        )
    if split.is_sharded:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": places}
        (out / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _write(shard: dict[str, Tensor], path: Path) -> None:
    save_file(shard, path, metadata={"format": "pt"})
    shard.clear()


def _narrowed(weight: Tensor) -> Tensor:
    dtype = torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype
    # A copy, since the experts of one stack would share their memory.
    return weight.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _widened(weight: Tensor) -> Tensor:
    dtype = torch.float32 if weight.is_floating_point() else weight.dtype
    return weight.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


class _Changes:
    """All that sets the trained model apart from its base, by the names of the loaded parameters."""

    def __init__(self, adapter: Path, manifest: Manifest, outline: Any) -> None:
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        self._manifest, self._outline, self._scale = manifest, outline, config["lora_alpha"] / config["r"]
        saved = {
            name.removeprefix("base_model.model."): weight
            for name, weight in load_file(adapter / ADAPTER_FILE).items()
        }
        self._factors = {
            _adapted(outline, name.removesuffix(".lora_A.weight"), config): (
                a,
                saved[name.replace("lora_A", "lora_B")],
            )
            for name, a in saved.items()
            if name.endswith(".lora_A.weight")
        }
        self._token_rows = {
            name.partition(".token_adapter")[0] + ".weight": rows
            for name, rows in saved.items()
            if name.endswith(".trainable_tokens_delta")
        }
        tied = outline.all_tied_weights_keys
        # What must be met in the files. A tied head need not be there, but if it is, it changes too.
        self.pending = {*self._factors, *manifest.quantised, *self._token_rows.keys() - tied.keys()}
        for head, embedding in tied.items():
            if embedding in self._token_rows:
                self._token_rows.setdefault(head, self._token_rows[embedding])
        self._rows = _grown_weights(outline, manifest.vocabulary_size)

    def touch(self, name: str) -> bool:
        return name in self.pending or name in self._token_rows or name in self._rows

    def apply(self, name: str, weight: Tensor, is_rounded: bool) -> Tensor:
        self.pending.discard(name)
        module = self._outline.get_submodule(name.rpartition(".")[0])
        inputs_first = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        if name in self._manifest.quantised and not is_rounded:
            trained_on = weight.to(DTYPES[self._manifest.plain_precision])
            # bitsandbytes turns a Conv1D round, and takes a stack as it lies.
            turned = isinstance(module, Conv1D)
            weight = rounded(trained_on.T).T if turned else rounded(trained_on)
        if name in self._factors:
            self._add(weight.mT if inputs_first else weight, *self._factors[name])
        if name in self._rows:
            # New rows start as the mean of the others, in training too.
            mean = weight.mean(0, keepdim=True)
            weight = torch.cat([weight, mean.expand(self._rows[name] - len(weight), *weight.shape[1:])])
        if name in self._token_rows:
            weight[self._manifest.token_ids] = self._token_rows[name].to(weight)
        return weight

    def _add(self, weight: Tensor, a: Tensor, b: Tensor) -> None:
        """In place and a matrix at a time: a whole stack in 32 bits takes gigabytes."""
        matrices = weight if weight.ndim == 3 else weight[None]
        # PEFT keeps an expert's rows of A together, and interleaves the experts' columns of B.
        a = a.to(weight.device).float().unflatten(0, (len(matrices), -1))
        b = b.to(weight.device).float().unflatten(1, (-1, len(matrices)))
        for expert, matrix in enumerate(matrices):
            matrix.copy_(torch.addmm(matrix.float(), b[..., expert], a[expert], alpha=self._scale))


def _adapted(outline: Any, wrapper: str, config: dict[str, Any]) -> str:
    """The parameter that one of PEFT's wrappers adapts. It wraps experts once for each, the first inmost."""
    path = wrapper.replace(".base_layer", "")
    endings = tuple(f".{target}" for target in config.get("target_parameters") or ())
    names = [f"{path}.{name}" for name, _ in outline.get_submodule(path).named_parameters(recurse=False)]
    targeted = [name for name in names if f".{name}".endswith(endings)]
    return targeted[-1 - wrapper.count(".base_layer")] if targeted else f"{path}.weight"


def _grown_weights(outline: Any, vocabulary_size: int) -> dict[str, int]:
    """The rows of each weight that added tokens lengthen. Gemma 4 has a table for its layers, too."""
    if outline.config.get_text_config().vocab_size == vocabulary_size:
        return {}
    before = {name: weight.shape for name, weight in outline.state_dict().items()}
    outline.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    return {
        name: len(weight) for name, weight in outline.state_dict().items() if weight.shape != before[name]
    }
