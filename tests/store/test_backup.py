import json
import shutil
import sqlite3
import subprocess
import zipfile
from contextlib import closing

import pytest
import stand_ins
from answered_runs import answered_run, asked
from loopback_model import LoopbackModel
from pictures import mark, picture
from small_disk import SmallDisk
from studio_process import TUNELOFT, end_workers, environment_for
from teaching import echo, echoed, exchanges, prompts, read_rows, times_asked, write_rows

from tuneloft.data.images.store import IMAGES, ImageStore
from tuneloft.errors import ConflictError, InputError, TuneloftError
from tuneloft.home import Home
from tuneloft.queue import states
from tuneloft.queue.dispatcher import Dispatcher
from tuneloft.recipe import parse_recipe
from tuneloft.recipe.generation import parse_generation
from tuneloft.service import credentials, evaluations, exports, generating, lineage, runs, sweeps
from tuneloft.store import adapters, history
from tuneloft.store.backup import DATABASE, LABEL, restore_backup, write_backup
from tuneloft.store.database import Store
from tuneloft.store.tables import Evaluation, Run


@pytest.fixture
def new_store(tmp_path):
    """Its job folders are apart from its home."""
    for name in ("home", "jobs"):
        (tmp_path / "new" / name).mkdir(parents=True)
    yield Store(Home(tmp_path / "new" / "home", tmp_path / "new" / "jobs"))
    end_workers(tmp_path / "new")


@pytest.fixture
def backup(queue, tmp_path):
    queue.finished()
    write_backup(queue.store, tmp_path / "backup.zip")
    return tmp_path / "backup.zip"


def move_to(queue, store):
    end_workers(queue.store.home.root)
    shutil.rmtree(queue.store.home.root)
    queue.store, queue.dispatcher = store, Dispatcher(store)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_restored_run_is_the_same_and_can_be_run_again(queue, new_store, rows_file, tmp_path):
    recipe = parse_recipe(stand_ins.scripted(rows_file, {"judged": True, "bytes": adapters.CHUNK_BYTES + 1}))
    sweep = sweeps.start_sweep(queue.store, recipe, {"seed": [1]})
    run = queue.until(sweeps.ranking(queue.store, sweep.id).places[0].run)
    scoring = queue.until(evaluations.start_evaluation(queue.store, run.id, run.dataset_id))
    before, adapter = queue.history(run), files_in(adapters.result_folder(queue.store, run))
    credentials.save_hub_token(queue.store, "hf_secret")
    secrets = [b"hf_secret", queue.store.home.access_token().encode()]

    assert write_backup(queue.store, tmp_path / "backup.zip").runs == 1
    rows_file.unlink()
    move_to(queue, new_store)
    added = restore_backup(new_store, tmp_path / "backup.zip")

    assert (added.runs, added.datasets, added.notes) == (1, 1, [])
    with zipfile.ZipFile(tmp_path / "backup.zip") as archive:
        assert not any(secret in archive.read(name) for name in archive.namelist() for secret in secrets)
    after = queue.history(run)
    assert (after.metrics, after.evaluations, after.log) == (before.metrics, before.evaluations, before.log)
    assert (after.run.recipe, after.run.verdict, after.run.ended_at) == (
        run.recipe,
        run.verdict,
        run.ended_at,
    )
    assert files_in(adapters.result_folder(new_store, after.run)) == adapter
    assert [len(evaluations.answers_of(new_store, job.id).answers) for job in (run, scoring)] == [3, 5]
    assert sweeps.ranking(new_store, sweep.id).places[0].rank == 1
    assert queue.until(exports.start_export(new_store, run.id, "adapter")).verified
    again = queue.until(runs.start_run(new_store, runs.clone_recipe(new_store, run.id)))
    assert (again.status, again.dataset_id) == ("finished", run.dataset_id)
    assert restore_backup(new_store, tmp_path / "backup.zip").runs == 0


def test_a_run_at_work_comes_back_stopped_and_resumes(queue, new_store, rows_file, tmp_path):
    recipe = parse_recipe(stand_ins.scripted(rows_file, {"hold_at": 2}))
    run = queue.until_step(runs.start_run(queue.store, recipe), 2)
    assert "from its first step" in write_backup(queue.store, tmp_path / "backup.zip").notes[0]
    move_to(queue, new_store)

    restore_backup(new_store, tmp_path / "backup.zip")

    assert (queue.now(run).status, queue.now(run).pid, queue.steps(run)) == ("stopped", None, [1, 2])
    queue.release(runs.resume_run(new_store, run.id))
    assert queue.until(run).status == "finished"
    assert queue.steps(run) == [1, 2, 3, 4, 5, 6]


