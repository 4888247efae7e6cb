"""A user's account on some machine, in which install.sh runs for real but offline.

The web is a folder: a stand-in curl reads from it, and uv, which is real, is pointed at it.
The packages there are tiny, with the names and dependencies of the true ones.
"""

import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from machines import MACHINES, build, write
from uv import find_uv_bin

PROJECT = Path(__file__).parents[2]
INSTALLER = PROJECT / "install.sh"
PYTORCH = "https://download.pytorch.org/whl"
AMD = "https://repo.amd.com/rocm/whl"
# All that the installer may count on.
TOOLS = """sh awk cat chmod cp dirname env find git grep head mkdir mktemp paste rm rmdir sed sha256sum sort
    tail uname"""

CURL = """
while [ $# -gt 1 ]; do [ "$1" != -o ] || target=$2; shift; done
case $1 in */) test -d "$WEB/${1#https://}" ;; *) cp "$WEB/${1#https://}" "$target" ;; esac
"""
UV = """
for argument; do
    shift
    case $argument in https://*) argument=$WEB/${argument#https://} ;; esac
    set -- "$@" "$argument"
done
exec "$REAL_UV" "$@"
"""
CONSTRAINTS = (
    "torch==2.11.0\ntorchvision==0.26.0\nunsloth==1.0\nsympy==1.14\n# vllm: vllm==0.26.0\n# vllm: sympy==1.12"
)
EXTRAS = ("tensorboard", "vllm", "wandb")
# The program prints how it was started.
PROGRAM = """
import os, sys
def main():
    settings = {name: os.environ[name] for name in os.environ if name.startswith(("UNSLOTH", "HSA", "ROCR"))}
    print("tuneloft", VERSION, sys.argv[1:], settings)
    return int(os.environ.get("DOCTOR_STATUS", 0))
"""
BACKEND = """
import glob, os, shutil
def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], folder))
def build_sdist(folder, *_, **__):
    here = os.getcwd()
    return os.path.basename(shutil.make_archive(folder + "/tuneloft-1.0", "gztar", *os.path.split(here)))
"""


