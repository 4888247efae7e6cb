"""What install.sh --dry-run chooses and says on each machine."""

import os

import pytest
from install_sandbox import AMD, INSTALLER, PYTORCH, Sandbox
from machines import MACHINES

# The index, and the warning or note if there is one.
CHOICES = {
    "no GPU": (f"{PYTORCH}/cpu", None),
    "RTX 4090": (f"{PYTORCH}/cu130", None),
    "RTX 4090, driver 550": (f"{PYTORCH}/cu126", None),
    "RTX 4090, no driver": (f"{PYTORCH}/cpu", "its driver is not running"),
    "RTX 5090, driver 570": (f"{PYTORCH}/cu128", None),
    "RTX 4090 and 5090": (f"{PYTORCH}/cu130", None),
    "V100": (f"{PYTORCH}/cu126", None),
    "V100, driver 470": (f"{PYTORCH}/cpu", "driver 470 is too old"),
    "GB10": (f"{PYTORCH}/cu130", None),
    "WSL2 with an RTX 4090": (f"{PYTORCH}/cu130", None),
    "WSL2 without NVIDIA": (f"{PYTORCH}/cpu", "An AMD card needs Linux itself"),
    "RTX 4090 and RX 7900 XTX": (f"{PYTORCH}/cu130", "--device amd chooses that one"),
    "RX 7900 XTX": (f"{PYTORCH}/rocm7.2", None),
    "RX 7900 XTX, ROCm 7.1": (f"{PYTORCH}/rocm7.1", None),
    "RX 7900 XTX, ROCm 6.2": (f"{PYTORCH}/rocm7.1", "ROCm 6.2 is older than 6.4"),
    "RX 7900 XTX, no /dev/kfd": (f"{PYTORCH}/rocm7.2", "/dev/kfd is missing"),
    "RX 7900 XTX after Ryzen graphics": (f"{PYTORCH}/rocm7.2", "export ROCR_VISIBLE_DEVICES=1\n"),
    "RX 6700 XT": (f"{AMD}/gfx103X-all", None),
    "RX 9070 XT": (f"{AMD}/gfx120X-all", None),
    "RX 5700 XT": (f"{PYTORCH}/cpu", "(gfx1010)"),
    "Radeon 780M": (f"{AMD}/gfx110X-all", None),
    "Ryzen AI 9 HX 370": (f"{AMD}/gfx1150", None),
    "Ryzen AI 7 350": (f"{AMD}/gfx1152", None),
    "Ryzen AI Max": (f"{AMD}/gfx1151", None),
    "Ryzen AI Max, 96 GB set aside": (f"{AMD}/gfx1151", None),
    "Steam Deck": (f"{PYTORCH}/cpu", "(gfx1033)"),
    "MI210": (f"{PYTORCH}/rocm7.1", None),
    "8 MI300X": (f"{PYTORCH}/rocm7.2", None),
    "MI300X in 8 partitions": (f"{PYTORCH}/rocm7.2", None),
    "container with the second of 2 MI300X": (f"{PYTORCH}/rocm7.2", None),
    "container without its Radeon": (f"{PYTORCH}/cpu", "--device /dev/kfd"),
}


def dry_run(sandbox, *options, **variables):
    return sandbox.run(INSTALLER, "--dry-run", *options, **variables)


@pytest.mark.parametrize("machine", MACHINES)
def test_each_machine_gets_its_torch(tmp_path, machine):
    sandbox = Sandbox(tmp_path, machine)
    index, remark = CHOICES[machine]
    result = dry_run(sandbox)
    assert result.returncode == 0
    assert f"torch:     {index}\n" in result.stdout
    assert remark in result.stdout if remark else "Warning" not in result.stdout
    assert ("UNSLOTH_FORCE_CPU=1" in result.stdout) == index.endswith("/cpu")
    assert "HSA_OVERRIDE" not in result.stdout
    assert not list(sandbox.home.iterdir())


@pytest.mark.parametrize(("device", "index"), [("amd", "rocm7.2"), ("nvidia", "cu130"), ("cpu", "cpu")])
def test_the_user_can_choose_the_device(tmp_path, device, index):
    assert (
        f"{PYTORCH}/{index}\n"
        in dry_run(Sandbox(tmp_path, "RTX 4090 and RX 7900 XTX"), "--device", device).stdout
    )


