"""A merged model is written a shard at a time."""

import json
import threading
import weakref

import pytest
from worker_jobs import in_process

from tuneloft.protocol.manifest import Manifest
from tuneloft.protocol.results import Snapshot
from tuneloft.recipe import Recipe

NAMES = [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(5)]


def merge_into_shards_of_two(folder, shards_of_ram):
    """Each written weight's file and value, and how many of earlier shards were still held at each step."""
    import torch
    from safetensors.torch import load_file, save_file

    from tuneloft.worker.export import merging

    save_file({name: torch.ones(4, 4) for name in NAMES}, folder / "base" / "model.safetensors")
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 5, "vocab_size": 8}
    (folder / "base" / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    update = {
        f"base_model.model.model.layers.2.self_attn.q_proj.lora_{side}.weight": torch.ones(4, 4)
        for side in "AB"
    }
    save_file(update, folder / "adapter_model.safetensors")
    config = {"r": 4, "lora_alpha": 2, "fan_in_fan_out": False}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    saved, held, overlaps = [], [], shards_of_ram < 100
    next_is_made = threading.Event()

    def save_and_watch(shard, *arguments, **options):
        saved.extend(map(weakref.ref, shard.values()))
        assert not overlaps or next_is_made.wait(30)
        save_file(shard, *arguments, **options)

    def progress(stage, done, total):
        held.append((done, total, sum(tensor() is not None for tensor in saved)))
        if done == 3:
            next_is_made.set()

    merging.SHARD_BYTES, merging.save_file = 64, save_and_watch
    merging.SHARDS_OF_RAM_TO_OVERLAP = shards_of_ram
    recipe = Recipe(model="base", dataset="rows")
    base = Snapshot(name="base", commit=None, path=folder / "base", weight_bytes=320)
    manifest = Manifest.model_construct(
        recipe=recipe, base=base, precision="bf16", quantised=[], vocabulary_size=8
    )
    merging.merge(folder, folder / "base", manifest, folder / "out", progress)
    files = (folder / "out").glob("*.safetensors")
    return {
        key: (file.name, one.mean().item()) for file in files for key, one in load_file(file).items()
    }, held


@pytest.mark.parametrize(
    ("shards_of_ram", "most_held"), [(4, 2), (2**60, 0)], ids=["overlapped", "little RAM"]
)
def test_shards_are_indexed_and_at_most_one_is_being_written(tmp_path, shards_of_ram, most_held):
    for name in ("base", "out"):
        (tmp_path / name).mkdir()

    written, held = in_process(merge_into_shards_of_two, tmp_path, shards_of_ram)

    files = [f"model-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 2, 3)]
    assert [written[name] for name in NAMES] == list(zip(files, [1, 1, 3, 1, 1], strict=True))
    assert json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 160},
        "weight_map": dict(zip(NAMES, files, strict=True)),
    }
    assert [one[:2] for one in held] == [(done, 5) for done in range(5)]
    assert max(one[2] for one in held) <= most_held
