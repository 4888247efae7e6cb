"""Each Delete and Free says what it costs, and costs no more than it says."""

import html
import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from fastapi.testclient import TestClient
from safetensors.numpy import save_file

from tuneloft.errors import ConflictError, InputError, TuneloftError
from tuneloft.home import Home
from tuneloft.models.fingerprints import fingerprint_of
from tuneloft.protocol.generation import REPLIES_FILE
from tuneloft.recipe.generation import parse_generation
from tuneloft.server.app import create_app
from tuneloft.service import datasets, evaluations, exports, generating, runs, storage
from tuneloft.store import adapters
from tuneloft.store.backup import restore_backup, write_backup
from tuneloft.store.database import Store
from tuneloft.store.tables import Run


def cost(queue, key):
    return storage.removal_of(queue.store, key).consequence


def items(store):
    return {item.key: item for item in storage.usage(store).items}


def execute(store, statement, *values):
    with closing(sqlite3.connect(store.home.database)) as database, database:
        return database.execute(statement, values).fetchall()


def base_on(queue, run, folder, **more):
    """As the real prepare job records a base that is a folder."""
    with queue.store.write() as session:
        stored = session.get_one(Run, run.id)
        model = stored.prepared.model.model_copy(update={"path": folder, "commit": None, **more})
        stored.prepared = stored.prepared.model_copy(update={"model": model})


@pytest.fixture
def client(store):
    """It has no dispatcher of its own."""
    headers = {"Authorization": f"Bearer {store.home.access_token()}"}
    return TestClient(create_app(store), base_url="http://localhost", headers=headers)


def questions_on(client, path):
    page = client.get(path).raise_for_status().text
    return [html.unescape(text) for text in re.findall(r'(?:data|hx)-confirm="([^"]*)"', page)]


def test_a_chain_of_runs_outlives_any_of_its_links(queue, tmp_path):
    store = queue.store
    full = queue.finished(name="a", method="full")
    middle = queue.finished(name="b", start_from="a")
    last, base = queue.finished(name="c", start_from="b"), store.folder(middle).start
    for run in (middle, last):
        base_on(queue, run, base)

    assert "still works: c. The base model of c is among its files, and is kept." in cost(queue, "run:b")
    for run in (full, middle):
        runs.delete_run(store, run.id)
    assert (base / "weights").stat().st_size == 100
    assert not store.folder(middle).events.exists()
    with pytest.raises(ConflictError, match="This is the base model of c"):
        storage.free(store, f"base:{middle.id}")

    clone = runs.stop_run(store, runs.start_run(store, runs.clone_recipe(store, "c")).id)
    assert clone.recipe.start_from == middle.id
    assert (store.folder(clone).start / "weights").stat().st_size == 100
    runs.delete_run(store, clone.id)

    write_backup(store, tmp_path / "backup.zip", weights=True)
    (tmp_path / "new/jobs").mkdir(parents=True)
    restored = Store(Home(tmp_path / "new", tmp_path / "new/jobs"))
    restore_backup(restored, tmp_path / "backup.zip")
    assert (restored.folder(middle).start / "weights").exists()
    assert items(restored)[f"base:{middle.id}"].in_use

    runs.delete_run(store, last.id)
    assert list(store.home.jobs.iterdir()) == []
    with pytest.raises(InputError, match="leave start_from empty"):
        queue.start(start_from=middle.id)


def test_every_dialog_and_route_gives_the_same_true_answer(queue, client, rows_file):
    store = queue.store
    run = queue.finished(name="mine", keep_checkpoints=2)
    export = queue.until(exports.start_export(store, run.id, "adapter", checkpoint=5))
    score = queue.until(evaluations.start_evaluation(store, run.id, str(rows_file), checkpoint=5))
    assert "its adapter, metrics, 2 checkpoints, 1 export and 1 score." in cost(queue, "run:mine")
    assert "Steps 5 and 6 can no longer be exported" in cost(queue, "checkpoints:mine")
    assert "for as long as the checkpoint at step 5 is kept" in cost(queue, f"export:{export.id}")

    storage.free(store, "checkpoints:mine")

    assert cost(queue, f"export:{export.id}") == (
        "It cannot be exported again, since the checkpoint at step 5 is gone."
    )
    assert "cannot be scored again" in cost(queue, f"scoring:{score.id}")
    pages = {
        f"run:{run.id}": f"/runs/{run.id}",
        f"export:{export.id}": f"/runs/{run.id}/checkpoint?checkpoint=5",
        f"scoring:{score.id}": f"/scorings/{score.id}",
        f"dataset:{score.dataset_id}": f"/datasets/{score.dataset_id}",
    }
    for key, page in pages.items():
        said = client.get(f"/api/storage/{key}").json()["consequence"]
        assert said == items(store)[key].consequence
        for path in (page, "/storage"):
            assert any(question.endswith(said) for question in questions_on(client, path)), path


def test_an_export_is_kept_while_it_is_a_base_or_cannot_be_made_again(queue, tmp_path):
    store = queue.store
    run, other = queue.finished({"unchecked": "No room."}), queue.finished(name="other")
    export = queue.until(exports.start_export(store, run.id, "merged"))
    base_on(queue, other, store.folder(export).result)
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    save_file({"weight": np.ones(3)}, folder / "model.safetensors")
    base_on(queue, run, folder, fingerprint=fingerprint_of(folder))
    assert cost(queue, f"export:{export.id}") == "The run can be exported again."

    save_file({"weight": np.zeros(3)}, folder / "model.safetensors")

    assert "its base model is no longer in" in cost(queue, f"export:{export.id}")
    with pytest.raises(ConflictError, match="cannot be made again"):
        exports.start_export(store, run.id, "merged")
    with pytest.raises(ConflictError, match="the base model of other"):
        exports.delete_export(store, export.id)
    runs.delete_run(store, run.id)
    assert (store.folder(export).result / "weights").exists()


