"""A damaged database is named, with the way out, and what it still holds is copied out."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tuneloft.home import Home
from tuneloft.service import runs
from tuneloft.store import adapters
from tuneloft.store.database import Store, StoreError
from tuneloft.store.salvage import salvage_into

pytestmark = pytest.mark.slow
PAGE = 4096


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Original:
    """Two finished runs, whose adapters are of several chunks."""

    def __init__(self, queue, place):
        self.runs = [queue.finished({"bytes": size}, name=f"../{size}") for size in (13_000, 100)]
        self.adapters = {run.id: contents(adapters.result_folder(queue.store, run)) for run in self.runs}
        self.cache, self.place = queue.store.home.cache, place
        with closing(sqlite3.connect(queue.store.home.database)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self.roots = dict(connection.execute("SELECT name, rootpage - 1 FROM sqlite_master"))
        self.bytes = queue.store.home.database.read_bytes()

    def with_page_lost(self, page):
        shutil.rmtree(self.place, ignore_errors=True)
        (home := Home(self.place / "home", self.place / "home" / "jobs")).jobs.mkdir(parents=True)
        home.database.write_bytes(
            self.bytes[: page * PAGE] + b"\xaa" * PAGE + self.bytes[(page + 1) * PAGE :]
        )
        return home

    def page_in_the_first_adapter(self):
        return self.bytes.index(self.adapters[self.runs[0].id]["weights"][5000:5020]) // PAGE


@pytest.fixture
def original(queue, monkeypatch, tmp_path):
    monkeypatch.setattr(adapters, "CHUNK_BYTES", 9000)
    return Original(queue, tmp_path / "damaged")


def test_commands_offer_the_salvage_which_gives_a_database_to_go_on_with(original, tuneloft, monkeypatch):
    home, out = original.with_page_lost(original.roots["metric"]), original.place / "out"
    before = home.database.read_bytes()
    monkeypatch.setenv("TUNELOFT_HOME", str(home.root))

    for command in (["metrics", original.runs[0].id], ["backup", original.place / "backup.zip"]):
        status, _, remarks = tuneloft(*command)
        assert status == 1 and "`tuneloft salvage FOLDER`" in remarks
    status, printed, _ = tuneloft("salvage", out)

    assert status == 0 and "Whole adapters: 2 of 2" in printed and "these tables: metric." in printed
    assert home.database.read_bytes() == before
    assert (
        contents(out / "adapters" / f"13000-{original.runs[0].id}") == original.adapters[original.runs[0].id]
    )
    assert sorted(path.name for path in out.iterdir()) == ["adapters", "tuneloft.db"]
    assert "not an empty folder" in tuneloft("salvage", out)[2]
    store = Store(Home(out, out))
    for run in original.runs:
        again = runs.get_run(store, run.id)
        assert (again.status, again.recipe) == ("finished", run.recipe)
        assert contents(adapters.result_folder(store, again)) == original.adapters[run.id]


@pytest.mark.parametrize("cache", ["sound", "spoilt", "gone"])
def test_a_file_that_fails_its_checksum_comes_from_the_cache_or_is_named_as_lost(original, cache):
    home, first = original.with_page_lost(original.page_in_the_first_adapter()), original.runs[0].id
    if cache != "gone":
        shutil.copytree(original.cache, home.cache)
    if cache == "spoilt":
        (home.cache / "adapters" / first / "weights").write_bytes(bytes(13_000))

    saved = {one.run_id: one for one in salvage_into(home, original.place / "out").adapters}

    assert saved[original.runs[1].id].whole
    if cache == "sound":
        assert (saved[first].whole, saved[first].from_cache) == (True, ["weights"])
        assert contents(saved[first].folder) == original.adapters[first]
    else:
        assert (saved[first].whole, saved[first].lost_files) == (False, ["weights"])
        assert saved[first].folder.suffix == ".incomplete"
        assert not runs.get_run(Store(Home(original.place / "out", home.jobs)), first).adapter_stored


def test_with_its_first_page_lost_the_cached_adapters_are_left(original):
    home = original.with_page_lost(0)
    shutil.copytree(original.cache, home.cache)

    saved = salvage_into(home, original.place / "out")

    assert saved.database is None
    assert {one.run_id: contents(one.folder) for one in saved.adapters} == original.adapters


def test_a_file_that_is_cut_short_gives_the_runs_before_the_cut(original):
    home = original.with_page_lost(len(original.bytes) // PAGE)
    os.truncate(home.database, original.page_in_the_first_adapter() * PAGE)

    saved = salvage_into(home, original.place / "out")

    assert saved.database
    assert not any(one.whole for one in saved.adapters if one.run_id == original.runs[0].id)


def test_no_page_that_is_lost_gives_a_traceback_or_a_wrong_adapter(original, tuneloft, monkeypatch):
    pages = [original.bytes[start : start + PAGE] for start in range(0, len(original.bytes), PAGE)]
    holding_rows = [number for number, page in enumerate(pages) if page.count(0) < PAGE - 8]
    for page in [original.roots["ix_export_status"], *holding_rows]:
        home, out = original.with_page_lost(page), original.place / "out"
        monkeypatch.setenv("TUNELOFT_HOME", str(home.root))
        for command in (["runs"], ["backup", original.place / "backup.zip"]):
            status, _, remarks = tuneloft(*command)
            assert status == 0 or "tuneloft salvage" in remarks, (page, remarks)

        saved = json.loads(tuneloft("salvage", out, "--json")[1])

        # The last status is the backup's, which may hold no spoilt adapter.
        assert status or [adapter["whole"] for adapter in saved["adapters"]] == [True, True], page
        for adapter in saved["adapters"]:
            files = contents(out / adapter["folder"]) if adapter["folder"] else {}
            assert files.items() <= original.adapters[adapter["run_id"]].items(), page
            assert not adapter["whole"] or files == original.adapters[adapter["run_id"]], page
        if saved["database"]:
            with closing(sqlite3.connect(saved["database"])) as connection:
                assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_unsaved_changes_to_a_lost_dataset_cost_no_run(original, queue):
    with closing(sqlite3.connect(queue.store.home.database)) as connection, connection:
        connection.execute("INSERT INTO unsavedrow (dataset_id, row) VALUES ('ffffffffffff', 1)")

    saved = salvage_into(queue.store.home, original.place)

    assert saved.runs == 2
    with closing(sqlite3.connect(saved.database)) as connection:
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []


def test_a_garbled_row_that_sqlite_takes_for_sound_is_left_out(original, queue):
    spoilt, sound = original.runs
    with closing(sqlite3.connect(queue.store.home.database)) as connection, connection:
        connection.execute("""UPDATE run SET progress = '{"cut' WHERE id = ?""", [spoilt.id])
    with pytest.raises(StoreError, match="tuneloft salvage"):
        runs.get_run(queue.store, spoilt.id)

    saved = salvage_into(queue.store.home, original.place)

    assert saved.tables_with_losses == ["run"]
    assert [run.id for run in runs.list_runs(Store(Home(original.place, original.place)))] == [sound.id]
    assert {one.run_id: contents(one.folder) for one in saved.adapters} == original.adapters
