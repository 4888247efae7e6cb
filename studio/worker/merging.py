"""Adds an adapter to its base model's weights, one shard at a time, without loading the model."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ..errors import TuneloftError
from ..job_folder import Progress
from ..models import WEIGHTS
from .engine import DTYPES
from .manifest import Manifest

INDEX_FILE = "model.safetensors.index.json"
# A base stored as one huge file is written as several, so that memory holds this much at most.
SHARD_BYTES = 2 * 2**30
OTHER_TOWERS = re.compile(r"vision|visual|audio|mtp")


def merge(adapter: Path, base: Path, manifest: Manifest, out: Path, progress: Progress) -> None:
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    trained = load_file(adapter / "adapter_model.safetensors")
    files = {key: path for path in sorted(base.glob(WEIGHTS)) for key in _keys_in(path)}
    keys = _StoredKeys(files)

    updates = {
        keys.of(name.removesuffix(".lora_A.weight") + ".weight"): (
            a,
            trained[name.replace("lora_A", "lora_B")],
        )
        for name, a in trained.items()
        if name.endswith(".lora_A.weight")
    }
    token_rows = {
        key: rows
        for name, rows in trained.items()
        if name.endswith(".trainable_tokens_delta")
        # A tied head is not stored.
        and (key := keys.find(name.partition(".token_adapter")[0] + ".weight"))
    }
    quantised = {key for name in manifest.quantised if (key := keys.find(name))}

    shards = _Shards(out)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for done, (key, path) in enumerate(files.items()):
        progress("Merging", done, len(files))
        with safe_open(path, "pt") as stored:
            tensor = stored.get_tensor(key)
        dtype = torch.bfloat16 if tensor.dtype == torch.float32 else tensor.dtype
        if key in quantised:
            tensor = _as_trained_on(tensor.to(device, DTYPES[manifest.plain_precision]))
        if key in updates:
            a, b = (matrix.to(device).float() for matrix in updates[key])
            change = (b @ a).mul_(config["lora_alpha"] / config["r"])
            tensor = tensor.to(device) + (change.T if config["fan_in_fan_out"] else change)
        if key in token_rows:
            tensor = _with_token_rows(tensor, token_rows[key], manifest)
        shards.add(key, tensor.to("cpu", dtype))
    shards.close()


def _as_trained_on(weight: torch.Tensor) -> torch.Tensor:
    """A QLoRA adapter learnt to correct the 4-bit weights, rounding and all, so it is added to those."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    rounded: torch.Tensor = dequantize_4bit(
        *quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    )
    return rounded


def _with_token_rows(matrix: torch.Tensor, rows: torch.Tensor, manifest: Manifest) -> torch.Tensor:
    grown = matrix.new_zeros(manifest.vocabulary_size, matrix.shape[1])
    grown[: len(matrix)] = matrix
    grown[manifest.token_ids] = rows.to(matrix.dtype)
    return grown


def _keys_in(path: Path) -> list[str]:
    with safe_open(path, "pt") as stored:
        return list(stored.keys())


class _StoredKeys:
    """transformers changes prefixes as it loads, so a weight is matched by the rest of its name."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._by_ending = {self._ending(key): key for key in keys if not OTHER_TOWERS.search(key)}

    def find(self, name: str) -> str | None:
        return self._by_ending.get(self._ending(name))

    def of(self, name: str) -> str:
        if key := self.find(name):
            return key
        raise TuneloftError(f"The base model's files have no weight for {name}. Export the adapter instead.")

    @staticmethod
    def _ending(name: str) -> str:
        return re.sub(r"^((base_model|model|language_model|transformer)\.)+", "", name)


class _Shards:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, torch.Tensor] = {}
        self._written: list[list[str]] = []
        self._total_bytes = 0

    def add(self, key: str, tensor: torch.Tensor) -> None:
        if (
            self._tensors
            and sum(held.nbytes for held in self._tensors.values()) + tensor.nbytes > SHARD_BYTES
        ):
            self._flush()
        self._tensors[key] = tensor.contiguous()
        self._total_bytes += tensor.nbytes

    def close(self) -> None:
        self._flush()
        count = len(self._written)
        places: dict[str, str] = {}
        for number, keys in enumerate(self._written, start=1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / f"{number}.shard").rename(self._folder / name)
            places |= dict.fromkeys(keys, name)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            (self._folder / INDEX_FILE).write_text(json.dumps(index, indent=2))

    def _flush(self) -> None:
        self._written.append(list(self._tensors))
        save_file(self._tensors, self._folder / f"{len(self._written)}.shard", metadata={"format": "pt"})
        self._tensors = {}