def test_in_use_names_the_run_and_twins_are_told_apart(queue, rows_file):
    first, second = queue.start(name="twin"), queue.start(name="twin")
    runs.stop_run(queue.store, first.id)

    for key in ("cache", f"dataset:{queue.dataset.id}", f"checkpoints:{second.id}"):
        with pytest.raises(ConflictError, match=rf"the run twin \({second.id}\)\."):
            storage.free(queue.store, key)
    twin = datasets.add_dataset(queue.store, str(rows_file))
    assert items(queue.store)[f"dataset:{twin.id}"].title == f"doubles.csv ({twin.id})"
    assert f"Cloning one needs the same file to be added again. So does resuming twin ({first.id})" in cost(
        queue, f"dataset:{queue.dataset.id}"
    )


def test_what_only_the_disk_holds_is_never_called_cache_or_leftovers(queue, tuneloft, recipe, monkeypatch):
    for method in ("lora", "full"):
        assert tuneloft("train", recipe(name=method, method=method, max_steps=1))[0] == 0
    adapter, full = (runs.get_run(queue.store, name) for name in ("lora", "full"))
    assert "its fully tuned weights and metrics" in tuneloft("delete", "full", "--dry-run")[1]
    files = [adapters.result_folder(queue.store, run) / "weights" for run in (adapter, full)]

    execute(queue.store, "UPDATE adapterchunk SET content = x'00'")
    with pytest.raises(TuneloftError, match="fails its checksum: lora"):
        storage.free(queue.store, "cache")

    moved = queue.store.home.root.with_name("afresh")
    shutil.copytree(queue.store.home.root, moved, ignore=shutil.ignore_patterns("tuneloft.db*"))
    files = [moved / file.relative_to(queue.store.home.root) for file in files]
    afresh = Store(Home(moved, moved / "jobs"))
    monkeypatch.setattr(storage, "LEFT_OVER_AFTER_SECONDS", -1)
    for key in ("cache", "leftovers"):
        storage.free(afresh, key)
    for run, file in zip((adapter, full), files, strict=True):
        assert file.exists()
        assert "may be the only copy" in items(afresh)[f"orphan:{run.id}"].consequence
        storage.free(afresh, f"orphan:{run.id}")
        assert not file.exists()


def test_an_unreadable_value_costs_only_its_own_run_what_needs_it(queue, client, tmp_path):
    store, spoilt = queue.store, queue.finished({"judged": True}, name="spoilt")
    for column, text in [
        ("recipe", '{"model": "m", "dataset": "d", "version": 7}'),
        ("recipe", '{"model": "m", "dataset": "d", "lora_rank": -1}'),
        *((column, '{"cut') for column in ("recipe", "verdict", "result", "engine", "prepared")),
    ]:
        execute(store, f"UPDATE run SET {column} = ?", text)
        for path in ("/", "/storage", "/adapters", "/playground", "/v1/models", f"/api/runs/{spoilt.id}"):
            assert client.get(path).status_code == 200, (column, path)
        assert "The stored recipe cannot be read" in client.get(f"/runs/{spoilt.id}").text
    assert len([note for note in queue.history(spoilt).notes if "cannot be read" in note["text"]]) == 3
    with pytest.raises(InputError, match="cannot be trained, resumed or cloned"):
        runs.clone_recipe(store, "spoilt")

    queued, sound = queue.start(), queue.start(max_steps=1)
    execute(store, "UPDATE run SET recipe = '[]' WHERE id = ?", queued.id)
    assert queue.until(sound).status == "finished"
    assert "cannot be read" in queue.until(queued).error
    assert queue.until(exports.start_export(store, "spoilt", "adapter")).verified
    assert execute(store, "SELECT recipe FROM run WHERE id = ?", queued.id) == [("[]",)]
    write_backup(store, tmp_path / "backup.zip")
    (tmp_path / "new").mkdir()
    assert restore_backup(Store(Home(tmp_path / "new", tmp_path / "new")), tmp_path / "backup.zip").runs == 3
    for run in (spoilt, queued):
        runs.delete_run(store, run.id)
    assert [run.id for run in runs.list_runs(store)] == [sound.id]


def test_a_generation_whose_settings_cannot_be_read_is_listed_backed_up_and_deleted(queue, client, tmp_path):
    store = queue.store
    settings = parse_generation({"source": queue.dataset.id, "make": "answers", "teacher": "some/model"})
    job = generating.stop_generation(store, generating.start_generation(store, settings).id)
    (store.folder(job).path / REPLIES_FILE).touch()
    execute(store, "UPDATE generation SET settings = ?", '{"cut')

    assert [listed["id"] for listed in client.get("/api/generations").json()] == [job.id]
    assert client.get("/storage").status_code == 200
    with pytest.raises(InputError, match="stored settings cannot be read"):
        generating.resume_generation(store, job.id)
    write_backup(store, tmp_path / "backup.zip")
    (tmp_path / "new").mkdir()
    restored = Store(Home(tmp_path / "new", tmp_path / "new"))
    restore_backup(restored, tmp_path / "backup.zip")
    assert execute(restored, "SELECT settings FROM generation") == [('{"cut',)]
    generating.delete_generation(store, job.id)
    assert generating.list_generations(store) == []
