"""install.sh from start to end, under a home folder whose name has a space and a quote."""

import hashlib
import re
import shutil
import subprocess

import pytest
from install_sandbox import AMD, INSTALLER, PYTORCH, UV, Sandbox, make_wheel
from machines import write


@pytest.fixture
def machine(tmp_path):
    def make(name):
        sandbox = Sandbox(tmp_path, name)
        sandbox.fill_default_index()
        return sandbox

    return make


@pytest.fixture
def laptop(machine):
    sandbox = machine("no GPU")
    sandbox.add_torch_index(f"{PYTORCH}/cpu", "cpu")
    return sandbox


def test_a_wheel_is_installed_checked_and_opened(laptop):
    output = laptop.install(laptop.tuneloft_wheel().relative_to(laptop.folder))
    assert output.index("tuneloft first ['doctor']") < output.index("tuneloft first []")
    assert "add this line to your shell's profile" in output
    # The wheel's own constraints hold Unsloth at 1.0, though 2.0 is out, and move torch's sympy up.
    versions = {"tuneloft": "1.0", "unsloth": "1.0", "sympy": "1.14", "triton": "3.6.0"}
    assert laptop.installed() == versions | {"torch": "2.11.0+cpu", "torchvision": "0.26.0+cpu"}
    assert "['train', 'my recipe.yaml']" in laptop.run(laptop.launcher, "train", "my recipe.yaml").stdout
    assert not list((laptop.folder / "temporary files").glob("tmp.*"))


@pytest.mark.parametrize("kind", ["clone", "git URL", "wheel"])
def test_running_it_again_updates(laptop, kind):
    for build in ("first", "second"):
        clone = laptop.clone(build)
        if kind == "clone":
            output = laptop.run("my clone/install.sh", "--no-launch").stdout
        else:
            output = laptop.install(
                clone.as_uri() if kind == "git URL" else next(clone.glob("*.whl")), "--no-launch"
            )
        assert f"tuneloft {build} ['doctor']" in output
        assert f"tuneloft {build} []" not in output


@pytest.mark.parametrize("kind", ["git URL", "wheel"])
def test_extras_are_added_and_outlast_an_update_and_a_new_torch(laptop, kind):
    source = laptop.clone().as_uri() if kind == "git URL" else laptop.tuneloft_wheel()
    laptop.install(source, "--with", "wandb")
    assert "tensorboard" not in laptop.installed()
    laptop.install(source, "--with", "tensorboard")
    laptop.add_torch_index("https://mirror.example", "mirror")

    assert "Extras:    wandb,tensorboard" in laptop.install(source, "--torch-index", "https://mirror.example")
    assert laptop.installed()["torch"] == "2.11.0+mirror"
    assert {"wandb", "tensorboard"} <= laptop.installed().keys()


def test_vllm_brings_the_versions_that_it_needs_and_goes_with_the_card(machine):
    sandbox = machine("RTX 4090")
    wheel = sandbox.tuneloft_wheel()
    sandbox.add_torch_index(f"{PYTORCH}/cu130", "cu130")
    sandbox.add_torch_index(f"{PYTORCH}/cpu", "cpu")
    sandbox.install(wheel)
    sandbox.install(wheel, "--with", "vllm,wandb")
    assert sandbox.installed().items() >= {"vllm": "0.26.0", "sympy": "1.12", "torch": "2.11.0+cu130"}.items()

    assert "vLLM is no longer kept" in sandbox.install(wheel, "--device", "cpu")
    assert sandbox.installed()["sympy"] == "1.14"
    assert {"vllm", "wandb"} & sandbox.installed().keys() == {"wandb"}


@pytest.mark.parametrize(
    ("names", "cause"), [("wandb,mlflow", "no extra mlflow"), ("vllm", "an NVIDIA card")]
)
def test_an_extra_that_cannot_be_had_is_refused_before_any_change(laptop, names, cause):
    result = laptop.pipe(laptop.tuneloft_wheel(), "--with", names)
    assert result.returncode == 2 and cause in result.stdout
    assert not laptop.installed()


