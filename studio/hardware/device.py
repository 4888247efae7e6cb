"""One thing to train on."""

from typing import Literal

from pydantic import BaseModel

Kind = Literal["cuda", "rocm", "cpu"]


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
