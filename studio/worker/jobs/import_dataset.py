"""The import job: a file or a Hub dataset becomes a table folder."""

import os
from pathlib import Path

from ...data.content_ids import id_of_file
from ...data.images.fetching import fetch_images
from ...data.importing import import_file, import_hub
from ...data.table import Table, TableFolder
from ...errors import InputError
from ...files import remove_partial
from ...home import Home
from ...protocol.job_folder import JobFolder
from ...protocol.specs import ImportSpec
from ..reporting import progress_reporter


def run(spec: ImportSpec, folder: JobFolder) -> Table:
    if (spec.table / "table.json").exists():
        # An earlier launch was killed between finishing and saying so.
        return TableFolder(spec.table).table
    remove_partial(spec.table)
    progress = progress_reporter(folder)
    if spec.fetch_for is not None:
        return fetch_images(TableFolder(spec.fetch_for), spec.table, spec.allow_private, progress)
    if spec.file is not None:
        _check_unchanged(spec.file, spec.file_id)
        table = import_file(spec.file, spec.table, progress)
        _check_unchanged(spec.file, spec.file_id)
        return table
    if spec.hub_id is None:
        raise InputError("Give a file or a Hub id to import.")
    if token := Home.from_environment().hub_token():
        os.environ["HF_TOKEN"] = token
    return import_hub(spec.hub_id, spec.hub_config, spec.hub_split, spec.table, progress, spec.hub_revision)


def _check_unchanged(file: Path, id: str | None) -> None:
    if id and id_of_file(file) != id:
        raise InputError(f"{file} has changed since it was added. Add it again.")
