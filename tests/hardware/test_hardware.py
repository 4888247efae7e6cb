"""Telemetry and the doctor, on the machines of machines.py."""

import sys
import sysconfig
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from machines import GB, MACHINES, MB, build, vram_used, write

from tuneloft.hardware import detect
from tuneloft.hardware.detect import cpu, gpus, training_device
from tuneloft.service import doctor

RAM, FREE_RAM = 128 * GB, 100 * GB


@pytest.fixture
def on(tmp_path, monkeypatch):
    """Puts the test on a machine, with a build of torch and some variables. Gives the machine's root."""

    def enter(name, torch="2.11.0+cu130", **variables):
        for variable in (*doctor.MASKS, "UNSLOTH_FORCE_CPU", "HSA_OVERRIDE_GFX_VERSION", "ROCM_PATH"):
            monkeypatch.delenv(variable, raising=False)
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        for function, stand_in in _nvml(MACHINES[name]).items():
            monkeypatch.setattr(pynvml, f"nvml{function}", stand_in)
        monkeypatch.setattr(detect, "version", lambda _: torch)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=RAM, available=FREE_RAM))
        detect.torch_kind.cache_clear()
        return build(MACHINES[name], tmp_path)

    yield enter
    detect.torch_kind.cache_clear()


def _nvml(machine):
    def start():
        if not machine.nvidia_driver:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    def memory(card):
        if card.memory is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=card.memory, free=card.memory - GB)

    return {
        "Init": start,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(machine.nvidia),
        "DeviceGetHandleByIndex": lambda index: machine.nvidia[index],
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=7),
        "DeviceGetTemperature": lambda card, sensor: 61,
        "DeviceGetPowerUsage": lambda card: 212_300,
        "DeviceGetEnforcedPowerLimit": lambda card: 300_000,
        "DeviceGetCudaComputeCapability": lambda card: card.capability,
        "DeviceGetPciInfo": lambda card: SimpleNamespace(
            domain=int(card.address[:4], 16), bus=int(card.address[5:7], 16), device=0
        ),
    }


@pytest.mark.parametrize("name", MACHINES)
def test_every_usable_card_is_found_at_its_address(on, name):
    machine = MACHINES[name]
    expected = [card.address for card in machine.nvidia if machine.nvidia_driver]
    expected += [card.address for card in machine.amd if card.readable for _ in range(card.partitions)]
    assert [gpu.pci_address for gpu in gpus(on(name))] == expected


@pytest.mark.parametrize("name", ["RTX 4090", "RX 7900 XTX", "8 MI300X"])
def test_temperature_is_in_degrees_and_power_in_watts(on, name):
    gpu = gpus(on(name))[0]
    assert (gpu.temperature_celsius, gpu.power_watts, gpu.power_limit_watts) == (61, 212, 300)


def test_amd_figures_belong_to_the_card_whatever_its_drm_number(on):
    found = gpus(on("8 MI300X"))
    assert [gpu.total_bytes - gpu.free_bytes for gpu in found] == list(
        map(vram_used, MACHINES["8 MI300X"].amd)
    )
    assert [gpu.busy_percent for gpu in found] == [43, 40, 42, 41, 47, 44, 46, 45]
    assert found[0].name == "AMD Instinct MI300X OAM"


@pytest.mark.parametrize(
    ("name", "architecture", "total", "free", "shares_ram"),
    [
        ("RX 7900 XTX", "gfx1100", 24 * GB, 24 * GB - 3 * MB, False),
        ("RX 6700 XT", "gfx1031", 12 * GB, 12 * GB - 10 * MB, False),
        ("MI210", "gfx90a", 64 * GB, 64 * GB - 0x43 * MB, False),
        ("MI300X in 8 partitions", "gfx942", 24 * GB, 24 * GB - 5 * MB // 8, False),
        ("Ryzen AI Max", "gfx1151", 62 * GB, 61 * GB, True),
        ("Ryzen AI Max, 96 GB set aside", "gfx1151", 96 * GB, 96 * GB - 0xC5 * MB, False),
        ("RTX 4090", None, 24 * GB, 23 * GB, False),
    ],
)
def test_memory_is_the_pool_that_torch_uses(on, name, architecture, total, free, shares_ram):
    gpu = gpus(on(name))[0]
    assert (gpu.architecture, gpu.total_bytes, gpu.free_bytes) == (architecture, total, free)
    assert gpu.shares_ram == shares_ram


def test_shared_memory_is_free_only_as_far_as_ram_is(on, monkeypatch):
    root = on("Ryzen AI Max")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=RAM, available=5 * GB))
    assert gpus(root)[0].free_bytes == 5 * GB


