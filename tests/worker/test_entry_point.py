import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tuneloft.protocol.job_folder import JobFolder
from tuneloft.worker import __main__ as worker


@pytest.mark.parametrize(("ranks", "is_told"), [(None, True), (1, True), (2, False)])
def test_a_lost_connection_is_a_lost_rank_only_where_there_are_others(tmp_path, monkeypatch, ranks, is_told):
    def lose_a_connection(_):
        raise RuntimeError("Connection reset by peer")

    for name, value in {"TORCHELASTIC_RUN_ID": "a", "RANK": 0, "WORLD_SIZE": ranks}.items() if ranks else ():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(worker, "STOP_SIGNALS", ())
    monkeypatch.setattr(worker, "configure_libraries", lambda: None)
    monkeypatch.setattr(JobFolder, "read_spec", lose_a_connection)

    assert worker.main(JobFolder(tmp_path)) == 1

    told = [event.message for event, _ in JobFolder(tmp_path).read()]
    assert told == ["RuntimeError: Connection reset by peer\nThe log has the details."] * is_told


def test_what_a_job_made_is_on_the_disk_before_it_is_called_finished(tmp_path, monkeypatch):
    folder, flushed, result = JobFolder(tmp_path), {}, SimpleNamespace(model_dump=lambda mode: {})
    made = [folder.prepared, folder.data / "train" / "tokens", folder.result / "weights"]
    for file in made:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.setattr(worker, "STOP_SIGNALS", ())
    monkeypatch.setattr(worker, "configure_libraries", lambda: None)
    monkeypatch.setattr(worker, "import_for_good", lambda _: SimpleNamespace(run=lambda *_: result))
    monkeypatch.setattr(JobFolder, "read_spec", lambda _: SimpleNamespace(kind="evaluate"))
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.update({Path(f"/proc/self/fd/{fd}").resolve(): list(folder.read())})
    )

    assert worker.main(folder) == 0

    assert flushed == {file: [] for file in made}
