"""Choosing what to export, downloading it in parts and pushing it, with stand-in workers."""

import io
import json
import os
import zipfile

import pytest
import stand_ins
from studio_process import wait_until

from tuneloft.errors import ConflictError, InputError
from tuneloft.models.llama_cpp import PROGRAMS, SETTING
from tuneloft.queue import devices
from tuneloft.service import credentials, exports


@pytest.fixture(scope="module")
def download(stand_in_studio):
    studio = stand_in_studio
    recipe = stand_ins.scripted(studio.dataset, {"bytes": 5_000_000})
    run = studio.wait_for_run(studio.client.post("/api/runs", json=recipe).json()["id"])["id"]
    id = studio.client.post(f"/api/runs/{run}/exports", json={"format": "adapter"}).json()["id"]
    wait_until(lambda: studio.client.get(f"/api/exports/{id}").json()["verified"])

    def get(path="download", method="GET", **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return studio.client.request(method, f"/api/exports/{id}/{path}", headers=named)

    get.folder = studio.home / "jobs" / id / "result"
    return get


def test_a_zip_resumes_from_any_byte(download):
    whole = download()
    size, etag = len(whole.content), whole.headers["etag"]

    for start in (0, 17, 2**16, 3_000_001, size - 1):
        rest = download(Range=f"bytes={start}-", If_Range=etag)
        assert (rest.status_code, rest.headers["content-range"]) == (206, f"bytes {start}-{size - 1}/{size}")
        assert rest.content == whole.content[start:]
    assert download(Range="bytes=10-70000").content == whole.content[10:70001]
    assert download(Range="bytes=-22").content == whole.content[-22:]
    assert download(Range=f"bytes={size}-").status_code == 416
    assert download(Range="bytes=9-2").content == whole.content
    assert download(method="HEAD").headers["content-length"] == str(size)
    assert zipfile.ZipFile(io.BytesIO(whole.content)).testzip() is None


def test_a_changed_export_is_sent_whole(download):
    etag = download(method="HEAD").headers["etag"]
    os.utime(download.folder / "weights", (1e9, 1e9))

    assert download(Range="bytes=100-", If_Range=etag).status_code == 200


def test_one_file_downloads_by_itself(download):
    assert download("files").json()["weights"] == 5_000_000
    assert (
        download("files/weights", Range="bytes=5-").content == (download.folder / "weights").read_bytes()[5:]
    )
    assert download("files/%2E%2E/job.json").status_code == 404


def test_each_quantisation_and_checkpoint_is_an_export_of_its_own(queue, monkeypatch, tmp_path):
    store, run = queue.store, queue.finished(keep_checkpoints=2)
    monkeypatch.setenv(SETTING, str(tmp_path))
    with pytest.raises(InputError, match=SETTING):
        exports.start_export(store, run.id, "gguf")
    for name in PROGRAMS.values():
        (tmp_path / name).touch()

    usual = queue.until(exports.start_export(store, run.id, "gguf"))
    small = queue.until(exports.start_export(store, run.id, "gguf", "Q4_K_M", checkpoint=5))

    spec = store.folder(small).read_spec()
    assert (spec.quantisation, spec.source) == ("Q4_K_M", store.folder(run).checkpoint(5))
    assert exports.start_export(store, run.id, "gguf", "Q8_0").id == usual.id != small.id
    assert exports.zip_export(store, small.id).name.endswith("-step-5-gguf-Q4_K_M.zip")
    (entry,) = exports.list_adapters(store)
    assert (entry.size_bytes, [export.id for export in entry.exports]) == (102, [usual.id, small.id])
    with pytest.raises(InputError, match="at these steps: 5, 6"):
        exports.start_export(store, run.id, "merged", checkpoint=2)
    with pytest.raises(InputError, match="Only GGUF"):
        exports.start_export(store, run.id, "merged", "f16")


def test_a_push_is_private_unless_asked(tuneloft, recipe):
    tuneloft("train", recipe())

    assert "https://hub.invalid/me/model, which is private" in tuneloft("push", "first", "me/model")[1]
    assert json.loads(tuneloft("push", "first", "me/model", "--public", "--json")[1])["private"] is False
    assert tuneloft("push", "first", "my model")[0] == 2
    assert "adapter" in tuneloft("adapters")[1]
    assert tuneloft("fetch-llama-cpp")[::2] == (1, "llama.cpp was not installed.\n")


def test_an_export_that_failed_its_check_is_not_pushed(queue):
    export = queue.until(exports.start_export(queue.store, queue.finished({"broken": True}).id, "adapter"))

    with pytest.raises(ConflictError, match="failed its check"):
        exports.start_push(queue.store, export.id, "me/model")


def test_the_wandb_key_reaches_the_worker_and_no_record(queue):
    credentials.save_wandb_key(queue.store, " secret-for-wandb\n")
    folder = queue.store.folder(queue.finished()).path

    assert json.loads((folder / "environment.json").read_text())["WANDB_API_KEY"] == "secret-for-wandb"
    files = [path for path in queue.store.home.root.rglob("*") if path.is_file()]
    holders = {path.name for path in files if b"secret-for-wandb" in path.read_bytes()}
    assert holders == {"wandb-key", "environment.json"}
    assert (queue.store.home.root / "wandb-key").stat().st_mode & 0o777 == 0o600


def test_an_export_that_could_not_be_checked_says_why_and_downloads(stand_in_studio):
    studio, why = stand_in_studio, "The card is too small."
    recipe = stand_ins.scripted(studio.dataset, {"unchecked": why})
    run = studio.wait_for_run(studio.client.post("/api/runs", json=recipe).json()["id"])["id"]
    id = studio.client.post(f"/api/runs/{run}/exports", json={"format": "merged"}).json()["id"]
    wait_until(lambda: studio.client.get(f"/api/exports/{id}").json()["status"] == "finished")

    export = studio.client.get(f"/api/exports/{id}").json()
    assert (export["verified"], export["downloadable"], export["unchecked"]) == (False, True, why)
    assert studio.client.get(f"/api/exports/{id}/download").status_code == 200
    page = studio.client.get(f"/runs/{run}").text
    assert all(text in page for text in (why, "Not checked", "Check again", f"/api/exports/{id}/download"))
    assert why in studio.client.get(f"/exports/{id}").text


def test_the_command_writes_an_unchecked_export_and_says_why(queue, tuneloft, recipe, tmp_path):
    assert tuneloft("train", recipe({"unchecked": "The card is too small."}))[0] == 0

    status, *said = tuneloft("export", "first", "--format", "adapter", "--out", tmp_path / "out")

    assert status == 0
    assert "Could not be checked here. The card is too small." in "".join(said)
    assert (tmp_path / "out" / "weights").exists()


def test_a_failed_check_withholds_an_export_whose_other_checks_could_not_be_made(queue):
    run = queue.finished({"unchecked": "The card is too small.", "broken": True})

    export = queue.until(exports.start_export(queue.store, run.id, "merged"))

    assert (export.status, export.downloadable) == ("failed", False)


def test_an_adapter_waits_for_neither_the_device_nor_the_queue(queue, monkeypatch):
    run = queue.finished({"unchecked": "Another job has the device."})
    training = queue.until_step(queue.start({"hold_at": 2}), 2)
    monkeypatch.setattr(devices, "LIGHT_JOBS_AT_ONCE", 0)

    merged, adapter = (exports.start_export(queue.store, run.id, format) for format in ("merged", "adapter"))

    assert queue.until(adapter).downloadable
    assert queue.store.folder(adapter).read_spec().kind == "export_now"
    assert (queue.now(training).status, queue.now(merged).status) == ("running", "queued")
    queue.release(training)
    queue.until(merged)
    again = exports.start_export(queue.store, run.id, "adapter")
    assert (again.id, again.status, again.stage) == (adapter.id, "queued", "export")
