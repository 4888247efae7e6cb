"""The import job: a file or a Hub dataset becomes a table folder."""

import os

from ..data.importing import import_file, import_hub, remove_partial
from ..data.table import Table, TableFolder
from ..errors import InputError
from ..job_folder import ImportSpec, JobFolder
from ..settings import Home
from .reporting import progress_reporter


def run(spec: ImportSpec, folder: JobFolder) -> Table:
    if (spec.table / "table.json").exists():
        # An earlier launch was killed between finishing and saying so.
        return TableFolder(spec.table).table
    remove_partial(spec.table)
    progress = progress_reporter(folder)
    if spec.file is not None:
        return import_file(spec.file, spec.table, progress)
    if spec.hub_id is None:
        raise InputError("Give a file or a Hub id to import.")
    if token := Home.from_environment().hub_token():
        os.environ["HF_TOKEN"] = token
    return import_hub(spec.hub_id, spec.hub_config, spec.hub_split, spec.table, progress)
