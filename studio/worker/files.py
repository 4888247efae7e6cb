"""Small jobs on the files of a model."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# In an export job's folder, once its checks have run.
REPORT_FILE = "report.json"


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
