"""Sharing files that never change."""

import os
import shutil
from pathlib import Path


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # Another disk, or one without hard links.
        shutil.copyfile(source, target)
