"""The devices that a job can use. Every call reads them afresh, and none imports torch."""

import math
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

from . import amd, nvidia
from .device import Device, Kind
from .processor import ROOT, cpu

__all__ = ["cpu", "cpu_is_forced", "gpus", "torch_kind", "training_device", "training_devices"]


def gpus(root: Path = ROOT) -> list[Device]:
    """The cards that the visibility variables leave, each maker's in the order that torch numbers them."""
    return nvidia.visible_cards() + amd.visible_cards(root)


def training_device(root: Path = ROOT) -> Device:
    """What a worker sees as its device 0."""
    return training_devices(root)[0]


def training_devices(root: Path = ROOT) -> list[Device]:
    """The first card that torch can drive and those like it, so that one plan suits all. Or the CPU."""
    usable = [] if cpu_is_forced() else [gpu for gpu in gpus(root) if gpu.kind == torch_kind()]
    alike = [gpu for gpu in usable if _are_alike(gpu, usable[0])]
    return alike or [cpu(root)]


def _are_alike(one: Device, other: Device) -> bool:
    # Cards of one model can differ by a few MB.
    return one.name == other.name and math.isclose(one.total_bytes, other.total_bytes, rel_tol=0.02)


def cpu_is_forced() -> bool:
    return os.environ.get("UNSLOTH_FORCE_CPU") == "1"


@cache
def torch_kind() -> Kind:
    """What the installed torch was built to drive: 2.11.0+rocm7.2, 2.11.0+cpu, 2.11.0+cu130 or plain CUDA."""
    build = version("torch").partition("+")[2]
    if "rocm" in build:
        return "rocm"
    return "cpu" if "cpu" in build else "cuda"
