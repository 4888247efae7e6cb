"""Peak memory of merging an adapter into the Llama 8B shape: `merge_memory.py FOLDER`, with 33 GB free."""

import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

from shapes import SHAPES

from tuneloft.models.shape import ModelShape

SHAPE = ModelShape.from_config(SHAPES["llama-8b"])
RANK = 16


def write_inputs(work: Path) -> None:
    import torch
    from safetensors.torch import save_file

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(1, columns, dtype=torch.bfloat16).repeat(rows, 1)

    ends = {
        name: matrix(SHAPE.vocabulary, SHAPE.hidden)
        for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    save_file(ends, work / "base" / "model-ends.safetensors")
    adapter = {}
    for first in range(0, SHAPE.layers, 11):  # Shards of about 5 GB, as on the Hub.
        shard = {}
        for layer in range(first, min(first + 11, SHAPE.layers)):
            for projection, (inputs, outputs) in SHAPE.projections.items():
                block = "mlp" if projection.startswith(("gate", "up", "down")) else "self_attn"
                name = f"model.layers.{layer}.{block}.{projection}"
                shard[f"{name}.weight"] = matrix(outputs, inputs)
                adapter[f"base_model.model.{name}.lora_A.weight"] = torch.randn(RANK, inputs)
                adapter[f"base_model.model.{name}.lora_B.weight"] = torch.randn(outputs, RANK)
        save_file(shard, work / "base" / f"model-{first:02}.safetensors")
    save_file(adapter, work / "adapter" / "adapter_model.safetensors")
    (work / "base" / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPES["llama-8b"]}))
    config = {"r": RANK, "lora_alpha": RANK, "fan_in_fan_out": False}
    (work / "adapter" / "adapter_config.json").write_text(json.dumps(config))


def measure(work: Path) -> None:
    from tuneloft.protocol.manifest import Manifest
    from tuneloft.protocol.results import Snapshot
    from tuneloft.recipe import Recipe
    from tuneloft.worker.export.merging import merge

    def peak_gib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    recipe = Recipe(model="base", dataset="none")
    base = Snapshot(name="base", commit=None, path=work / "base", weight_bytes=0)
    before, began = peak_gib(), time.perf_counter()
    merge(
        work / "adapter",
        work / "base",
        Manifest.model_construct(
            recipe=recipe, base=base, precision="bf16", quantised=[], vocabulary_size=SHAPE.vocabulary
        ),
        work / "merged",
        lambda *_: None,
    )
    written = sum(path.stat().st_size for path in (work / "merged").iterdir()) / 2**30
    print(f"Merged {written:.1f} GiB in {time.perf_counter() - began:.0f} s.")
    print(f"Peak resident memory: {peak_gib():.2f} GiB, of which {before:.2f} GiB before merging began.")


def in_a_new_process(function: Callable[[Path], None], work: Path) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=(work,))
    process.start()
    process.join()


if __name__ == "__main__":
    work = Path(sys.argv[1])
    for name in ("base", "adapter", "merged"):
        (work / name).mkdir(parents=True)
    in_a_new_process(write_inputs, work)
    in_a_new_process(measure, work)
