"""Sizes from the headers of a model's files."""

import numpy as np
from safetensors.numpy import save_file

from tuneloft.models.weight_counts import VOCABULARY_BYTES, count_weights, gguf_sizes


def save(folder, **shapes):
    tensors = {name: np.zeros(shape, "u1" if "blocks" in name else "f4") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def test_a_gguf_has_llama_cpps_bytes_for_each_block_and_no_vision_tower(tmp_path):
    names = {
        "embed_tokens.weight": (10, 256),
        "up": (3, 512),
        "odd": (1, 64),
        "norm": (8,),
        "visual.up": (9, 9),
    }
    save(tmp_path, **names)

    sizes, fixed = gguf_sizes(tmp_path), 10 * VOCABULARY_BYTES + 8 * 4

    assert sizes["bf16"] == fixed + 2 * (2560 + 1536 + 64)
    # Q8_0 keeps 32 weights in 34 bytes, and Q6_K keeps 256 in 210.
    assert sizes["Q8_0"] == fixed + 34 * (80 + 48 + 2)
    assert sizes["Q6_K"] == fixed + 210 * (10 + 6) + 34 * 2
    assert fixed + 210 * 10 < sizes["Q4_K_M"] < sizes["Q5_K_M"] < sizes["Q6_K"]


def test_packed_weights_count_twice_and_damaged_files_not_at_all(tmp_path):
    save(tmp_path, up_blocks=(4, 128), up_scales=(4, 8))
    assert count_weights(tmp_path) == 1024

    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    assert (count_weights(tmp_path), gguf_sizes(tmp_path), gguf_sizes(tmp_path / "gone")) == (0, {}, {})
