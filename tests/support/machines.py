"""Machines as Linux shows them in /sys, /dev and /opt, and as NVIDIA's driver reports them.

The trees follow the kernel's layout and formats; they are not captures of real machines.
"""

from dataclasses import dataclass, field
from pathlib import Path

GB = 1024**3
MB = 1024**2


@dataclass
class Amd:
    target: int
    device_id: int
    address: str
    vram: int
    gtt: int = 16 * GB
    unique_id: int = 0
    product_name: str = ""
    partitions: int = 1
    # A container that was not given the card cannot read its node.
    readable: bool = True


@dataclass
class Nvidia:
    name: str
    capability: tuple[int, int]
    address: str
    memory: int | None
    uuid: str = "GPU-8f6c1d2e-77aa-4b0c-9d31-52e4a6b7c8d9"


@dataclass
class Machine:
    # In the order of the KFD nodes.
    amd: list[Amd] = field(default_factory=list)
    nvidia: list[Nvidia] = field(default_factory=list)
    nvidia_driver: str | None = None
    rocm: str | None = None
    kfd: bool = True
    wsl: bool = False


RTX_4090 = Nvidia("NVIDIA GeForce RTX 4090", (8, 9), "0000:01:00.0", 24 * GB)
RTX_5090 = Nvidia("NVIDIA GeForce RTX 5090", (12, 0), "0000:02:00.0", 32 * GB, "GPU-11aa22bb-0c0d-4e0f")
V100 = Nvidia("Tesla V100-SXM2-16GB", (7, 0), "0000:3b:00.0", 16 * GB)
RX_7900_XTX = Amd(110000, 0x744C, "0000:03:00.0", 24 * GB, unique_id=0x0B5A1F0C9D3E7A21)
RYZEN_GRAPHICS = Amd(100306, 0x164E, "0000:12:00.0", 512 * MB)
MI300X = [
    Amd(
        90402,
        0x74A1,
        f"0000:{bus}:00.0",
        192 * GB,
        unique_id=0xA0 + n,
        product_name="AMD Instinct MI300X OAM",
    )
    for n, bus in enumerate(["75", "05", "65", "15", "f5", "85", "e5", "95"])
]

MACHINES = {
    "no GPU": Machine(),
    "RTX 4090": Machine(nvidia=[RTX_4090], nvidia_driver="580.95.05"),
    "RTX 4090, driver 550": Machine(nvidia=[RTX_4090], nvidia_driver="550.163.01"),
    "RTX 4090, no driver": Machine(nvidia=[RTX_4090]),
    "RTX 5090, driver 570": Machine(nvidia=[RTX_5090], nvidia_driver="570.172.08"),
    "RTX 4090 and 5090": Machine(nvidia=[RTX_4090, RTX_5090], nvidia_driver="590.44.01"),
    "V100": Machine(nvidia=[V100], nvidia_driver="580.95.05"),
    "V100, driver 470": Machine(nvidia=[V100], nvidia_driver="470.256.02"),
    "GB10": Machine(nvidia=[Nvidia("NVIDIA GB10", (12, 1), "000f:01:00.0", None)], nvidia_driver="580.95.05"),
    "WSL2 with an RTX 4090": Machine(nvidia=[RTX_4090], nvidia_driver="581.57", wsl=True),
    "WSL2 without NVIDIA": Machine(wsl=True),
    "RTX 4090 and RX 7900 XTX": Machine([RX_7900_XTX], [RTX_4090], nvidia_driver="580.95.05"),
    "RX 7900 XTX": Machine([RX_7900_XTX]),
    "RX 7900 XTX, ROCm 7.1": Machine([RX_7900_XTX], rocm="7.1.1"),
    "RX 7900 XTX, ROCm 6.2": Machine([RX_7900_XTX], rocm="6.2.4-139"),
    "RX 7900 XTX, no /dev/kfd": Machine([RX_7900_XTX], kfd=False),
    "RX 7900 XTX after Ryzen graphics": Machine([RYZEN_GRAPHICS, RX_7900_XTX]),
    "RX 6700 XT": Machine([Amd(100301, 0x73DF, "0000:0a:00.0", 12 * GB)]),
    "RX 9070 XT": Machine([Amd(120001, 0x7550, "0000:03:00.0", 16 * GB)], rocm="7.2.0"),
    "RX 5700 XT": Machine([Amd(100100, 0x731F, "0000:0a:00.0", 8 * GB)]),
    "Radeon 780M": Machine([Amd(110003, 0x15BF, "0000:c4:00.0", 2 * GB)]),
    "Ryzen AI 9 HX 370": Machine([Amd(110500, 0x150E, "0000:c5:00.0", 512 * MB)]),
    "Ryzen AI 7 350": Machine([Amd(110502, 0x1114, "0000:c4:00.0", 512 * MB)]),
    "Ryzen AI Max": Machine([Amd(110501, 0x1586, "0000:c5:00.0", 512 * MB, gtt=62 * GB)]),
    "Ryzen AI Max, 96 GB set aside": Machine([Amd(110501, 0x1586, "0000:c5:00.0", 96 * GB)]),
    "Steam Deck": Machine([Amd(100303, 0x163F, "0000:04:00.0", GB, gtt=7 * GB)]),
    "MI210": Machine([Amd(90010, 0x740F, "0001:43:00.0", 64 * GB)], rocm="6.4.3-128"),
    "8 MI300X": Machine(MI300X, rocm="7.2.1"),
    "MI300X in 8 partitions": Machine([Amd(90402, 0x74A1, "0000:05:00.0", 192 * GB, partitions=8)]),
    "container with the second of 2 MI300X": Machine(
        [Amd(90402, 0x74A1, "0000:75:00.0", 192 * GB, readable=False), MI300X[1]]
    ),
    "container without its Radeon": Machine(
        [Amd(110000, 0x744C, "0000:03:00.0", 24 * GB, readable=False)], kfd=False
    ),
}


