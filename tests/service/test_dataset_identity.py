"""A dataset's id names the rows that were read, whatever becomes of the file or the Hub's copy."""

import json
import os
import shutil

import pytest
import sqlalchemy
import stand_ins
from alembic import command, config
from hub_server import Refusal, serve_hub
from huggingface_hub import constants

from tuneloft.data.content_ids import id_of, id_of_file
from tuneloft.data.table import TableFolder
from tuneloft.errors import InputError
from tuneloft.home import Home
from tuneloft.queue import states
from tuneloft.queue.kinds import kind_of
from tuneloft.recipe import parse_recipe
from tuneloft.service import datasets, evaluations, records, runs
from tuneloft.store.database import MIGRATIONS, Store, table_folder
from tuneloft.store.tables import Dataset, Status


def answers_in(queue, dataset):
    assert queue.until(dataset).status == "finished", queue.now(dataset).error
    return [row.cells["a"] for row in TableFolder(table_folder(queue.store, dataset.id))]


def notes_of(queue, run):
    return " ".join(note["text"] for note in queue.history(run).notes)


def start(store, dataset, **settings):
    return runs.start_run(store, parse_recipe(stand_ins.scripted(dataset, **settings)))


def test_a_file_that_is_overwritten_or_removed_before_its_import_keeps_its_rows(queue, tmp_path):
    file, added = tmp_path / "rows.csv", []
    for answer in ("first", "second"):
        file.write_text(f"q,a\nWhich?,{answer}\n")
        added.append(datasets.add_dataset(queue.store, str(file)))
    file.unlink()

    assert [answers_in(queue, dataset) for dataset in added] == [["first"], ["second"]]
    assert not list(queue.store.home.jobs.glob("**/rows.csv"))


def test_rows_that_have_gone_from_the_home_are_read_again(queue, rows_file):
    dataset = queue.until(datasets.add_dataset(queue.store, str(rows_file)))
    assert not datasets.add_dataset(queue.store, str(rows_file)).active
    shutil.rmtree(table_folder(queue.store, dataset.id))

    again = datasets.add_dataset(queue.store, str(rows_file))

    assert (again.id, again.status) == (dataset.id, "queued")


def test_a_path_that_the_release_queued_is_refused_if_it_has_changed(queue, rows_file):
    dataset = Dataset(id=id_of_file(rows_file), name=rows_file.name, source=str(rows_file))
    with queue.store.write() as session:
        states.enqueue(session, dataset)
    rows_file.write_text("q,a\nOther,rows\n")

    assert "has changed since it was added" in queue.until(dataset).error


def test_a_resumed_run_says_that_its_file_has_changed(queue, rows_file):
    run = runs.stop_run(queue.store, start(queue.store, rows_file).id)
    rows_file.write_text("q,a\nOther,rows\n")

    assert runs.resume_run(queue.store, run.id).dataset_id == id_of_file(rows_file)
    assert "doubles.csv has changed since the run was started" in notes_of(queue, run)


def test_the_migration_keeps_ids_and_doubts_those_that_share_a_path_and_rows(tmp_path, rows_file):
    home = Home(tmp_path, tmp_path)
    ids = {id_of_file(rows_file): "same", "b" * 12: "same", "c" * 12: "other"}
    engine, settings = sqlalchemy.create_engine(f"sqlite:///{home.database}"), config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS))
    with engine.begin() as connection:
        settings.attributes["connection"] = connection
        command.upgrade(settings, "0002")
        table = sqlalchemy.Table("dataset", sqlalchemy.MetaData(), autoload_with=connection)
        for id, checksum in ids.items():
            dataset = Dataset(id=id, name="doubles.csv", source=str(rows_file), status=Status.finished)
            values = dataset.model_dump(include=set(table.c.keys()))
            connection.execute(table.insert(), values | {"table": json.dumps({"checksum": checksum})})
    engine.dispose()

    store = Store(home)

    assert [bool(records.get(store, Dataset, id).caveat) for id in ids] == [True, True, False]
    anew = datasets.add_dataset(store, str(rows_file))
    assert anew.id not in ids
    assert datasets.add_dataset(store, str(rows_file)).id == anew.id


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """For this process and for its workers."""
    with serve_hub() as hub:
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        hub.add("org/rows", {"train.csv": b"q,a\nQ,wrong\n", "test.csv": b"q,a\nQ,held\n"})
        yield hub


