"""The folder that a user has an export written to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError
from .files import remove


def check_destination(out: Path, called: str) -> None:
    """`called` is the option or argument that names it."""
    # Beside an older export's files, a loader may pick the wrong weights.
    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"{out} already holds files. Give {called} a new or empty folder.")
    nearest = next(path for path in (out, *out.parents) if path.exists())
    if not nearest.is_dir():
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
