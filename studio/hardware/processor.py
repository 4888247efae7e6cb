"""The CPU and its RAM, within the limits that a container or a scheduler sets.

The kernel tells of them, as of AMD's cards, in small files. Which exist depends on the driver and the card.
"""

import math
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from .device import Device

ROOT = Path("/")
# For cgroup v2 and v1: the limit, the use, and the line of memory.stat for cache that is dropped on demand.
MEMORY_FILES = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        # Also a card that is asleep, or that a container may not use.
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_table(path: Path) -> dict[str, int]:
    """Lines of the form `name 123`."""
    lines = (line.partition(" ") for line in read_text(path).splitlines())
    return {name: int(value) for name, _, value in lines if value.isdecimal()}


def has_pci_gpu(vendor: int, root: Path) -> bool:
    """Whether a display card or an accelerator of that maker is plugged in, with or without a driver."""
    return any(
        read_text(slot / "vendor") == f"{vendor:#06x}"
        and read_text(slot / "class").startswith(("0x03", "0x12"))
        for slot in (root / "sys/bus/pci/devices").glob("*")
    )


def cpu(root: Path = ROOT) -> Device:
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for limit, used in _memory_limits(root):
        total, free = min(total, limit), min(free, max(limit - used, 0))
    cores = min([len(psutil.Process().cpu_affinity()), *_core_limits(root)])
    return Device(kind="cpu", name=_name(root), total_bytes=total, free_bytes=free, cores=cores)


def _name(root: Path) -> str:
    model = re.search(r"^model name\s*: (.+)$", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return model[1] if model else f"{platform.machine()} CPU"


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    for controller, limit_file, use_file, cache_line in MEMORY_FILES:
        for group in _groups(root, controller):
            if limit := read_number(group / limit_file):
                cache = read_table(group / "memory.stat").get(cache_line, 0)
                yield limit, (read_number(group / use_file) or 0) - cache


def _core_limits(root: Path) -> Iterator[int]:
    for group in _groups(root, ""):
        quota, _, period = read_text(group / "cpu.max").partition(" ")
        if quota.isdecimal():
            yield math.ceil(int(quota) / int(period))
    for group in _groups(root, "cpu"):
        if microseconds := read_number(group / "cpu.cfs_quota_us"):
            yield math.ceil(microseconds / (read_number(group / "cpu.cfs_period_us") or 100_000))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, whose limits apply too. v2 names no controller."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controller / group for group in (own, *own.parents))
