"""AMD cards, from the kernel's own files: they are there with or without ROCm's tools."""

import os
from collections import Counter
from pathlib import Path

from .device import Device, select
from .processor import ROOT, cpu, read_number, read_table, read_text

VENDOR = 0x1002
# Graphics that are part of a processor (APUs). install.sh has the same list.
INTEGRATED = {f"gfx{chip}" for chip in ("902", "90c", 1033, 1035, 1036, 1037, 1103, 1150, 1151, 1152, 1153)}


def visible_cards(root: Path = ROOT) -> list[Device]:
    # ROCR filters first. HIP's mask counts within what is left, and outranks CUDA's.
    left = select(cards(root), os.environ.get("ROCR_VISIBLE_DEVICES"))
    return select(left, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))


def cards(root: Path = ROOT) -> list[Device]:
    """Every card in ROCm's order, which need not be the order of card0, card1 and so on."""
    folders = sorted((root / "sys/class/kfd/kfd/topology/nodes").glob("*"), key=lambda node: int(node.name))
    nodes = [read_table(folder / "properties") for folder in folders]
    nodes = [node for node in nodes if node.get("vendor_id") == VENDOR and node.get("gfx_target_version")]
    partitions = Counter(_pci_address(node) for node in nodes)
    return [_describe(node, index, partitions[_pci_address(node)], root) for index, node in enumerate(nodes)]


def _describe(node: dict[str, int], index: int, partitions: int, root: Path) -> Device:
    card = root / "sys/bus/pci/devices" / _pci_address(node)
    architecture = _architecture(node["gfx_target_version"])
    total, free = _memory(card, "vram")
    shared_total, shared_free = _memory(card, "gtt")
    # An APU's "VRAM" is what the firmware set aside. The driver uses RAM (GTT) where that is larger.
    shares_ram = architecture in INTEGRATED and shared_total > total
    if shares_ram:
        total, free = shared_total, min(shared_free, cpu(root).free_bytes)
    return Device(
        kind="rocm",
        name=read_text(card / "product_name") or f"AMD Radeon ({architecture})",
        architecture=architecture,
        total_bytes=total // partitions,
        free_bytes=free // partitions,
        shares_ram=shares_ram,
        busy_percent=read_number(card / "gpu_busy_percent"),
        index=index,
        uuid=f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else None,
        pci_address=_pci_address(node),
        # An MI300 has only the second sensor of each pair.
        temperature_celsius=_sensor(card, 1000, "temp1_input", "temp2_input"),
        power_watts=_sensor(card, 10**6, "power1_average", "power1_input"),
        power_limit_watts=_sensor(card, 10**6, "power1_cap"),
    )


def _sensor(card: Path, per_unit: int, *names: str) -> int | None:
    readings = (read_number(file) for name in names for file in card.glob(f"hwmon/*/{name}"))
    return next((round(reading / per_unit) for reading in readings if reading is not None), None)


def _architecture(version: int) -> str:
    """110501 is gfx1151, and 90010 is gfx90a."""
    return f"gfx{version // 10000}{version // 100 % 100}{version % 100:x}"


def _pci_address(node: dict[str, int]) -> str:
    # The last three bits number the partitions of an Instinct card, which are all one PCI function.
    bus, slot = divmod(node["location_id"] >> 3, 32)
    return f"{node['domain']:04x}:{bus:02x}:{slot:02x}.0"


def _memory(card: Path, pool: str) -> tuple[int, int]:
    total = read_number(card / f"mem_info_{pool}_total") or 0
    return total, max(total - (read_number(card / f"mem_info_{pool}_used") or 0), 0)
