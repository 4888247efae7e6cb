"""Datasets that are read in this process, for tests that are not about the import job."""

import io
import json

from tuneloft.data.importing import import_file
from tuneloft.queue import kinds, states
from tuneloft.service import datasets, editing
from tuneloft.store.database import table_folder
from tuneloft.store.tables import Dataset, Status


def jsonl(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def read_now(store, dataset):
    with store.write() as session:
        if (dataset := session.get(Dataset, dataset.id)).active:
            dataset.table = import_file(kinds.copy_of(store, dataset), table_folder(store, dataset.id))
            states.end(session, dataset, Status.finished)
            kinds.kind_of(dataset).tidy(store, session, dataset)
    return dataset


def uploaded(store, rows, name="rows.jsonl", **more):
    """A row that is text is written as it stands."""
    return read_now(store, datasets.upload_dataset(store, name, io.BytesIO(jsonl(rows).encode()), **more))


def rows_of(store, dataset):
    return {row.number: row.cells for row in editing.table_of(store, dataset)}
