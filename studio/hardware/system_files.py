"""The kernel's small files in /sys and /proc. Which of them exist depends on the driver and the card."""

from pathlib import Path

ROOT = Path("/")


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
