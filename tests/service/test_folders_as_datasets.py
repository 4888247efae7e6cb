"""A folder is known by what it holds, however it arrives."""

import io
import os
import shutil

import pytest
from documents import folder_of, manuals
from fastapi import UploadFile

from tuneloft.data.table import TableFolder
from tuneloft.errors import InputError
from tuneloft.service import datasets
from tuneloft.store.database import table_folder


def upload(store, files, prefix=""):
    encoded = {name: body.encode() if isinstance(body, str) else body for name, body in files.items()}
    return datasets.upload_files(
        store, [UploadFile(io.BytesIO(body), filename=prefix + name) for name, body in encoded.items()]
    )


def test_a_folders_id_is_its_content(queue, tmp_path):
    files = manuals()
    folder = folder_of(tmp_path / "manuals", files)
    first = datasets.add_dataset(queue.store, str(folder))
    copy = shutil.copytree(folder, tmp_path / "copy.v2")
    os.utime(copy / "kettle.pdf", (1e9, 1e9))
    (copy / ".DS_Store").write_text("Where the icons are")

    assert datasets.add_dataset(queue.store, str(copy)).id == first.id
    assert upload(queue.store, dict(reversed(files.items())), "from-a-browser/").id == first.id
    (copy / "shop/hours.md").write_text("# Weekdays\n\nThe shop opens at ten.")
    assert datasets.add_dataset(queue.store, str(copy)).id != first.id


def test_a_folder_that_is_removed_before_its_import_keeps_its_rows_and_reasons(queue, tmp_path):
    folder = folder_of(tmp_path / "manuals", manuals() | {"logo.png": b""})
    (folder / "link.md").symlink_to("shop/hours.md")
    dataset = datasets.add_dataset(queue.store, str(folder))
    shutil.rmtree(folder)

    assert queue.until(dataset).status == "finished", queue.now(dataset).error
    table = TableFolder(table_folder(queue.store, dataset.id)).table
    assert (dataset.name, table.rows) == ("manuals", 6)
    assert [note.split(",")[0] for note in table.notes[1:]] == [
        "Left out: link.md is a link",
        "Left out: logo.png is in no format that is read.",
    ]
    assert [path.name for path in queue.store.home.datasets.iterdir()] == [dataset.id]


def test_loose_files_are_named_after_the_first(queue):
    assert upload(queue.store, {"b.csv": "q,a\n2,2", "a.csv": "q,a\n1,1"}).name == "a.csv and 1 more"
    with pytest.raises(InputError, match=r"Two of the files are called a\.csv"):
        upload(queue.store, {"a.csv": "q,a\n1,1", "./a.csv": "q,a\n2,2"})
