"""`Studio`, on a home without a server, on one with a server, and on a remote studio."""

import asyncio
import datetime
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import stand_ins
from finished_datasets import rows_of
from studio_process import end_workers, environment_for, wait_until

from tuneloft import Studio
from tuneloft.client import rows as client_rows
from tuneloft.errors import ConflictError, InputError, NotFoundError, TuneloftError
from tuneloft.queue import launcher
from tuneloft.recipe import RecipeError
from tuneloft.store.database import Store

ROWS = [{"prompt": f"What is {n} doubled?", "completion": 2 * n} for n in range(40)]


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELOFT_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TUNELOFT_JOBS", raising=False)
    monkeypatch.setattr(launcher, "WORKER", stand_ins.WORKER)
    with Studio() as studio:
        yield studio
    end_workers(tmp_path / "home")


@pytest.fixture
def remote(stand_in_studio):
    with Studio(stand_in_studio.url, stand_in_studio.token) as studio:
        yield studio
    stand_in_studio.client.delete("/api/playground")


@pytest.fixture(params=["local", "remote"])
def studio(request):
    return request.getfixturevalue(request.param)


def train(studio, dataset=ROWS, script=None, **settings):
    return studio.train("some/model", dataset, system=json.dumps(script or {}), **settings)


def test_rows_are_trained_on_asked_and_exported(studio, tmp_path):
    run = train(studio, script={"judged": True}, max_steps=4, name="from/python")

    assert (run.status, run.verdict.sentence) == ("finished", "The tuned model is better.")
    assert [(row["step"], row["loss"]) for row in run.metrics()] == [(n, 1 / n) for n in (1, 2, 3, 4)]
    assert studio.run("from/python").id == studio.runs()[0].id == run.id

    async def in_a_notebook():
        return run.chat("I lost my card")

    assert asyncio.run(in_a_notebook()) == "I lost my card "
    asked = json.loads(run.chat("settings", system="Be\u2028brief", base=True, stop="x"))
    assert (asked["tuned"], asked["temperature"], asked["stop"]) == (False, 0, ["x"])
    assert asked["messages"][0]["role"] == "system"
    with pytest.raises(InputError, match="too long"):
        run.chat("refuse")
    with pytest.raises(InputError, match="no setting max_length"):
        run.chat("Hi", max_length=3)
    with pytest.raises(InputError, match="over the limit"):
        run.chat("x" * 3_000_000)

    out = run.export("merged", tmp_path / "my-model")
    assert len((out / "weights").read_bytes()) == 100 and (out / "tokenizer" / "empty").exists()
    with pytest.raises(InputError, match="already holds files"):
        run.export("merged", out)
    with pytest.raises(InputError, match=r"format|exported as"):
        run.export("zip", tmp_path / "other")


def test_a_file_is_mended_and_its_run_cloned(studio, tmp_path, monkeypatch):
    (file := tmp_path / "python.csv").write_text(stand_ins.ROWS + "Mend,me\n")
    first = train(studio, file)
    mended = studio.edit_dataset(first.details.dataset_id, edit={np.int64(42): {"answer": np.int64(1)}})
    (template := tmp_path / "mine.jinja").write_text("{{ messages }}")
    # The server has another working directory, so it cannot find the file by this name.
    monkeypatch.chdir(tmp_path)
    second = first.clone(dataset=mended, max_steps=2, chat_template=template.name)

    assert second.details.recipe.chat_template == "{{ messages }}"
    assert (mended.name, mended.version, mended.edit.edited) == ("python.csv", 2, 1)
    assert (second.status, second.details.dataset_id, len(second.metrics())) == ("finished", mended.id, 2)


def test_mistakes_are_the_same_errors_here_and_there(studio, tmp_path):
    with pytest.raises(RecipeError, match="Did you mean epochs"):
        train(studio, "sample:support-tickets", epoch=2)
    with pytest.raises(InputError, match="There is no file"):
        train(studio, tmp_path / "none.csv")
    with pytest.raises(InputError, match="There is no file"):
        train(studio, "none.csv")
    with pytest.raises(InputError, match="give its source"):
        train(studio, "sample:support-tickets", graders=[len])
    with pytest.raises(NotFoundError, match="No run has"):
        studio.run("what? #1")
    with pytest.raises(InputError, match="No usable rows"):
        train(studio, script={"refuse": "No usable rows."})


def test_an_export_that_fails_its_check_writes_nothing(remote, tmp_path):
    with pytest.raises(TuneloftError, match="They differ"):
        train(remote, script={"broken": True}).export("merged", tmp_path / "out")

    assert not (tmp_path / "out").exists()


