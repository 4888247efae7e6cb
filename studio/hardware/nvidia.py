"""NVIDIA cards, through NVML: it needs no CUDA context, so looking takes no GPU memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from .device import Device, select
from .processor import cpu

VENDOR = 0x10DE


def visible_cards() -> list[Device]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask and mask.startswith("MIG-"):
        return _slice(mask.split(",")[0])
    return select(cards(), mask)


def cards() -> list[Device]:
    """Every card, in PCI order."""
    with _nvml() as running:
        count = pynvml.nvmlDeviceGetCount() if running else 0
        # A scheduler may deny this process some of the cards. CUDA does not number those.
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, number) for number in range(count)]
        allowed = [handle for handle in handles if handle is not None]
        return [_describe(handle, handle, index) for index, handle in enumerate(allowed)]


def driver_version() -> str | None:
    with _nvml() as running:
        return str(pynvml.nvmlSystemGetDriverVersion()) if running else None


def _slice(uuid: str) -> list[Device]:
    """One part of a card that MIG has divided. A process can use only one."""
    with _nvml() as running:
        part = _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid) if running else None
        if part is None:
            return []
        return [_describe(part, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part), None)]


def _describe(handle: Any, card: Any, index: int | None) -> Device:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    load = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, card)
    # A GPU without memory of its own, such as the GB10, reports none.
    total, free = (memory.total, memory.free) if memory else (cpu().total_bytes, cpu().free_bytes)
    return Device(
        kind="cuda",
        name=pynvml.nvmlDeviceGetName(handle),
        total_bytes=total,
        free_bytes=free,
        shares_ram=memory is None,
        capability=pynvml.nvmlDeviceGetCudaComputeCapability(card),
        busy_percent=load.gpu if load else None,
        index=index,
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
        pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
        temperature_celsius=_ask(_temperature, card),
        power_watts=_watts(_ask(pynvml.nvmlDeviceGetPowerUsage, card)),
        power_limit_watts=_watts(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, card)),
    )


def _temperature(card: Any) -> Any:
    return pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU)


def _watts(milliwatts: int | None) -> int | None:
    return None if milliwatts is None else round(milliwatts / 1000)


def _ask(question: Callable[[Any], Any], subject: Any) -> Any:
    """None where this card or this driver has no answer."""
    try:
        return question(subject)
    except pynvml.NVMLError:
        return None


@contextmanager
def _nvml() -> Iterator[bool]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        pynvml.nvmlShutdown()
