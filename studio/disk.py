"""What a folder holds."""

from contextlib import suppress
from pathlib import Path


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def bytes_in(folder: Path, pattern: str = "**/*") -> int:
    """Files that a download or a job renames meanwhile may be missed."""
    total = 0
    with suppress(FileNotFoundError):
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
    return total