def test_installing_for_an_absent_card_needs_an_index(tmp_path):
    sandbox = Sandbox(tmp_path, "no GPU")
    refused = dry_run(sandbox, "--device", "amd")
    assert refused.returncode == 2 and "--torch-index" in refused.stdout
    allowed = dry_run(sandbox, "--device", "amd", "--torch-index", "https://mirror.example/rocm7.2/")
    assert "https://mirror.example/rocm7.2\n" in allowed.stdout and "FORCE_CPU" not in allowed.stdout


@pytest.mark.parametrize(
    ("masks", "trains_on"),
    [
        ({"HIP_VISIBLE_DEVICES": "0"}, "AMD gfx1036"),
        ({"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "0"}, "AMD gfx1100"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0b5a1f0c9d3e7a21"}, "AMD gfx1100"),
        ({"HIP_VISIBLE_DEVICES": "-1"}, "the CPU"),
        ({"ROCR_VISIBLE_DEVICES": ""}, "the CPU"),
    ],
)
def test_masks_decide_which_amd_card_counts(tmp_path, masks, trains_on):
    sandbox = Sandbox(tmp_path, "RX 7900 XTX after Ryzen graphics")
    assert f"Trains on: {trains_on}\n" in dry_run(sandbox, **masks).stdout


def test_amd_smi_gives_the_rocm_version_outside_opt(tmp_path):
    sandbox = Sandbox(tmp_path, "RX 7900 XTX")
    sandbox.stand_in(
        "amd-smi", "echo 'AMDSMI Tool: 26.1.0 | AMDSMI Library version: 26.1.0 | ROCm version: 7.1.0 | x'"
    )
    assert "AMD gfx1100, ROCm 7.1\n" in dry_run(sandbox).stdout


def test_a_leftover_override_is_named_and_does_not_mislead(tmp_path):
    output = dry_run(Sandbox(tmp_path, "Ryzen AI Max"), HSA_OVERRIDE_GFX_VERSION="11.0.0").stdout
    assert f"{AMD}/gfx1151" in output and "HSA_OVERRIDE_GFX_VERSION is set" in output


def test_no_access_to_kfd_gets_the_command_that_gives_it(tmp_path):
    sandbox = Sandbox(tmp_path, "RX 7900 XTX")
    (sandbox.root / "dev/kfd").chmod(0)
    # Root may open anything, until it gives up that right.
    as_user = ["/usr/bin/setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    assert "sudo usermod -aG render,video $USER" in sandbox.run(*as_user, INSTALLER, "--dry-run").stdout


def test_a_missing_compiler_is_named(tmp_path):
    sandbox = Sandbox(tmp_path, "RTX 4090")
    (sandbox.bin / "gcc").unlink()
    assert "no C compiler, which Triton needs" in dry_run(sandbox).stdout


@pytest.mark.parametrize(("system", "advice"), [("Darwin", "ssh -L"), ("MINGW64_NT-10.0", "wsl --install")])
def test_other_systems_are_told_at_once_what_to_do(tmp_path, system, advice):
    sandbox = Sandbox(tmp_path, "no GPU")
    sandbox.stand_in("uname", f"echo {system}")
    result = sandbox.run(INSTALLER)
    assert result.returncode == 1 and advice in result.stdout
    assert not list(sandbox.home.iterdir())


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ("https://example.com/team/tuneloft", "git+https://example.com/team/tuneloft"),
        ("https://example.com/tuneloft.git@v1", "git+https://example.com/tuneloft.git@v1"),
        ("git@example.com:team/tuneloft.git", "git+ssh://git@example.com/team/tuneloft.git"),
        (
            "https://example.com/tuneloft-1-py3-none-any.whl",
            "https://example.com/tuneloft-1-py3-none-any.whl",
        ),
    ],
)
def test_addresses_are_taken_as_people_copy_them(tmp_path, given, taken):
    assert f"Source:    {taken}\n" in dry_run(Sandbox(tmp_path, "no GPU"), given).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to install"),
        (["tuneloft"], "tuneloft is not a git URL, a wheel or a folder"),
        (["missing.whl"], "missing.whl is not"),
        (["a", "b"], "one source"),
        (["--fast"], "no option --fast"),
        (["--device"], "needs a value"),
        (["--device", "intel"], "not intel"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    result = Sandbox(tmp_path, "no GPU").pipe(*arguments)
    assert result.returncode == 2 and message in result.stdout
