"""Finding llama.cpp, which makes and runs GGUF files, and fetching one pinned build of it."""

import asyncio
import os
import platform
import shutil
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from ..errors import InputError, TuneloftError
from ..files import rename_whole, typed_path
from ..home import Home
from ..protocol.specs import Progress
from ..units import size

SETTING = "TUNELOFT_LLAMA_CPP"
CHANNEL_SETTING = "TUNELOFT_CONDA_CHANNEL"
PROGRAMS = {"converter": "convert_hf_to_gguf.py", "quantiser": "llama-quantize", "server": "llama-server"}
# A built checkout, a conda environment or a plain folder.
SUBFOLDERS = (".", "bin", "build/bin")


class Package(NamedTuple):
    name: str
    size: int
    sha256: str


RELEASE = "8646"
# conda-forge's build for Linux x86-64, and the libraries that its three programs load.
PACKAGES = (
    Package(
        "llama.cpp-8646-cpu_mkl_h0393721_0",
        35_731_319,
        "fbb3df84e0564275b61d7ff04c413f98a124887da5333774ff33d0ed620e4895",
    ),
    Package(
        "mkl-2025.3.1-h0e700b2_12",
        125_389_937,
        "ed9609e4687c64532d829e466eda9fa1a8ae25938144fba3a3a20df804d796fd",
    ),
    Package(
        "onemkl-license-2025.3.1-hf2ce2f3_12",
        40_041,
        "bdc5e2eec18512a21ab330d5b2b3dd8b285410f4076efc5379a2ef193d81b832",
    ),
    Package(
        "llvm-openmp-23.1.3-h7148c6a_1",
        6_121_536,
        "250d9e8413c3e45a97626e03125fcce2c172b41bcb8e6226717c467d6e9327c9",
    ),
    Package(
        "_openmp_mutex-4.5-8_kmp_llvm",
        8_050,
        "b8de006376660eb12c7fc40803c97e1480bf4bc1253f0d59694b12f81b52fe14",
    ),
    Package(
        "libgcc-16.2.0-ha9f2e26_7",
        1_058_444,
        "e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea",
    ),
    Package(
        "libstdcxx-16.2.0-h934c35e_7",
        6_615_436,
        "fa7018298629fc429971fffd6ecba3d27a7b02e4e890d6a93ea01ffebe8cb745",
    ),
    Package(
        "openssl-3.6.5-h781a0a9_0",
        3_195_299,
        "9c1533f1cf784f0e250919c0c9762d0b0e6bc727a79290ffb7cea1ceca1d038c",
    ),
    Package(
        "libvulkan-loader-1.4.357.0-h0e34353_2",
        206_957,
        "a70c25b66321ee77f9892b205e3247263c400803f543dc8aca53d569a59c5a77",
    ),
)
FETCH_BYTES = sum(package.size for package in PACKAGES)
UNPACKED_BYTES = 900 * 2**20


class LlamaCpp(BaseModel):
    converter: Path
    quantiser: Path
    server: Path
    # Where it was found, in words.
    origin: str


def find_llama_cpp() -> LlamaCpp | None:
    """The setting decides if it is there. A fetched build is the tested one, so it comes before the PATH."""
    if named := os.environ.get(SETTING):
        folder = typed_path(named).absolute()
        if found := _among([folder / name for name in SUBFOLDERS], f"in {folder}, which {SETTING} names"):
            return found
        raise InputError(
            f"{SETTING} names {folder}, which does not hold all of {', '.join(PROGRAMS.values())}. "
            "Name a built checkout or a conda environment of llama.cpp, or unset it."
        )
    return _fetched() or _among([Path(folder) for folder in os.get_exec_path()], "on the PATH")


def require_llama_cpp() -> LlamaCpp:
    if found := find_llama_cpp():
        return found
    raise InputError(f"GGUF export needs llama.cpp, which was not found. {how_to_get_it()}")


def how_to_get_it() -> str:
    own = f"put {', '.join(PROGRAMS.values())} on the PATH, or name their folder in {SETTING}."
    if can_fetch():
        return f"Run `tuneloft fetch-llama-cpp` ({size(FETCH_BYTES)}), or {own}"
    return f"Build it, then {own}"


def can_fetch() -> bool:
    return (platform.system(), platform.machine()) == ("Linux", "x86_64")


def fetch_llama_cpp(progress: Progress) -> LlamaCpp:
    """Packages that arrived whole are kept, so another try goes on from there."""
    if not can_fetch():
        raise InputError(f"The pinned llama.cpp is for Linux on x86-64 alone. {how_to_get_it()}")
    folder = _own_folder()
    work = folder.with_name("llama.cpp-unfinished")
    with FileLock(folder.with_name("llama.cpp.lock")):
        if found := _fetched():
            return found
        if (free := shutil.disk_usage(folder.parent).free) < UNPACKED_BYTES:
            raise TuneloftError(
                f"llama.cpp needs {size(UNPACKED_BYTES)}, and the disk that holds {folder.parent} has "
                f"{size(free)} free. Free some space and fetch it again."
            )
        shutil.rmtree(work / "linked", ignore_errors=True)
        _install(work, folder, progress)
        rename_whole(work / "linked", folder, over_a_folder=True)
        shutil.rmtree(work)
    return _fetched() or require_llama_cpp()


def _own_folder() -> Path:
    return Home.from_environment().root / f"llama.cpp-{RELEASE}"


def _fetched() -> LlamaCpp | None:
    return _among([_own_folder() / "bin"], f"in {_own_folder()}")


def _among(folders: list[Path], origin: str) -> LlamaCpp | None:
    paths = {}
    for part, name in PROGRAMS.items():
        if not (places := [folder / name for folder in folders if os.access(folder / name, os.R_OK)]):
            return None
        paths[part] = places[0].absolute()
    return LlamaCpp(**paths, origin=origin)


def _install(work: Path, final: Path, progress: Progress) -> None:
    import rattler  # Large, and needed once.
    from rattler.exceptions import InstallerError

    channel = rattler.Channel(os.environ.get(CHANNEL_SETTING) or "conda-forge").base_url.rstrip("/")
    records = []
    for package in PACKAGES:
        name, version, build = package.name.rsplit("-", 2)
        record = rattler.PackageRecord(
            name,
            version,
            rattler.BuildString(build),
            0,
            "linux-64",
            sha256=bytes.fromhex(package.sha256),
            size=package.size,
        )
        file = f"{package.name}.conda"
        records.append(rattler.RepoDataRecord(record, file, f"{channel}/linux-64/{file}", channel))
    try:
        asyncio.run(
            rattler.install(
                records,
                work / "linked",
                cache_dir=work / "packages",
                alternative_target_prefix=final,
                execute_link_scripts=False,
                reporter=_Downloads(progress),  # type: ignore[arg-type]
            )
        )
    except InstallerError as error:
        cause = " ".join(str(error).split())
        raise TuneloftError(
            f"llama.cpp was not installed: {cause}. Check the connection and fetch it again, or name a "
            f"mirror of conda-forge in {CHANNEL_SETTING}."
        ) from None


class _Downloads:
    """Adds up the bytes of downloads that run side by side."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bytes: dict[int, int] = {}

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download: int, done: int, total: int | None) -> None:
        self._bytes[download] = done
        self._progress("Downloading llama.cpp", sum(self._bytes.values()), FETCH_BYTES)