class Sandbox:
    def __init__(self, folder: Path, machine: str):
        self.folder, self.web, self.bin = folder, folder / "web", folder / "bin"
        self.home = folder / "Ada's home"
        self.launcher = self.home / ".local/bin/tuneloft"
        self.program = self.home / ".local/share/tuneloft-program"
        self.root = build(MACHINES[machine], folder / "root")
        for made in (self.home, self.bin, folder / "temporary files"):
            made.mkdir()
        for tool in TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool))
        (self.bin / "python3").symlink_to(Path(sys.executable).resolve())
        for name, script in {"curl": CURL, "uv": UV, "gcc": ""}.items():
            self.stand_in(name, script)
        self._add_nvidia_smi(MACHINES[machine])
        self.environment = {
            "HOME": str(self.home),
            "PATH": str(self.bin),
            "TMPDIR": str(folder / "temporary files"),
            "TUNELOFT_SYSROOT": str(self.root),
            "WEB": str(self.web),
            "REAL_UV": find_uv_bin(),
            "UV_DEFAULT_INDEX": (self.web / "default").as_uri(),
            "UV_PYTHON_DOWNLOADS": "never",
        }

    def _add_nvidia_smi(self, machine):
        if machine.nvidia_driver:
            lines = [
                f"{machine.nvidia_driver}, {card.capability[0]}.{card.capability[1]}"
                for card in machine.nvidia
            ]
            # Driver 470 does not know the compute_cap field.
            script = "exit 2" if machine.nvidia_driver < "510" else f"printf '%s\\n' {shlex.join(lines)}"
            self.stand_in("nvidia-smi", script, self.root / "usr/lib/wsl/lib" if machine.wsl else None)

    def stand_in(self, name, script, folder=None):
        path = (folder or self.bin) / name
        path.unlink(missing_ok=True)
        write(path, f"#!/bin/sh\n{script}").chmod(0o755)

    def run(self, *command, text=None, **variables):
        return subprocess.run(
            [str(part) for part in command],
            input=text or "",
            env=self.environment | variables,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def pipe(self, *arguments, script=None, **variables):
        """As in `curl ... | sh -s -- ARGUMENTS`."""
        return self.run("sh", "-s", "--", *arguments, text=script or INSTALLER.read_text(), **variables)

    def install(self, *arguments, **variables):
        result = self.pipe(*arguments, **variables)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def installed(self):
        folders = self.program.glob("environment/lib/*/site-packages/*.dist-info")
        return dict(folder.stem.split("-") for folder in folders)

    def fill_default_index(self):
        index = self.web / "default"
        for name, version, requires in [
            ("torch", "2.11.0", ["nvidia_cublas", "triton==3.6.0"]),
            ("torch", "2.14.1", ["nvidia_cublas", "triton"]),
            ("torchvision", "0.26.0", ["torch==2.11.0"]),
            ("unsloth", "1.0", ["torch", "torchvision", "triton", "xformers"]),
            ("unsloth", "2.0", []),
            ("nvidia_cublas", "13.0", []),
            ("sympy", "1.12", []),
            ("sympy", "1.14", []),
            ("tensorboard", "2.0", []),
            ("vllm", "0.26.0", ["sympy<1.13", "torch==2.11.0"]),
            ("vllm", "0.31.0", []),
            ("wandb", "1.0", []),
            ("triton", "3.6.0", []),
            ("xformers", "0.0.36", ["torch"]),
        ]:
            _publish(index, name, version, requires)

    def add_torch_index(self, url, build_name, triton=None):
        index = self.web / url.removeprefix("https://")
        _publish(
            index, "torch", f"2.11.0+{build_name}", ["sympy", "==".join(triton)] if triton else ["sympy"]
        )
        _publish(index, "sympy", "1.13", [])
        _publish(index, "torchvision", f"0.26.0+{build_name}", ["torch==2.11.0"])
        if triton:
            _publish(index, *triton, [])

    def tuneloft_wheel(self, folder="downloads", build_name="first"):
        files = {
            "tuneloft/__init__.py": f"VERSION = {build_name!r}{PROGRAM}",
            "tuneloft/server/app.py": "",
            "tuneloft-1.0.dist-info/entry_points.txt": "[console_scripts]\ntuneloft = tuneloft:main",
            "tuneloft-1.0.data/data/share/tuneloft/constraints.txt": CONSTRAINTS,
        }
        requires = ["torch==2.11.*", "unsloth", *(f"{name}; extra == '{name}'" for name in EXTRAS)]
        return make_wheel(self.folder / folder, "tuneloft", "1.0", requires, files)

    def clone(self, build_name="first"):
        """A git repository with the installer, which builds into that wheel. Each call adds a commit."""
        clone = self.tuneloft_wheel("my clone", build_name).parent
        write(
            clone / "pyproject.toml",
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        )
        write(clone / "backend.py", BACKEND)
        write(clone / "constraints.txt", "")
        shutil.copy(INSTALLER, clone)
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m change"):
            assert self.run("git", "-C", clone, *command.split()).returncode == 0
        return clone


def make_wheel(folder, name, version, requires=(), files=None):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in EXTRAS if name == "tuneloft"]
    files = (files or {}) | {
        f"{info}/METADATA": "\n".join(metadata + [f"Requires-Dist: {required}" for required in requires]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    files[f"{info}/RECORD"] = "\n".join(f"{file},," for file in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            entry = zipfile.ZipInfo(file)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, f"{text}\n")
    return path


def _publish(index, name, version, requires):
    folder = make_wheel(index / name.replace("_", "-"), name, version, requires).parent
    write(
        folder / "index.html",
        "".join(f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in folder.glob("*.whl")),
    )