def test_a_corrected_hub_dataset_is_another_and_an_unreached_hub_is_said(queue, hub):
    store, repository = queue.store, hub.repositories["org/rows"]
    first = datasets.add_dataset(store, "org/rows")
    assert datasets.add_dataset(store, "org/rows").id == first.id
    repository.commit(repository.files | {"train.csv": b"q,a\nQ,right\n"})

    assert answers_in(queue, first) == ["wrong"]
    hub.outage = Refusal(500, "Down")
    run = runs.stop_run(store, start(store, "org/rows").id)
    assert run.dataset_id == first.id
    assert "The Hub did not give org/rows" in notes_of(queue, run)

    hub.outage = None
    second = datasets.add_dataset(store, "org/rows")
    assert second.id != first.id
    assert kind_of(second).spec(store, second).hub_revision == repository.head


def test_the_id_of_a_hub_dataset_of_the_release_is_still_made_the_same_way():
    assert id_of("org/rows", None, "test") == "f0d797823f0e"


def test_an_evaluation_dataset_has_its_own_config_and_split(queue, hub):
    def parts(run):
        found = [records.get(queue.store, Dataset, id) for id in run.dataset_ids]
        return [(one.hub_config, one.hub_split, one.hub_revision) for one in found]

    def clone(**changes):
        return runs.start_run(queue.store, runs.clone_recipe(queue.store, run.id, changes))

    repository = hub.repositories["org/rows"]
    settings, commit = {"dataset_config": "en", "eval_dataset": "org/rows"}, repository.head
    run = start(queue.store, "org/rows", **settings, dataset_split="train[:9]", eval_dataset_split="test")
    assert parts(run) == [("en", "train[:9]", commit), ("en", "test", commit)]
    assert parts(start(queue.store, "org/rows", **settings, eval_dataset_config="de"))[1][:2] == ("de", None)

    with queue.store.write() as session:
        for id in run.dataset_ids:
            session.get_one(Dataset, id).status = Status.finished
    repository.commit({})
    assert clone().dataset_ids == run.dataset_ids
    assert parts(clone(dataset_split="train[:5]"))[0] == ("en", "train[:5]", commit)
    assert parts(clone(dataset_split=None))[0] == ("en", None, repository.head)
    assert clone(eval_dataset=queue.dataset.id).recipe.eval_dataset_split is None


def test_a_split_of_a_file_is_never_ignored_in_silence(queue):
    file = queue.dataset.id
    with pytest.raises(InputError, match=r"train\[:5\] takes a part only of a Hub dataset"):
        queue.start(dataset_split="train[:5]")
    run = queue.finished(eval_dataset=file, eval_dataset_split="test")
    assert "`eval_dataset_split` has no effect" in notes_of(queue, run)
    with pytest.raises(InputError, match="has no config or split"):
        evaluations.start_evaluation(queue.store, run.id, file, split="test")


def test_names_in_latin_1_give_a_run_or_a_clear_refusal(tuneloft, recipe, tmp_path, monkeypatch):
    folder = tmp_path / os.fsdecode(b"donn\xe9es")
    (folder / "model").mkdir(parents=True)
    (folder / "rows.csv").write_text(stand_ins.ROWS)
    odd_file = shutil.copy(folder / "rows.csv", folder / os.fsdecode(b"\xe9t\xe9.csv"))
    monkeypatch.chdir(folder)

    assert tuneloft("train", shutil.copy(recipe(dataset="rows.csv", max_steps=1), folder))[0] == 0
    assert tuneloft("eval", "first", "--dataset", odd_file)[0] == 0
    assert tuneloft("export", "first", "--format", "adapter", "--out", "out", "--json")[0] == 0
    assert tuneloft("backup", "backup.zip")[0] == tuneloft("restore", "backup.zip")[0] == 0
    assert tuneloft("data", "show", odd_file, "--json")[0] == 0
    status, _, said = tuneloft("train", recipe(model="model"))
    assert status == 2 and "donn?es/model has a name that is not UTF-8" in said
    for arguments in (["show", folder.name], ["storage", "--free", f"export:{folder.name}"]):
        assert tuneloft(*arguments)[0] == 2
    monkeypatch.setenv("TUNELOFT_HOME", str(folder / "home"))
    status, _, said = tuneloft("runs")
    assert status == 2 and "Set TUNELOFT_HOME" in said