def test_an_nvidia_gpu_without_memory_of_its_own_has_the_ram(on):
    (gpu,) = gpus(on("GB10"))
    assert gpu.shares_ram and gpu.total_bytes == cpu().total_bytes


def test_figures_are_live_and_a_sleeping_card_has_no_load(on):
    root = on("RX 7900 XTX")
    assert gpus(root)[0].busy_percent == 40
    write(root / "sys/class/drm/card0/device/mem_info_vram_used", 20 * GB)
    (root / "sys/class/drm/card0/device/gpu_busy_percent").unlink()
    assert (gpus(root)[0].free_bytes, gpus(root)[0].busy_percent) == (4 * GB, None)


@pytest.mark.parametrize(
    ("name", "masks", "indexes"),
    [
        ("8 MI300X", {"ROCR_VISIBLE_DEVICES": "6,2,4", "HIP_VISIBLE_DEVICES": "2,0"}, [4, 6]),
        ("8 MI300X", {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "5"}, [1]),
        ("8 MI300X", {"CUDA_VISIBLE_DEVICES": "5"}, [5]),
        ("8 MI300X", {"ROCR_VISIBLE_DEVICES": "GPU-00000000000000a3"}, [3]),
        ("8 MI300X", {"HIP_VISIBLE_DEVICES": "0,9,1"}, [0]),
        ("RTX 4090 and 5090", {"CUDA_VISIBLE_DEVICES": "1, 0"}, [1, 0]),
        ("RTX 4090 and 5090", {"CUDA_VISIBLE_DEVICES": "GPU-11aa"}, [1]),
        ("RTX 4090 and 5090", {"CUDA_VISIBLE_DEVICES": ""}, []),
        ("RTX 4090 and 5090", {"CUDA_VISIBLE_DEVICES": "-1"}, []),
    ],
)
def test_masks_are_honoured(on, name, masks, indexes):
    assert [gpu.index for gpu in gpus(on(name, **masks))] == indexes


@pytest.mark.parametrize(
    ("torch", "variables", "kind"),
    [
        ("2.11.0", {}, "cuda"),
        ("2.11.0+rocm7.2", {}, "rocm"),
        ("2.11.0+cpu", {}, "cpu"),
        ("2.11.0+cu130", {"UNSLOTH_FORCE_CPU": "1"}, "cpu"),
    ],
)
def test_training_goes_to_the_card_that_torch_can_drive(on, torch, variables, kind):
    assert training_device(on("RTX 4090 and RX 7900 XTX", torch, **variables)).kind == kind


CGROUP_V2 = {
    "proc/self/cgroup": "0::/slurm/job_7",
    "sys/fs/cgroup/slurm/job_7/memory.max": "max",
    "sys/fs/cgroup/slurm/job_7/cpu.max": "50000 100000",
    "sys/fs/cgroup/slurm/cpu.max": "max 100000",
    "sys/fs/cgroup/slurm/memory.max": 8 * GB,
    "sys/fs/cgroup/slurm/memory.current": 7 * GB,
    "sys/fs/cgroup/slurm/memory.stat": f"anon {2 * GB}\ninactive_file {5 * GB}",
}
# A container sees its own group at the top, under the name that the host gives it.
CGROUP_V1 = {
    "proc/self/cgroup": "9:memory:/docker/3f2a\n4:cpu,cpuacct:/docker/3f2a",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 7 * GB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {5 * GB}",
}


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_V1])
def test_a_container_gets_its_limits_and_cache_counts_as_free(on, files):
    root = on("no GPU")
    assert (cpu(root).total_bytes, cpu(root).free_bytes) == (RAM, FREE_RAM)
    for path, text in files.items():
        write(root / path, text)
    assert (cpu(root).total_bytes, cpu(root).free_bytes, cpu(root).cores) == (8 * GB, 6 * GB, 1)


