"""One thing to train on."""

from typing import Literal

from pydantic import BaseModel


class Device(BaseModel):
    kind: Literal["cuda", "rocm", "cpu"]
    name: str
    # A GPU's own memory; RAM for a CPU; shared memory for an APU.
    total_bytes: int
    free_bytes: int
    # NVIDIA's compute capability, such as (7, 5) for a T4.
    capability: tuple[int, int] | None = None
    cores: int | None = None
