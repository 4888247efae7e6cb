"""How many weights a model's files hold, and about how large they would be as a GGUF. No weight is read."""

import re
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..protocol.specs import Quantisation
from .fingerprints import tensors_in
from .snapshots import WEIGHTS


class Bits(NamedTuple):
    """For each weight, on average: llama.cpp keeps some layers finer than the name says."""

    usual: float
    # K-quants work on blocks of 256. A matrix whose rows do not divide into those gets a finer type.
    undivided: float


BITS: dict[Quantisation, Bits] = {
    "Q4_K_M": Bits(4.8, 5.85),
    "Q5_K_M": Bits(5.65, 6.3),
    "Q6_K": Bits(6.5625, 8.5),
    "Q8_0": Bits(8.5, 8.5),
    "bf16": Bits(16, 16),
    "f16": Bits(16, 16),
}
BLOCK = 256
# The tokenizer, for each token.
VOCABULARY_BYTES = 38
_NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal|^mtp\.")
_SCALES = re.compile(r"_scales?(_inv)?$|absmax$|quant_map$|quant_state")


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    """By name, with 4-bit weights unpacked. Empty if the files are gone or damaged."""
    try:
        files = tuple((file, file.stat().st_ctime_ns) for file in sorted(folder.glob(WEIGHTS)))
        return _shapes(files)
    except (OSError, InputError):
        return {}


@lru_cache(maxsize=64)
def _shapes(files: tuple[tuple[Path, int], ...]) -> dict[str, list[int]]:
    labels = (label for file, _ in files for label, _ in tensors_in(file))
    return {
        name: [2 * prod(shape) // BLOCK, BLOCK] if dtype == "U8" else shape
        for name, dtype, shape in labels
        if not _SCALES.search(name)
    }


def count_weights(folder: Path) -> int:
    return sum(map(prod, weight_shapes(folder).values()))


def gguf_sizes(folder: Path) -> dict[Quantisation, int]:
    """Empty if the weights cannot be counted."""
    shapes = {name: shape for name, shape in weight_shapes(folder).items() if not _NOT_TEXT.search(name)}
    ends = ("lm_head.weight", "embed_tokens.weight")
    output = next((name for end in ends for name in shapes if name.endswith(end)), None)

    def size(wanted: Bits) -> int:
        total = 8.0 * VOCABULARY_BYTES * shapes[output][0] if output else 0.0
        for name, shape in shapes.items():
            bits = max(wanted, BITS["Q6_K"]) if name == output else wanted
            total += prod(shape) * (32 if len(shape) < 2 else bits[shape[-1] % BLOCK > 0])
        return round(total / 8)

    return {quantisation: size(bits) for quantisation, bits in BITS.items() if shapes}
