"""Masks such as CUDA_VISIBLE_DEVICES. The GPU runtimes obey them; NVML and sysfs do not."""

from .device import Device

MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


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
