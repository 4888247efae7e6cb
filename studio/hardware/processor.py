"""The CPU and its RAM, within the limits that a container or a scheduler sets."""

import math
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from .device import Device
from .system_files import ROOT, read_number, read_table, read_text

# For cgroup v2 and v1: the limit, the use, and the line of memory.stat for cache that is dropped on demand.
MEMORY_FILES = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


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