def build(machine: Machine, root: Path) -> Path:
    _pci_device(root, "0000:00:00.0", vendor=0x1022, device=0x14D8, pci_class=0x060000)
    if machine.wsl:
        write(root / "dev/dxg", "")
        return root
    for card in machine.nvidia:
        _pci_device(root, card.address, vendor=0x10DE, device=0x2684, pci_class=0x030000)
    if machine.nvidia_driver:
        write(root / "sys/module/nvidia/version", machine.nvidia_driver)
        write(root / "proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX {machine.nvidia_driver}")
    if machine.amd:
        _amd_cards(root, machine.amd)
    if machine.amd and machine.kfd:
        write(root / "dev/kfd", "")
    if machine.rocm:
        write(root / "opt/rocm/.info/version", machine.rocm)
    return root


def vram_used(card: Amd) -> int:
    """Different on each bus, so that a mix-up of cards shows."""
    return int(card.address[5:7], 16) * MB


def write(path: Path, text) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")
    return path


def _pci_device(root, address, vendor, device, pci_class):
    folder = root / f"sys/devices/pci{address[:7]}" / address
    for name, value in {
        "vendor": f"{vendor:#06x}",
        "device": f"{device:#06x}",
        "class": f"{pci_class:#08x}",
    }.items():
        write(folder / name, value)
    _link(root / "sys/bus/pci/devices" / address, folder)
    return folder


def _amd_cards(root, cards):
    # The DRM numbers go by PCI address, whatever the order of the KFD nodes.
    for number, card in enumerate(sorted(cards, key=lambda card: card.address)):
        instinct = card.target < 100000
        folder = _pci_device(root, card.address, 0x1002, card.device_id, 0x120000 if instinct else 0x030000)
        _link(root / f"sys/class/drm/card{number}/device", folder)
        write(root / f"sys/class/drm/card{number}-DP-1/status", "disconnected")
        write(folder / "mem_info_vram_total", card.vram)
        write(folder / "mem_info_vram_used", vram_used(card))
        write(folder / "mem_info_gtt_total", card.gtt)
        write(folder / "mem_info_gtt_used", GB)
        write(folder / "gpu_busy_percent", 40 + number)
        sensors = ("temp2_input", "power1_input") if instinct else ("temp1_input", "power1_average")
        for name, value in zip((*sensors, "power1_cap"), (61_000, 212_000_000, 300_000_000), strict=True):
            write(folder / f"hwmon/hwmon{number}" / name, value)
        if card.product_name:
            write(folder / "product_name", card.product_name)

    _link(root / "sys/class/kfd/kfd", root / "sys/devices/virtual/kfd/kfd")
    nodes = root / "sys/devices/virtual/kfd/kfd/topology/nodes"
    # Each CPU socket is a node too, and they come first.
    sockets = 4 if len(cards) == 8 else 1
    properties = [_properties(cpu_cores_count=32)] * sockets
    properties += [_gpu_properties(card, part) for card in cards for part in range(card.partitions)]
    for number, text in enumerate(properties):
        if text is None:
            # Permissions do not stop root, but no one can read a folder as a file.
            (nodes / f"{number}/properties").mkdir(parents=True)
        else:
            write(nodes / f"{number}/properties", text)


def _gpu_properties(card, partition):
    if not card.readable:
        return None
    domain, bus, _ = card.address.split(":")
    return _properties(
        simd_count=192,
        wave_front_size=32,
        gfx_target_version=card.target,
        vendor_id=4098,
        device_id=card.device_id,
        location_id=int(bus, 16) << 8 | partition,
        domain=int(domain, 16),
        drm_render_minor=128,
        unique_id=card.unique_id,
    )


def _properties(**values):
    names = """cpu_cores_count simd_count mem_banks_count caches_count io_links_count p2p_links_count
        cpu_core_id_base simd_id_base max_waves_per_simd lds_size_in_kb gds_size_in_kb num_gws wave_front_size
        array_count simd_arrays_per_engine cu_per_simd_array simd_per_cu max_slots_scratch_cu
        gfx_target_version vendor_id device_id location_id domain drm_render_minor hive_id num_sdma_engines"""
    return "\n".join(f"{name} {value}" for name, value in (dict.fromkeys(names.split(), 0) | values).items())


def _link(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)