def test_a_teachers_replies_come_back_and_are_not_asked_for_again(queue, new_store, tmp_path):
    with LoopbackModel(echo) as server:
        source = write_rows(tmp_path / "asked.jsonl", prompts(6))
        values = {"source": str(source), "make": "answers", "teacher": {"url": server.url, "model": "big"}}
        capped = parse_generation(values | {"max_rows": 4, "concurrency": 1})
        job = queue.until(generating.start_generation(queue.store, capped))
        write_backup(queue.store, tmp_path / "backup.zip")
        move_to(queue, new_store)

        notes = restore_backup(new_store, tmp_path / "backup.zip").notes
        assert [one.id for one in generating.list_generations(new_store)] == [job.id]
        assert len(read_rows(generating.rows_of(new_store, queue.now(job)))) == 4
        assert notes == ["Generations added, with their teachers' replies: 1."]
        job = queue.until(generating.start_generation(new_store, parse_generation(values)))

    assert exchanges(read_rows(generating.rows_of(new_store, job))) == echoed(6)
    assert set(times_asked(server).values()) == {1}
    assert restore_backup(new_store, tmp_path / "backup.zip").notes == []


def test_a_scoring_comes_back_with_its_notes(queue, new_store, tmp_path):
    run = queue.finished()
    scoring = queue.until(evaluations.start_evaluation(queue.store, run.id, run.dataset_id))
    with queue.store.write() as session:
        states.warn(session, session.get_one(Evaluation, scoring.id), "3 rows were skipped.")
    write_backup(queue.store, tmp_path / "backup.zip")

    restore_backup(new_store, tmp_path / "backup.zip")

    assert [note["text"] for note in history.notes_of(new_store, scoring)] == ["3 rows were skipped."]


def test_answers_keep_their_images_after_their_dataset_is_deleted(store, new_store, tmp_path):
    answered, trained_on = picture(1), picture(2)
    run = answered_run(store, "sees", [(asked(1, f"{mark(answered)}What is it?", "Red"), "Red")])
    for content in (answered, trained_on):
        ImageStore(store.folder(run).data / IMAGES).add(content)
    write_backup(store, tmp_path / "backup.zip")

    restore_backup(new_store, tmp_path / "backup.zip")

    assert [file.read_bytes() for file in (new_store.folder(run).data / IMAGES).iterdir()] == [answered]


def test_full_weights_are_carried_on_request(queue, new_store, tmp_path):
    run, file = queue.finished(method="full"), tmp_path / "backup.zip"

    assert "--weights" in write_backup(queue.store, file).notes[0]
    restore_backup(new_store, file)
    with pytest.raises(TuneloftError, match="are gone"):
        adapters.result_folder(new_store, run)

    write_backup(queue.store, file, weights=True)
    restore_backup(new_store, file)
    assert files_in(adapters.result_folder(new_store, run)) == files_in(queue.store.folder(run).result)


def stopped_here_and_finished_elsewhere(queue, new_store, file, **settings):
    recipe = stand_ins.scripted(file.with_name("doubles.csv"), {"hold_at": 2, "judged": True}, **settings)
    run = queue.until_step(runs.start_run(queue.store, parse_recipe(recipe)), 2)
    write_backup(queue.store, file)
    restore_backup(new_store, file)
    queue.release(run)
    run = queue.until(run)
    write_backup(queue.store, file)
    return run


def test_a_run_that_is_stopped_here_takes_the_result_from_the_backup(queue, new_store, rows_file, tmp_path):
    run = stopped_here_and_finished_elsewhere(queue, new_store, tmp_path / "backup.zip")
    runs.resume_run(new_store, run.id)
    with pytest.raises(ConflictError, match="Stop it, and restore again"):
        restore_backup(new_store, tmp_path / "backup.zip")
    runs.stop_run(new_store, run.id)
    lineage.annotate_run(new_store, run.id, "mine", "Written here.")

    added = restore_backup(new_store, tmp_path / "backup.zip")

    after = runs.run_history(new_store, run.id)
    assert added.runs == 1 and "now has the backup's result" in added.notes[0]
    assert (after.run.status, after.run.verdict) == ("finished", run.verdict)
    assert (after.run.name, after.run.user_notes) == ("mine", "Written here.")
    assert after.metrics == queue.history(run).metrics
    adapter = files_in(adapters.result_folder(queue.store, run))
    assert files_in(adapters.result_folder(new_store, after.run)) == adapter
    assert len(evaluations.answers_of(new_store, run.id).answers) == 3

    # As a salvage leaves a run whose adapter was lost.
    adapters.discard_chunks(new_store, run)
    with new_store.write() as session:
        session.get_one(Run, run.id).adapter_stored = False
    assert "are now back" in restore_backup(new_store, tmp_path / "backup.zip").notes[0]
    assert files_in(adapters.result_folder(new_store, runs.get_run(new_store, run.id))) == adapter


