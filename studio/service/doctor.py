"""What this machine is, whether it can train, and what to fix."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

from huggingface_hub.constants import HF_HUB_CACHE
from pydantic import BaseModel, computed_field

from ..errors import InputError
from ..files import nearest_existing
from ..grading.sandbox import sandbox_problem
from ..hardware import amd, nvidia
from ..hardware.detect import cpu, cpu_is_forced, gpus, torch_kind, training_device
from ..hardware.device import MASKS, Device
from ..hardware.processor import ROOT, has_pci_gpu, read_text
from ..home import Home
from ..models import llama_cpp

GB = 1024**3
PACKAGES = ("tuneloft", "torch", "unsloth", "transformers", "trl", "peft", "bitsandbytes")
BUILDS = {"cuda": "NVIDIA cards", "rocm": "AMD cards", "cpu": "the CPU alone"}
REINSTALL = "Run install.sh again: it picks the torch for this machine and says what stands in the way."
SELF_TEST_SECONDS = 300
# The checks of worker/jobs/self_test.py: what each is called here, and what helps when it fails.
SELF_TESTS = {
    "matrix_product": ("Matrix product", REINSTALL),
    "four_bit": ("4-bit decoding", f"Until this passes, choose LoRA and not QLoRA. {REINSTALL}"),
    "triton": ("Triton", "Install a C compiler and Python's headers: sudo apt install gcc python3-dev."),
}

Status = Literal["ok", "warning", "problem"]


class Diagnostic(BaseModel):
    topic: str
    # A problem stops training; a warning slows it, or may stop it later.
    status: Status
    message: str
    fix: str | None = None


class Diagnosis(BaseModel):
    # The visible GPUs, then the CPU.
    hardware: list[Device]
    trains_on: Device
    versions: dict[str, str]
    findings: list[Diagnostic]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)


def diagnose() -> Diagnosis:
    device = training_device()
    findings = [*check_gpus(), *check_compiler(device), *check_disks(), check_llama_cpp(), check_sandbox()]
    findings += self_test(device)
    return Diagnosis(hardware=[*gpus(), cpu()], trains_on=device, versions=versions(), findings=findings)


def versions() -> dict[str, str]:
    installed = {package.name.lower(): package.version for package in distributions()}
    found = {
        "python": platform.python_version(),
        **{name: installed.get(name, "missing") for name in PACKAGES},
        "NVIDIA driver": nvidia.driver_version(),
        "ROCm": _rocm_version(ROOT),
    }
    return {name: version for name, version in found.items() if version}


def check_gpus(root: Path = ROOT) -> Iterator[Diagnostic]:
    device, visible = training_device(root), gpus(root)
    if device.kind == "cpu":
        yield _why_no_gpu(visible, root)
        return
    memory = "of shared RAM" if device.shares_ram else "of memory"
    message = f"Training uses {device.name}, with {device.total_bytes / GB:.0f} GB {memory}."
    yield Diagnostic(topic="GPU", status="ok", message=message)
    if device.capability and device.capability < (7, 0):
        yield Diagnostic(
            topic="GPU",
            status="warning",
            message=f"{device.name} is older than Unsloth's kernels support (V100, T4, RTX 20).",
            fix="Choose another card with CUDA_VISIBLE_DEVICES, or the CPU with UNSLOTH_FORCE_CPU=1.",
        )
    if device.kind == "rocm":
        yield from _check_amd(device, visible, root)


def _why_no_gpu(visible: list[Device], root: Path) -> Diagnostic:
    status: Status = "warning"
    if visible and all(gpu.kind != torch_kind() for gpu in visible):
        # Unsloth refuses to start beside a GPU that it cannot drive, unless told to use the CPU.
        status = "warning" if cpu_is_forced() else "problem"
        message = (
            f"The installed torch is built for {BUILDS[torch_kind()]} and cannot drive {visible[0].name}."
        )
        fix = REINSTALL
    elif visible:
        message = f"UNSLOTH_FORCE_CPU=1 keeps training off {visible[0].name}."
        fix = f"Unset it. The installer sets it when no torch suits the card. {REINSTALL}"
    elif nvidia.cards() or amd.cards(root):
        masks = " ".join(f"{name}={os.environ[name]}" for name in MASKS if name in os.environ)
        message, fix = f"Every GPU is hidden by {masks}.", "Unset that, or name a card in it."
    elif (root / "proc/driver/nvidia/version").exists():
        status = "warning" if cpu_is_forced() else "problem"
        message = "NVIDIA's driver is loaded but shows no card."
        fix = "After a driver update, restart the machine. In a container, add --gpus all."
    elif has_pci_gpu(nvidia.VENDOR, root):
        message = "There is an NVIDIA card, but its driver is not running."
        fix = f"Install NVIDIA's driver and restart. {REINSTALL}"
    elif has_pci_gpu(amd.VENDOR, root):
        message = "There is an AMD card, but ROCm cannot see it."
        fix = "Run `sudo modprobe amdgpu`. In a container, add --device /dev/kfd --device /dev/dri."
    else:
        return Diagnostic(
            topic="GPU", status="ok", message="No GPU was found. Small models train on the CPU."
        )
    return Diagnostic(topic="GPU", status=status, message=message, fix=fix)


def _check_amd(device: Device, visible: list[Device], root: Path) -> Iterator[Diagnostic]:
    if not os.access(root / "dev/kfd", os.R_OK | os.W_OK):
        yield Diagnostic(
            topic="ROCm",
            status="problem",
            message="/dev/kfd cannot be opened, so nothing can compute on the GPU.",
            fix="Run `sudo usermod -aG render,video $USER`, then log out and in again. "
            "In a container, add --device /dev/kfd --device /dev/dri.",
        )
    if (rocm := _rocm_version(root)) and [int(part) for part in rocm.split(".")[:2]] < [6, 4]:
        yield Diagnostic(
            topic="ROCm",
            status="warning",
            message=f"ROCm {rocm} is older than 6.4, the oldest supported.",
            fix="Update to ROCm 7.2 with AMD's amdgpu-install, then restart.",
        )
    if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):
        yield Diagnostic(
            topic="ROCm",
            status="warning",
            message=f"HSA_OVERRIDE_GFX_VERSION={override} makes {device.architecture} pass for another chip.",
            fix=f"Unset it if it is yours: it can hang a card that torch has code for. {REINSTALL}",
        )
    own_cards = [gpu for gpu in visible if gpu.kind == "rocm" and gpu.architecture not in amd.INTEGRATED]
    if own_cards and device.architecture in amd.INTEGRATED:
        yield Diagnostic(
            topic="GPU",
            status="warning",
            message=f"The processor's own graphics come before {own_cards[0].name}.",
            fix=f"Start Tuneloft with ROCR_VISIBLE_DEVICES={own_cards[0].index}.",
        )


def _rocm_version(root: Path) -> str:
    return read_text(root / os.environ.get("ROCM_PATH", "opt/rocm") / ".info/version").partition("-")[0]


def check_compiler(device: Device) -> Iterator[Diagnostic]:
    missing = {}
    # The same search as Triton's.
    if not (shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")):
        missing["There is no C compiler"] = (
            "sudo apt install gcc (Debian, Ubuntu) or sudo dnf install gcc (Fedora)"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        python = f"python{sysconfig.get_python_version()}"
        missing["Python's headers are missing"] = (
            f"sudo apt install {python}-dev or sudo dnf install {python}-devel"
        )
    for what, command in missing.items():
        yield Diagnostic(
            topic="C compiler",
            status="warning" if device.kind == "cpu" else "problem",
            message=f"{what}, which Triton needs to train on a GPU.",
            fix=f"Run {command}.",
        )
    if not missing:
        yield Diagnostic(
            topic="C compiler", status="ok", message="A compiler and Python's headers are there."
        )


def check_disks() -> Iterator[Diagnostic]:
    places = [
        ("runs", Home.from_environment().jobs, "TUNELOFT_HOME"),
        ("models", Path(HF_HUB_CACHE), "HF_HOME"),
    ]
    for use, folder, variable in places:
        free = shutil.disk_usage(nearest_existing(folder)).free
        # A 16-bit model of 8B parameters takes 16 GB.
        status: Status = "problem" if free < GB else "warning" if free < 20 * GB else "ok"
        yield Diagnostic(
            topic="Disk",
            status=status,
            message=f"{free / GB:.1f} GB is free for {use}, in {folder}.",
            fix=None
            if status == "ok"
            else f"Free some space, or set {variable} to a folder on a larger disk.",
        )


def check_llama_cpp() -> Diagnostic:
    """Never a problem, since only GGUF export needs it."""
    topic, fix = "llama.cpp", llama_cpp.how_to_get_it()
    try:
        found = llama_cpp.find_llama_cpp()
    except InputError as error:
        return Diagnostic(topic=topic, status="warning", message=str(error))
    if found is None:
        return Diagnostic(
            topic=topic, status="warning", message="Not found. Only GGUF export needs it.", fix=fix
        )
    try:
        subprocess.run([found.server, "--version"], capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        message = f"Found {found.origin}, but `{found.server} --version` fails."
        return Diagnostic(topic=topic, status="warning", message=message, fix=fix)
    return Diagnostic(topic=topic, status="ok", message=f"Found {found.origin}.")


def check_sandbox() -> Diagnostic:
    """Never a problem, since only rewards that run the model's code need it."""
    if fix := sandbox_problem():
        message = "Rewards that run the model's code cannot be used."
        return Diagnostic(topic="Sandbox", status="warning", message=message, fix=fix)
    return Diagnostic(topic="Sandbox", status="ok", message="Rewards can run the model's code in it.")