ROCM = "2.11.0+rocm7.2"


@pytest.mark.parametrize(
    ("name", "torch", "variables", "status", "words"),
    [
        ("no GPU", "2.11.0", {}, "ok", "train on the CPU"),
        ("RTX 4090", "2.11.0", {}, "ok", "RTX 4090, with 24 GB"),
        ("Ryzen AI Max", ROCM, {}, "ok", "62 GB of shared RAM"),
        ("RX 7900 XTX", "2.11.0", {}, "problem", "built for NVIDIA cards and cannot drive AMD Radeon"),
        ("RTX 4090", "2.11.0+cpu", {}, "problem", "cannot drive NVIDIA GeForce RTX 4090"),
        ("RTX 4090", "2.11.0+cpu", {"UNSLOTH_FORCE_CPU": "1"}, "warning", "cannot drive"),
        ("RTX 4090", "2.11.0", {"UNSLOTH_FORCE_CPU": "1"}, "warning", "UNSLOTH_FORCE_CPU=1 keeps"),
        ("RTX 4090", "2.11.0", {"CUDA_VISIBLE_DEVICES": "3"}, "warning", "hidden by CUDA_VISIBLE_DEVICES=3"),
        ("RTX 4090, no driver", "2.11.0+cpu", {}, "warning", "its driver is not running"),
        ("container without its Radeon", ROCM, {}, "warning", "--device /dev/kfd"),
        ("RX 7900 XTX, no /dev/kfd", ROCM, {}, "problem", "usermod -aG render,video"),
        ("RX 7900 XTX, ROCm 6.2", ROCM, {}, "warning", "ROCm 6.2.4 is older than 6.4"),
        ("RX 7900 XTX after Ryzen graphics", ROCM, {}, "warning", "ROCR_VISIBLE_DEVICES=1"),
        ("Ryzen AI Max", ROCM, {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, "warning", "gfx1151 pass for"),
    ],
)
def test_the_doctor_explains_the_machine(on, name, torch, variables, status, words):
    *others, finding = doctor.check_gpus(on(name, torch, **variables))
    assert finding.status == status and words in f"{finding.message} {finding.fix}"
    assert all(other.status == "ok" for other in others)


def test_the_doctor_names_a_missing_compiler_and_headers(on, monkeypatch):
    root = on("RTX 4090", PATH="", CC="gcc")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(root))
    compiler, headers = doctor.check_compiler(training_device(root))
    assert (compiler.status, headers.status) == ("problem", "problem")
    assert "no C compiler" in compiler.message and "install gcc" in compiler.fix
    assert "headers" in headers.message and "-dev" in headers.fix
    assert {finding.status for finding in doctor.check_compiler(cpu())} == {"warning"}


@pytest.mark.parametrize(("free", "status"), [(GB // 2, "problem"), (5 * GB, "warning"), (50 * GB, "ok")])
def test_the_doctor_weighs_the_disk(tmp_path, monkeypatch, free, status):
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path))
    monkeypatch.setattr(doctor.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert {finding.status for finding in doctor.check_disks()} == {status}


def test_the_doctor_survives_a_crash_in_a_gpu_library(tmp_path, monkeypatch):
    script = """echo '{"check": "matrix_product", "error": null}'; echo 'Memory access fault' >&2; exit 134"""
    write(tmp_path / "python", f"#!/bin/sh\n{script}").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    product, four_bit = doctor.self_test(cpu())
    assert (product.status, four_bit.status) == ("ok", "problem")
    assert "status 134. Memory access fault" in four_bit.message


@pytest.mark.slow
def test_the_doctor_computes_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path))
    report = doctor.diagnose()
    statuses = {finding.topic: finding.status for finding in report.findings}
    assert statuses["Matrix product"] == statuses["4-bit decoding"] == "ok"
    assert report.versions["torch"].startswith("2.11.")
    assert report.model_dump()["ok"] == ("problem" not in statuses.values())