def test_a_backup_without_its_weights_does_not_finish_a_run(queue, new_store, rows_file, tmp_path):
    run = stopped_here_and_finished_elsewhere(queue, new_store, tmp_path / "backup.zip", method="full")

    assert "stays unfinished" in restore_backup(new_store, tmp_path / "backup.zip").notes[0]
    assert runs.get_run(new_store, run.id).status == "stopped"


@pytest.mark.parametrize(("options", "advice"), [("ro", "Read-only file system. Check"), ("rw", "more room")])
def test_only_a_full_disk_is_advised_to_have_more_room(store, tmp_path, options, advice):
    with SmallDisk(tmp_path / "disk", 1, options) as disk:
        if options == "rw":
            disk.leave_free(0)
        command = [*disk.inside, *TUNELOFT, "backup", tmp_path / "disk" / "backup.zip"]
        done = subprocess.run(command, env=environment_for(store.home.root), capture_output=True, text=True)

    assert done.returncode and advice in done.stderr


@pytest.mark.parametrize("name", ["doubles.csv", ".", "missing/backup.zip"])
def test_a_backup_replaces_nothing_but_a_backup(store, rows_file, name):
    with pytest.raises(InputError, match=r"another name|Check its folder"):
        write_backup(store, rows_file.parent / name)
    assert rows_file.read_text() == stand_ins.ROWS


def repacked(backup, changes):
    with zipfile.ZipFile(backup) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    with zipfile.ZipFile(backup.with_name("changed.zip"), "w") as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return backup.with_name("changed.zip").read_bytes()


def after_sql(backup, statement):
    with zipfile.ZipFile(backup) as archive:
        database = backup.with_name("changed.db")
        database.write_bytes(archive.read(DATABASE))
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(statement)
    return repacked(backup, {DATABASE: database.read_bytes()})


def test_bad_and_foreign_files_are_refused_and_change_nothing(backup, new_store, tmp_path):
    whole = backup.read_bytes()
    newer = json.dumps({"format": 1, "tuneloft": "9.0", "revision": "9999", "runs": 1})
    cases = [
        (b"", "not a backup"),
        (stand_ins.ROWS.encode(), "not a backup"),
        (whole[: len(whole) // 2], "only a part"),
        (repacked(backup, {LABEL: None}), "not a backup"),
        (repacked(backup, {LABEL: newer}), "newer Tuneloft"),
        (repacked(backup, {LABEL: "{"}), "damaged"),
        (whole[:5000] + bytes(byte ^ 1 for byte in whole[5000:5100]) + whole[5100:], "Bad CRC"),
        (repacked(backup, {DATABASE: "Not a database. " * 100}), "cannot be opened"),
        (repacked(backup, {DATABASE: ""}), "0 of its 1 runs"),
        (repacked(backup, {"jobs/0123456789/../../../outside": "x"}), "does not belong"),
        (repacked(backup, {str(tmp_path / "outside"): "x"}), "does not belong"),
        (repacked(backup, {"access-token": "x"}), "does not belong"),
        (repacked(backup, {"jobs/0123456789/a": "x", "jobs/0123456789/a/b": "x"}), "damaged"),
        (after_sql(backup, "UPDATE run SET id = '../outside'"), "does not belong"),
        (after_sql(backup, "UPDATE run SET dataset_id = '..'"), "does not belong"),
        (after_sql(backup, "UPDATE adapterchunk SET path = '../../../' || path"), "does not belong"),
        (after_sql(backup, "UPDATE run SET recipe = '{}'"), "damaged"),
        (after_sql(backup, "DROP TABLE scoring"), "damaged"),
    ]
    before = set(tmp_path.glob("new/**/*"))

    for content, message in cases:
        backup.write_bytes(content)
        with pytest.raises(InputError, match=message):
            restore_backup(new_store, backup)
    with pytest.raises(InputError, match="Check the path"):
        restore_backup(new_store, tmp_path / "missing.zip")

    assert set(tmp_path.glob("new/**/*")) == before
    assert not list(tmp_path.rglob("outside"))
    assert runs.list_runs(new_store) == []


def test_a_backup_too_large_for_the_disk_is_refused_before_it_is_unpacked(backup, new_store, monkeypatch):
    nearly_full = shutil.disk_usage(backup)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)

    with pytest.raises(InputError, match="Free some space"):
        restore_backup(new_store, backup)
