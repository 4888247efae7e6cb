"""One thing to train on, and the masks that hide some. The GPU runtimes obey those; NVML and sysfs do not."""

from typing import Literal

from pydantic import BaseModel

Kind = Literal["cuda", "rocm", "cpu"]
MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class Device(BaseModel):
    kind: Kind
    name: str
    # A GPU's own memory; RAM for a CPU; shared memory for an APU.
    total_bytes: int
    free_bytes: int
    # NVIDIA's compute capability, such as (7, 5) for a T4.
    capability: tuple[int, int] | None = None
    # AMD's instruction set, such as gfx1151 for a Ryzen AI Max.
    architecture: str | None = None
    cores: int | None = None
    # The GPU works in the computer's RAM, so it competes with every other program.
    shares_ram: bool = False
    busy_percent: int | None = None
    # The number that CUDA_VISIBLE_DEVICES (in PCI order) or ROCR_VISIBLE_DEVICES knows the card by.
    index: int | None = None
    uuid: str | None = None
    pci_address: str | None = None
    temperature_celsius: int | None = None
    power_watts: int | None = None
    power_limit_watts: int | None = None


def select(devices: list[Device], mask: str | None) -> list[Device]:
    """The devices that a mask names, in its order. Like the runtimes, stop at the first bad entry."""
    if mask is None:
        return devices
    chosen: list[Device] = []
    for entry in mask.split(","):
        device = _named(devices, entry.strip())
        if device is None or device in chosen:
            break
        chosen.append(device)
    return chosen


def _named(devices: list[Device], entry: str) -> Device | None:
    if entry.isdecimal():
        return devices[int(entry)] if int(entry) < len(devices) else None
    # The start of a UUID is enough when only one card has it.
    matches = [device for device in devices if entry and (device.uuid or "").startswith(entry)]
    return matches[0] if len(matches) == 1 else None