def self_test(device: Device) -> Iterator[Diagnostic]:
    """Computes on the device, in another process: torch is large, and a bad GPU library crashes outright."""
    on_gpu = device.kind != "cpu"
    checks = [name for name in SELF_TESTS if on_gpu or name != "triton"]
    command = [
        sys.executable,
        "-P",
        "-m",
        "tuneloft.worker.jobs.self_test",
        "cuda" if on_gpu else "cpu",
        *checks,
    ]
    environment = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ}
    try:
        process = subprocess.run(command, env=environment, capture_output=True, timeout=SELF_TEST_SECONDS)
        output = process.stdout
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        unfinished = f"the test ended with status {process.returncode}. {last_line}".strip()
    except subprocess.TimeoutExpired as timeout:
        output, unfinished = timeout.stdout or b"", f"no answer in {SELF_TEST_SECONDS} seconds"
    # Libraries print too.
    results = [json.loads(line) for line in output.splitlines() if line.startswith(b'{"check"')]
    errors = {result["check"]: result["error"] for result in results}
    for name in checks:
        topic, fix = SELF_TESTS[name]
        if error := errors.get(name, unfinished):
            yield Diagnostic(
                topic=topic, status="problem", message=f"Failed on {device.name}: {error}", fix=fix
            )
            # The later checks would fail for the same reason.
            return
        yield Diagnostic(topic=topic, status="ok", message=f"Works on {device.name}.")