def test_nothing_changes_under_a_running_job(laptop):
    laptop.install(laptop.tuneloft_wheel())
    update = laptop.tuneloft_wheel(build_name="second")
    command = [laptop.program / "environment/bin/python", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as job:
        for result in (laptop.pipe(update), laptop.pipe("--uninstall")):
            assert result.returncode == 1 and f"is running (process {job.pid})" in result.stdout
    assert "tuneloft first" in laptop.run(laptop.launcher).stdout
    assert "tuneloft second" in laptop.install(update)


def test_bytecode_is_kept_even_where_the_shell_forbids_it(laptop):
    laptop.install(laptop.tuneloft_wheel(), PYTHONDONTWRITEBYTECODE="1")
    compiled = list(laptop.program.glob("environment/lib/*/site-packages/tuneloft/**/*.pyc"))
    assert {file.name.split(".")[0] for file in compiled} == {"__init__", "app"}
    for file in compiled:
        file.unlink()
    laptop.run(laptop.launcher, PYTHONDONTWRITEBYTECODE="1")
    assert any(file.exists() for file in compiled)


def test_uninstalling_keeps_the_data(laptop):
    laptop.install(laptop.tuneloft_wheel())
    database = write(laptop.home / ".local/share/tuneloft/tuneloft.db", "runs")
    laptop.install("--uninstall", "--dry-run")
    assert laptop.launcher.exists()
    assert str(database.parent) in laptop.install("--uninstall")
    assert database.read_text() == "runs\n"
    assert not laptop.launcher.exists() and not laptop.program.exists()


def test_another_program_of_that_name_is_left_alone(laptop):
    write(laptop.launcher, "mine")
    assert laptop.pipe(laptop.tuneloft_wheel()).returncode == 2
    laptop.install("--uninstall")
    assert laptop.launcher.read_text() == "mine\n"


def test_a_cut_off_download_runs_nothing(laptop):
    script = INSTALLER.read_text().rstrip()
    wheel = laptop.tuneloft_wheel()
    # Whatever the installer does, it first asks which system this is.
    laptop.stand_in("uname", 'mkdir "$HOME/ran"')
    line_ends = [at for at, character in enumerate(script) if character == "\n"]
    for length in {*line_ends, *range(1, len(script), 101), *range(line_ends[-1], len(script))}:
        laptop.pipe(wheel, script=script[:length])
    assert not list(laptop.home.iterdir())
    laptop.pipe(wheel, script=script)
    assert (laptop.home / "ran").exists()


@pytest.mark.parametrize(
    ("name", "index", "triton"),
    [
        ("8 MI300X", f"{PYTORCH}/rocm7.2", ("triton_rocm", "3.6.0")),
        ("Ryzen AI Max", f"{AMD}/gfx1151", ("triton", "3.7.0+rocm")),
    ],
)
def test_nothing_built_for_cuda_reaches_an_amd_machine(machine, name, index, triton):
    sandbox = machine(name)
    sandbox.add_torch_index(index, "rocm", triton)
    for _ in range(2):
        assert "['doctor'] {}" in sandbox.install(sandbox.tuneloft_wheel())
        rocm = {"torch": "2.11.0+rocm", "torchvision": "0.26.0+rocm", triton[0]: triton[1]}
        assert sandbox.installed() == rocm | {"tuneloft": "1.0", "unsloth": "1.0", "sympy": "1.14"}


def test_the_override_is_set_only_while_the_build_lacks_the_chip(machine):
    sandbox = machine("RX 6700 XT")
    sandbox.add_torch_index(f"{PYTORCH}/rocm7.2", "rocm7.2", ("triton_rocm", "3.6.0"))
    output = sandbox.install(sandbox.tuneloft_wheel())
    assert f"{AMD}/gfx103X-all cannot be reached" in output
    assert "{'HSA_OVERRIDE_GFX_VERSION': '10.3.0'}" in output

    sandbox.add_torch_index(f"{AMD}/gfx103X-all", "rocm7.13")
    assert "HSA_OVERRIDE" not in sandbox.install(sandbox.tuneloft_wheel())
    assert sandbox.installed()["torch"] == "2.11.0+rocm7.13" and "triton_rocm" not in sandbox.installed()


def test_integrated_graphics_are_hidden_unless_the_user_has_chosen(machine):
    sandbox = machine("RX 7900 XTX after Ryzen graphics")
    sandbox.add_torch_index(f"{PYTORCH}/rocm7.2", "rocm7.2")
    assert "{'ROCR_VISIBLE_DEVICES': '1'}" in sandbox.install(sandbox.tuneloft_wheel())
    assert "ROCR" not in sandbox.run(sandbox.launcher, HIP_VISIBLE_DEVICES="1").stdout


@pytest.mark.parametrize(("name", "on_cpu"), [("no GPU", True), ("RTX 4090", False), ("V100", True)])
def test_the_default_index_stands_in_and_that_is_said(machine, name, on_cpu):
    sandbox = machine(name)
    output = sandbox.install(sandbox.tuneloft_wheel())
    assert "cannot be reached, so torch comes from your default package index" in output
    assert sandbox.installed()["torch"] == "2.11.0"
    assert ("'UNSLOTH_FORCE_CPU': '1'" in output) == on_cpu
    assert ("cannot drive this card" in output) == (name == "V100")


def test_the_default_index_never_stands_in_for_rocm(machine):
    sandbox = machine("RX 7900 XTX")
    result = sandbox.pipe(sandbox.tuneloft_wheel())
    assert result.returncode == 1 and "--torch-index URL" in result.stdout
    assert not sandbox.installed()


def test_an_update_during_an_outage_keeps_the_working_torch(machine):
    sandbox = machine("V100")
    sandbox.add_torch_index(f"{PYTORCH}/cu126", "cu126")
    sandbox.install(sandbox.tuneloft_wheel())
    (sandbox.web / "download.pytorch.org").rename(sandbox.web / "down")
    assert "tuneloft second [] {}" in sandbox.install(sandbox.tuneloft_wheel(build_name="second"))
    assert sandbox.installed()["torch"] == "2.11.0+cu126"
    assert "xformers" not in sandbox.installed()


def test_the_mirror_that_pip_uses_is_used(laptop):
    mirror = laptop.environment.pop("UV_DEFAULT_INDEX")
    laptop.install(laptop.tuneloft_wheel(), PIP_INDEX_URL=mirror, UV_OFFLINE="1")
    assert laptop.installed()["unsloth"] == "1.0"


@pytest.mark.parametrize("origin", ["its site", "the package index"])
def test_a_missing_uv_is_fetched(laptop, origin):
    (laptop.bin / "uv").unlink()
    if origin == "its site":
        laptop.stand_in("uv", UV, laptop.folder / "uv")
        script = f'mkdir -p "$UV_UNMANAGED_INSTALL" && cp "{laptop.folder}/uv/uv" "$UV_UNMANAGED_INSTALL"'
        write(laptop.web / "astral.sh/uv/0.13.15/install.sh", script)
    else:
        files = {"uv-0.13.15.data/scripts/uv": f"#!/bin/sh\n{UV}"}
        make_wheel(laptop.web / "wheels", "uv", "0.13.15", files=files)
    output = laptop.install(
        laptop.tuneloft_wheel(), PIP_NO_INDEX="1", PIP_FIND_LINKS=str(laptop.web / "wheels")
    )
    assert ("uv comes from your Python package index" in output) == (origin == "the package index")
    assert "tuneloft first []" in output


def test_without_python_or_a_way_to_get_it_that_is_said(laptop):
    (laptop.bin / "python3").unlink()
    result = laptop.pipe(laptop.tuneloft_wheel())
    assert result.returncode == 1 and "Install Python 3.11 or 3.12" in result.stdout


def test_a_released_installer_takes_only_the_released_wheel(laptop):
    wheel = laptop.tuneloft_wheel("web/example.com")
    script = INSTALLER.read_text().replace("SOURCE=''", f"SOURCE='https://example.com/{wheel.name}'")
    script = script.replace("SHA256=''", f"SHA256='{hashlib.sha256(wheel.read_bytes()).hexdigest()}'")
    assert "tuneloft first []" in laptop.install(script=script)

    wheel.write_bytes(wheel.read_bytes()[:-100])
    result = laptop.pipe(script=script)
    assert result.returncode == 1 and "checksum differs" in result.stdout
    assert "tuneloft first []" in laptop.run(laptop.launcher).stdout


def test_a_bad_source_leaves_the_installation_as_it_was(laptop):
    laptop.install(laptop.tuneloft_wheel())
    before = laptop.installed()
    # With another index, a good source would get a new environment.
    laptop.add_torch_index("https://mirror.example", "cpu")
    result = laptop.pipe(make_wheel(laptop.folder, "other", "1.0"), "--torch-index", "https://mirror.example")
    assert result.returncode == 2 and "is not Tuneloft" in result.stdout
    assert laptop.installed() == before


def test_a_failed_check_is_not_called_a_success(laptop):
    result = laptop.pipe(laptop.tuneloft_wheel(), DOCTOR_STATUS="1")
    assert result.returncode == 1 and "cannot train yet" in result.stdout
    assert "tuneloft first []" not in result.stdout


@pytest.mark.parametrize(
    ("image", "build", "host"),
    [("cuda", "cu130", "no GPU"), ("cuda", "cu130", "RTX 4090"), ("rocm", "rocm7.2", "RX 7900 XTX")],
)
def test_an_images_install_command_needs_no_card(machine, image, build, host):
    dockerfile = (INSTALLER.parent / "docker" / f"{image}.Dockerfile").read_text()
    index = re.search(r"ARG TORCH_INDEX=(\S+)", dockerfile)[1]
    options = re.search(r"install\.sh (.*) \\", dockerfile)[1].replace('"$TORCH_INDEX"', index).split()
    builder = machine(host)
    # A build sees its host's /sys and /proc, and none of its devices.
    shutil.rmtree(builder.root / "dev", ignore_errors=True)
    builder.add_torch_index(index, build, ("triton_rocm", "3.6.0") if image == "rocm" else None)

    output = builder.install(*options, builder.tuneloft_wheel())

    assert "['doctor'] {'UNSLOTH_FORCE_CPU': '1'}" in output
    assert builder.installed()["torch"] == f"2.11.0+{build}"
    assert "FORCE_CPU" not in (builder.program / "environment" / "settings.sh").read_text()
