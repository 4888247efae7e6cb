"""How fast devices are, and cards to plan for without owning them."""

from dataclasses import dataclass
from typing import Literal

from ..hardware.device import Device
from ..units import GIB


@dataclass(frozen=True)
class Speed:
    # Sustained 16-bit matrix products with 32-bit sums, and memory traffic.
    flops: float
    bytes_per_second: float
    known: bool = True


@dataclass(frozen=True)
class Card:
    device: Device


# Part of a name: TFLOP/s and GB/s, at about four fifths of the makers' peak figures. The longest match wins.
_SPEEDS = {
    "T4": (25, 250),
    "V100": (90, 750),
    "L4": (55, 250),
    "L40": (170, 700),
    "A10": (65, 480),
    "A100": (250, 1500),
    "A6000": (110, 620),
    "H100": (680, 2800),
    "H200": (680, 3900),
    "B200": (1400, 6400),
    "3060": (23, 290),
    "3070": (36, 360),
    "3080": (52, 610),
    "3090": (64, 750),
    "4060": (28, 220),
    "4070": (54, 400),
    "4080": (90, 570),
    "4090": (150, 820),
    "5080": (105, 770),
    "5090": (200, 1430),
    "7900": (85, 760),
    "Strix Halo": (30, 200),
    "8060S": (30, 200),
    "MI300": (600, 4000),
}
_CPU_CORE_FLOPS = 6e10


def speed_of(device: Device) -> Speed:
    if device.kind == "cpu":
        # Small products stop gaining from more cores.
        return Speed(_CPU_CORE_FLOPS * min(device.cores or 1, 32) ** 0.85, 15e9)
    name = max((name for name in _SPEEDS if name in device.name), key=len, default=None)
    teraflops, gigabytes = _SPEEDS[name] if name else (50, 400)
    return Speed(teraflops * 1e12, gigabytes * 1e9, known=name is not None)


def link_speed(device: Device, nodes: int) -> float:
    """Bytes a second between ranks. Data-centre cards are taken to have a fast network card each."""
    if device.kind == "cpu":
        return 1e9
    if speed_of(device).bytes_per_second < 1e12 or "RTX" in device.name:
        return 12e9 if nodes == 1 else 3e9
    return 150e9


def _card(
    name: str, gib: float, kind: Literal["cuda", "rocm"], capability: tuple[int, int] | None = None
) -> Card:
    size = int(gib * GIB)
    return Card(Device(kind=kind, name=name, total_bytes=size, free_bytes=size, capability=capability))


CARDS = {
    "t4": _card("NVIDIA T4", 15, "cuda", (7, 5)),
    "rtx-3060": _card("NVIDIA RTX 3060", 12, "cuda", (8, 6)),
    "rtx-4090": _card("NVIDIA RTX 4090", 24, "cuda", (8, 9)),
    "rx-7900-xtx": _card("AMD Radeon RX 7900 XTX", 24, "rocm"),
    "strix-halo": _card("AMD Strix Halo (96 GiB shared)", 96, "rocm"),
    "h100": _card("NVIDIA H100", 79.6, "cuda", (9, 0)),
    "mi300x": _card("AMD Instinct MI300X", 192, "rocm"),
}
