"""A model folder's content, in two digests that are cheap enough to take at every load.

They depend neither on where the folder is nor on how the weights are split into files.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..protocol.results import Fingerprint
from .snapshots import WEIGHTS

# Stored fingerprints depend on these, so they can never change.
READ_WHOLE_UP_TO_BYTES = 512 * 2**20
SAMPLE_BYTES = 4096
SAMPLES_IN_ALL = 4096
# What saving a model rewrites in its config, with no effect on the model.
BOOKKEEPING = ("_name_or_path", "transformers_version", "use_cache")

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000


def fingerprint_of(folder: Path) -> Fingerprint:
    files = (folder / "config.json", *sorted(folder.glob(WEIGHTS)))
    try:
        # Any write moves a file's ctime, which no program can set back.
        states = tuple((file.st_ino, file.st_size, file.st_ctime_ns) for file in map(Path.stat, files))
        return _read(files, states)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}. Put it back.") from None


@lru_cache(maxsize=64)
def _read(files: tuple[Path, ...], _states: object) -> Fingerprint:
    config, *weights = files
    return Fingerprint(config=_config_digest(config), weights=_weights_digest(weights))


def _config_digest(file: Path) -> str:
    try:
        settings = {
            key: value for key, value in json.loads(file.read_bytes()).items() if key not in BOOKKEEPING
        }
    except (ValueError, AttributeError):
        raise _damaged(file) from None
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _weights_digest(files: list[Path]) -> str:
    """Of every tensor's name, type and shape, and of its bytes or, in a large model, samples of them."""
    tensors = {file: list(tensors_in(file)) for file in files}
    sizes = [len(place) for inside in tensors.values() for _, place in inside]
    samples = None if sum(sizes) <= READ_WHOLE_UP_TO_BYTES else max(1, SAMPLES_IN_ALL // len(sizes))
    digests = []
    for file, inside in tensors.items():
        with file.open("rb", buffering=0) as opened:
            for label, place in inside:
                digest = hashlib.sha256(json.dumps(label).encode())
                for start, length in _pieces(place, samples):
                    digest.update(os.pread(opened.fileno(), length, start))
                digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def tensors_in(file: Path) -> Iterator[tuple[list[Any], range]]:
    """Read here because the safetensors library does not tell where in the file a tensor lies."""
    size = file.stat().st_size
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        text = opened.read(min(length, size, MAX_HEADER_BYTES))
    try:
        for name, tensor in json.loads(text).items():
            if name != "__metadata__":
                start, end = (8 + length + offset for offset in tensor["data_offsets"])
                if not 0 <= start <= end <= size:
                    raise _damaged(file)
                yield [name, tensor["dtype"], tensor["shape"]], range(start, end)
    except (ValueError, AttributeError, KeyError, TypeError):
        raise _damaged(file) from None


def _pieces(place: range, samples: int | None) -> Iterator[tuple[int, int]]:
    """Where each starts, and its length. Samples are evenly spaced, back from the tensor's end."""
    if samples is None or len(place) <= samples * SAMPLE_BYTES:
        return ((start, min(2**24, place.stop - start)) for start in place[:: 2**24])
    gap = (len(place) - SAMPLE_BYTES) // max(1, samples - 1)
    return ((place.stop - SAMPLE_BYTES - number * gap, SAMPLE_BYTES) for number in range(samples))


def _damaged(file: Path) -> InputError:
    return InputError(f"{file} is damaged or cut off. Copy or download it again.")
