"""The real wheel, as scripts/release builds it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from install_sandbox import PROJECT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = {"studio": "tuneloft", **{name: f"tuneloft/{name}" for name in ("web", "migrations", "examples")}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    copy = tmp_path_factory.mktemp("project")
    for folder in [*PACKAGES, "scripts"]:
        shutil.copytree(PROJECT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "constraints.txt", "install.sh", "README.md", "LICENSE"):
        shutil.copy(PROJECT / file, copy)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    offline = {"PATH": path, "UV_NO_BUILD_ISOLATION": "1", "UV_PYTHON": sys.executable}
    subprocess.run(
        [copy / "scripts/release", "https://example.com/get/"], env=os.environ | offline, check=True
    )
    return copy / "dist"


def test_the_wheel_holds_every_file_and_no_package_called_studio(release):
    names = set(zipfile.ZipFile(next(release.glob("*.whl"))).namelist())
    expected = {
        f"{installed}/{file.relative_to(release.parent / folder)}"
        for folder, installed in PACKAGES.items()
        for file in (release.parent / folder).rglob("*")
        if file.is_file()
    }
    assert expected - names == set()
    for part in ("web/templates/", "web/vendor/", "migrations/versions/", "data/samples/"):
        assert any(name.startswith(f"tuneloft/{part}") for name in names), part
    assert any(name.endswith(".data/data/share/tuneloft/constraints.txt") for name in names)
    assert all(name.startswith(("tuneloft/", "tuneloft-")) for name in names)


def test_the_module_that_the_installer_warms_up_is_in_the_wheel(release):
    module = re.search(r"import (tuneloft[\w.]+)", (release / "install.sh").read_text())[1]
    assert f"{module.replace('.', '/')}.py" in zipfile.ZipFile(next(release.glob("*.whl"))).namelist()


def test_the_installer_knows_the_wheel(release):
    wheel = next(release.glob("*.whl"))
    script = (release / "install.sh").read_text()
    assert f"RELEASE_SOURCE='https://example.com/get/{wheel.name}'" in script
    assert f"RELEASE_SHA256='{hashlib.sha256(wheel.read_bytes()).hexdigest()}'" in script


@pytest.mark.parametrize("address", ["dist", "https://example.com/it's"])
def test_a_bad_address_is_refused(tmp_path, address):
    assert subprocess.run([PROJECT / "scripts/release", address, tmp_path / "out"]).returncode == 2
    assert not (tmp_path / "out").exists()


def test_every_dependency_is_pinned_and_no_gpu_library_is():
    lines = (PROJECT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    for required in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert pins[canonicalize_name(required.name)] in required.specifier
    assert [name for name in pins if name.startswith(("nvidia-", "cuda-", "rocm"))] == ["nvidia-ml-py"]
    assert not any("+" in version for version in pins.values())