def test_an_interrupt_stops_the_run_and_it_resumes(local, capsys, request):
    # A shell starts its background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        wait_until(lambda: (runs := local.runs()) and runs[0].details.step == 2)
        wait_until(lambda: "Step 2/6, loss 0.5000" in "".join(drawn.append(capsys.readouterr().err) or drawn))
        os.kill(os.getpid(), signal.SIGINT)

    drawn = []
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        train(Studio(progress=True), script={"hold_at": 2})
    (run,) = local.runs()

    assert " 33% |" in "".join(drawn)
    assert (run.status, run.verdict) == ("stopped", None)
    with pytest.raises(ConflictError, match="Only a finished run"):
        run.chat("Hi")
    assert [row["step"] for row in run.resume().metrics()] == [1, 2, 3, 4, 5, 6]
    assert "Step" not in capsys.readouterr().err


def test_a_script_on_a_servers_home_leaves_the_queue_to_it_and_stays_light(stand_in_studio):
    script = """
import sys
from tuneloft import Studio
print(*sorted({"pydantic", "sqlalchemy", "httpx", "tqdm"} & set(sys.modules)))
run = Studio().train("some/model", "sample:support-tickets", max_steps=2)
print(run.id, run.chat("Hello there"))
print(*sorted({"torch", "transformers", "datasets", "pandas", "fastapi"} & set(sys.modules)))
"""
    environment = environment_for(stand_in_studio.home)
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    stand_in_studio.client.delete("/api/playground")

    at_import, said, at_the_end = done.stdout.splitlines() or [done.stderr]
    assert (at_import, said.split()[1:], at_the_end, done.stderr) == ("", ["Hello", "there"], "", "")
    assert stand_in_studio.run(said.split()[0])["status"] == "finished"


def test_a_data_frame_keeps_its_values_and_a_name_gives_versions(local):
    frame = pd.DataFrame(
        {
            "text": ["007", None],
            "count": pd.array([1, None], dtype="Int64"),
            "share": [0.5, float("nan")],
            "when": [datetime.datetime(2020, 1, 2), None],
            "list": [np.array([1, 2]), [{"a": np.bool_(True)}]],
        },
        index=[7, 7],
    )
    first = local.add_dataset(frame, name="frame")
    second = local.add_dataset(pa.table({"text": ["a"]}), name="frame")

    assert list(rows_of(Store.from_environment(), first).values()) == [
        {"text": "007", "count": "1", "share": "0.5", "when": "2020-01-02T00:00:00", "list": [1, 2]},
        {"text": None, "count": None, "share": None, "when": None, "list": [{"a": True}]},
    ]
    assert (second.family, second.version, second.table.rows) == (first.id, 2, 1)


def test_a_data_frame_is_added_to_a_dataset_and_a_name_that_is_not_taken_is_told(local, capsys):
    first = local.add_dataset(ROWS)
    second = local.edit_dataset(first, add=pd.DataFrame({"prompt": ["New"], "completion": [float("nan")]}))

    assert rows_of(Store.from_environment(), second)[41] == {"prompt": "New", "completion": None}
    assert local.add_dataset(ROWS, name="doubles").id == first.id
    assert f"already has these rows as {first.name}" in capsys.readouterr().err
    with pytest.raises(InputError, match="Put one row in a list"):
        local.edit_dataset(first, add=ROWS[0])
    with pytest.raises(InputError, match="Name each row by its number"):
        local.edit_dataset(first, edit=ROWS)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ([], "has no rows"),
        (["text"], "Row 1 is str"),
        ({"text": ["a"]}, "one dict"),
        (None, "cannot be NoneType"),
        ([{"a": 1}, {"a": object()}], "Row 2 cannot be written as JSON: it holds object"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), 'two columns called "a"'),
        (Path("nowhere.csv"), "There is no file nowhere.csv"),
    ],
)
def test_what_is_no_dataset_is_refused_before_anything_is_sent(data, said):
    with pytest.raises(InputError, match=said):
        client_rows.add_data(None, data)


def test_a_wrong_address_or_token_is_explained(stand_in_studio):
    assert isinstance(Studio(stand_in_studio.sign_in_url).runs(), list)
    with pytest.raises(InputError, match="refuses this token"):
        Studio(stand_in_studio.url, "wrong")
    with pytest.raises(InputError, match="token too"):
        Studio(stand_in_studio.url)
    with pytest.raises(InputError, match="whole address"):
        Studio("localhost:8642", "token")
    with pytest.raises(TuneloftError, match="status 404"):
        Studio(stand_in_studio.url + "/runs/x", stand_in_studio.token)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(TuneloftError, match="does not answer"):
            Studio(f"http://127.0.0.1:{unheard.getsockname()[1]}", "token")
