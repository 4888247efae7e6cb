"""Writing, copying and measuring files."""

import errno
import glob
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:  # `import tuneloft` comes here, and stays light.
    from pydantic import BaseModel

# A full disk, or a quota that is used up.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def as_text(name: str) -> str:
    """A file's name or an argument may have bytes that are not UTF-8, which JSON and SQLite cannot hold."""
    return name.encode(errors="replace").decode()


def typed_path(text: str | os.PathLike[str]) -> Path:
    """With `~` expanded. As in a shell, `~name` stays if there is no such user, where pathlib would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """For files that never change."""
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # Another disk, or one without hard links.
        shutil.copyfile(source, target)


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    values = json.loads(path.read_bytes()) if path.exists() else {}
    yield values
    path.write_text(json.dumps(values, indent=2) + "\n")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def nearest_existing(path: Path) -> Path:
    """Itself, or the closest thing above it."""
    return next(one for one in (path, *path.parents) if one.exists())


def stays_inside(path: str) -> bool:
    """Whether a relative path from a file or a database names something in its own folder."""
    parts = path.split("/")
    return path.isprintable() and all(
        part not in ("", ".", "..") and len(part.encode()) < 256 for part in parts
    )


def bytes_in(folder: Path, pattern: str = "**/*") -> int:
    """Files that a download or a job renames meanwhile may be missed."""
    total = 0
    with suppress(FileNotFoundError):
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
    return total


def write_whole(path: Path, record: "BaseModel") -> None:
    remove_partial(path)
    with atomic_write(path) as partial:
        partial.write_text(record.model_dump_json(), encoding="utf-8")


@contextmanager
def atomic_write(path: Path, is_equal: Callable[[Path, Path], bool] | None = None) -> Iterator[Path]:
    """Where to make a file or a folder, which is then named `path`. A kill leaves the earlier one, or none.

    A folder that has the name already is an error, unless `is_equal` finds it as good.
    """
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        try:
            rename_whole(partial, path)
        except OSError:
            if not (is_equal and is_equal(partial, path)):
                raise
    finally:
        remove(partial)


def flush_to_disk(written: Path) -> None:
    """A file, or all those in a folder."""
    for path in files_in(written) if written.is_dir() else [written]:
        with path.open("rb") as file:
            os.fsync(file.fileno())


def rename_whole(written: Path, target: Path, over_a_folder: bool = False) -> None:
    # Without this, a power cut could leave the new name on files that never reached the disk.
    flush_to_disk(written)
    if over_a_folder:
        remove(target)
    written.replace(target)


def remove_partial(path: Path) -> None:
    """What killed writers of `path` left. Only where there is one writer at a time."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def check_destination(out: Path, called: str) -> None:
    """Of an export. `called` is the option or argument that names the folder."""
    # Beside an older export's files, a loader may pick the wrong weights.
    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"{out} already holds files. Give {called} a new or empty folder.")
    if not (nearest := nearest_existing(out)).is_dir():
        raise InputError(f"{nearest} is a file. Give {called} a new or empty folder.")


@contextmanager
def filling(out: Path, called: str, names: list[str]) -> Iterator[None]:
    """For writing files with those names into it, all or none: half a model is worse than none."""
    check_destination(out, called)
    try:
        for folder in {out, *((out / name).parent for name in names)}:
            folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for name in names:
            remove(out / name.partition("/")[0])
        raise
