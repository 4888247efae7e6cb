import random
import shutil
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event
from sqlmodel import SQLModel, update

from tuneloft.errors import ConflictError, InputError, TuneloftError
from tuneloft.home import Home
from tuneloft.protocol.events import HeldOutEvent, MetricEvent
from tuneloft.queue import follower
from tuneloft.service import exports, runs
from tuneloft.store import adapters, history
from tuneloft.store.database import Store
from tuneloft.store.tables import AdapterChunk, Run

THREE_CHUNKS = 2 * adapters.CHUNK_BYTES + 5


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def database_bytes(store):
    return sum(path.stat().st_size for path in store.home.root.glob("tuneloft.db*"))


def test_the_migrations_give_the_tables(store):
    with store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_the_database_is_sound_after_a_run(queue):
    queue.finished()

    with sqlite3.connect(queue.store.home.database) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_database_from_a_newer_version_is_left_alone(store):
    with sqlite3.connect(store.home.database) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(TuneloftError, match="newer Tuneloft"):
        Store(store.home)


def test_a_damaged_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "tuneloft.db").write_text("Not a database. " * 100)

    with pytest.raises(TuneloftError, match="move it away"):
        Store(Home(tmp_path, tmp_path))
    assert (tmp_path / "tuneloft.db").read_text() == "Not a database. " * 100


def test_an_adapter_is_rebuilt_from_the_database_and_deleting_gives_the_space_back(queue):
    run = queue.finished({"bytes": THREE_CHUNKS})
    original = contents(adapters.result_folder(queue.store, run))
    shutil.rmtree(queue.store.home.cache)
    shutil.rmtree(queue.store.folder(run).path)

    rebuilt = adapters.result_folder(queue.store, run)

    assert len(original) == 3
    assert contents(rebuilt) == original
    assert (rebuilt / "weights").read_bytes() == random.Random(0).randbytes(THREE_CHUNKS)
    assert database_bytes(queue.store) > THREE_CHUNKS
    runs.delete_run(queue.store, run.id)
    assert database_bytes(queue.store) < 500_000
    assert not rebuilt.exists()


def test_a_damaged_adapter_is_never_exported(queue):
    run = queue.finished()
    shutil.rmtree(queue.store.home.cache)
    with queue.store.write() as session:
        session.exec(update(AdapterChunk).where(AdapterChunk.path == "weights").values(content=b"x" * 100))

    export = queue.until(exports.start_export(queue.store, run.id, "adapter"))

    assert export.status == "failed"
    assert "fails its checksum" in export.error


def test_an_adapter_stays_on_disk_when_the_database_is_full(queue):
    event.listen(
        queue.store.engine, "checkout", lambda sqlite, *_: sqlite.execute("PRAGMA max_page_count=1500")
    )

    run = queue.finished({"bytes": THREE_CHUNKS})

    assert "could not be copied into the database" in queue.history(run).notes[-1]["text"]
    assert (adapters.result_folder(queue.store, run) / "weights").stat().st_size == THREE_CHUNKS


def test_full_weights_stay_on_disk_and_have_no_adapter(queue):
    run = queue.finished(method="full")

    assert adapters.result_folder(queue.store, run) == queue.store.folder(run).result
    with pytest.raises(InputError, match="Choose merged"):
        exports.start_export(queue.store, run.id, "adapter")


def test_an_export_that_fails_its_check_is_not_handed_over(queue):
    export = queue.until(exports.start_export(queue.store, queue.finished({"broken": True}).id, "merged"))

    assert (export.status, export.verified) == ("failed", False)
    assert not queue.store.folder(export).result.exists()
    with pytest.raises(ConflictError, match="Outputs: They differ"):
        exports.zip_export(queue.store, export.id)


def test_thinning_keeps_spikes_and_both_ends(queue):
    run = queue.start()
    steps = [{"step": step, "loss": 1 + step % 7 / 100, "grad_norm": 1.0} for step in range(1, 20_001)]
    steps[4321]["loss"], steps[9876]["loss"], steps[15_000]["grad_norm"] = 9.0, 0.1, 50.0
    with queue.store.write() as session:
        history.record_metrics(session, session.get_one(Run, run.id), steps)

    kept = [row["step"] for row in queue.history(run, points=300).metrics]

    assert 200 < len(kept) < 310
    assert kept == sorted(kept)
    assert {1, 4322, 9877, 15_001, 20_000} <= set(kept)


def test_events_are_read_again_if_storing_them_failed(queue, monkeypatch):
    run = queue.start()
    for step in (1, 2, 3, 2, 3, 4):
        queue.store.folder(run).append(MetricEvent(step=step, loss=1.0))
    queue.store.folder(run).append(HeldOutEvent(step=4, loss=1.0))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(history, "record_evaluation", lambda *_: 1 / 0)
        follower.follow(queue.store, run)
    assert queue.steps(run) == []

    for _ in range(2):
        follower.follow(queue.store, queue.now(run))
        assert queue.steps(run) == [1, 2, 3, 4]


def test_a_flood_in_the_log_keeps_its_last_lines(queue):
    run = queue.start()
    queue.store.folder(run).log.write_bytes(b"noise\n" * 100_000 + b"the cause \xff\nhalf a li")

    follower.follow(queue.store, run)

    log = queue.history(run).log
    assert len(log) < 40_000
    assert "bytes more are in the log file" in log
    assert log.endswith("the cause \ufffd\n")
