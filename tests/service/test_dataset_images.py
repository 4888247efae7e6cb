"""A dataset's images in the studio: kept, backed up, downloaded, and fetched only when asked."""

import io
import json
import shutil
from http.server import BaseHTTPRequestHandler

import pytest
from export_tools import on_loopback
from pictures import data_url, mark, picture
from PIL import Image

from tuneloft.data.downloading import written_as
from tuneloft.data.examples.mapper import Example, Mapper
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.images.store import image_id
from tuneloft.errors import InputError, NotFoundError
from tuneloft.home import Home
from tuneloft.service import datasets, editing, images, records
from tuneloft.store.backup import restore_backup, write_backup
from tuneloft.store.database import Store
from tuneloft.store.tables import Dataset

CAT, DOG = picture(1, 600, 300), picture(2)


def rows_naming(folder, *names):
    folder.mkdir(exist_ok=True)
    lines = (json.dumps({"image": name, "question": "?", "answer": "Yes"}) + "\n" for name in names)
    (folder / "rows.jsonl").write_text("".join(lines))
    return str(folder / "rows.jsonl")


def asked(store, id):
    """Each row's prompt, or why it is skipped."""
    rows = Mapper(editing.table_of(store, records.get(store, Dataset, id)), Mapping())
    return [one.data["messages"][0]["content"] if isinstance(one, Example) else one.reason for one in rows]


def test_images_outlive_their_files_and_their_first_version_and_come_back_from_a_backup(queue, tmp_path):
    file = rows_naming(tmp_path / "photos", "cat.png", data_url(DOG), "gone.png")
    (tmp_path / "photos" / "cat.png").write_bytes(CAT)
    first = datasets.add_dataset(queue.store, file)
    shutil.rmtree(tmp_path / "photos")
    assert queue.until(first).table.images == 2
    second = editing.make_version(queue.store, first.id, {}, exclude=[3])
    write_backup(queue.store, tmp_path / "backup.zip")
    (tmp_path / "other" / "jobs").mkdir(parents=True)
    other = Store(Home(tmp_path / "other", tmp_path / "other" / "jobs"))

    restore_backup(other, tmp_path / "backup.zip")
    assert len({file.stat().st_ino for file in other.home.datasets.glob("*/images/*")}) == 2
    datasets.delete_dataset(other, first.id)

    assert asked(other, second.id) == [mark(CAT) + "?", mark(DOG) + "?"]
    assert Image.open(io.BytesIO(images.thumbnail(other, image_id(CAT), 100))).size == (100, 50)
    lines = "".join(written_as(editing.table_of(other, second), "jsonl")).splitlines()
    assert [json.loads(line)["image"] for line in lines] == ["cat.png", data_url(DOG)]
    with pytest.raises(NotFoundError):
        images.thumbnail(other, "../table.json", 100)


def test_web_addresses_are_fetched_only_when_asked_and_private_ones_only_when_allowed(queue, tmp_path):
    requests, files = [], {"/cat.png": CAT, "/page.png": b"<html>"}

    class Photos(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in files else 302 if self.path == "/moved" else 404)
            self.send_header("Location", "/cat.png")
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

    with on_loopback(Photos) as host:
        file = rows_naming(tmp_path / "web", *(f"{host}/{name}" for name in ("moved", "page.png", "dog.png")))
        first = queue.until(datasets.add_dataset(queue.store, file))
        assert all("fetched only when you ask" in reason for reason in asked(queue.store, first.id))
        refused = queue.until(images.fetch_images(queue.store, first.id))
        assert "3 images: It is on this machine or a private network" in refused.error
        assert requests == []

        second = queue.until(images.fetch_images(queue.store, first.id, allow_private=True))
        cat, page, dog = asked(queue.store, second.id)
        assert (second.version, cat) == (2, mark(CAT) + "?")
        assert "is no JPEG" in page and "answered 404" in dog

        files |= {"/dog.png": DOG, "/page.png": DOG}
        third = queue.until(images.fetch_images(queue.store, second.id, allow_private=True))
    assert asked(queue.store, third.id) == [mark(one) + "?" for one in (CAT, DOG, DOG)]
    assert requests.count("/cat.png") == 1
    with pytest.raises(InputError, match="no web address"):
        images.fetch_images(queue.store, third.id)
