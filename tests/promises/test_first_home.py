"""`first_home/` is a home of the first format, left by real workers. Never change it: add a migration.

It is a dump of the database and the files beside it, without the cache and the finished runs' tokens.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from studio_process import StudioProcess

from tuneloft.home import Home
from tuneloft.protocol.manifest import Manifest
from tuneloft.service import runs
from tuneloft.store import adapters
from tuneloft.store.database import Store

SAVED = Path(__file__).with_name("first_home")
FILES = json.loads((SAVED / "files.json").read_bytes())
SUPERVISED = "doubles learning_rate=0.01"


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    home = tmp_path_factory.mktemp("first-home")
    for name, content in FILES.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(
            bytes.fromhex(content["hex"]) if "hex" in content else content["text"].encode()
        )
    with closing(sqlite3.connect(home / "tuneloft.db")) as database:
        database.executescript("PRAGMA journal_mode=WAL;" + (SAVED / "tuneloft.sql").read_text("utf-8"))
    with StudioProcess(home) as studio:
        yield studio


def read(studio, path):
    return studio.client.get(f"/api/{path}").raise_for_status().json()


def test_runs_keep_their_recipes_curves_and_verdicts(studio):
    states = {run["name"]: run["status"] for run in read(studio, "runs")}
    run = read(studio, f"runs/{SUPERVISED}")

    assert states == {SUPERVISED: "finished", "shorter": "finished", "no model": "failed"}
    assert run["recipe"]["target_modules"] == ["q_proj"]
    assert [round(row["loss"], 4) for row in read(studio, f"runs/{SUPERVISED}/metrics")] == [
        5.5299,
        5.5974,
        5.5058,
    ]
    assert round(run["verdict"]["tuned"]["loss"], 4) == 5.5649
    assert len(read(studio, f"runs/{SUPERVISED}/answers")["answers"]) == 2
    assert read(studio, f"runs/{SUPERVISED}/scorings")[0]["verdict"]["answered"] == 2
    assert read(studio, "sweeps")[0]["grid"] == {"learning_rate": [0.01]}
    assert len(read(studio, "runs/shorter/completions?step=2")["groups"][0]["completions"]) == 2


def test_the_adapter_comes_out_of_the_database_as_it_was_exported(studio):
    store = Store(Home(studio.home, studio.home / "jobs"))
    folder = adapters.result_folder(store, runs.get_run(store, SUPERVISED))
    [export] = read(studio, f"runs/{SUPERVISED}/exports")
    exported = studio.client.get(f"/api/exports/{export['id']}/files/adapter_model.safetensors")

    assert exported.raise_for_status().content == (folder / "adapter_model.safetensors").read_bytes()
    assert Manifest.load(folder).step == 3


def test_its_pages_open(studio):
    [dataset] = read(studio, "datasets")
    [draft] = [Path(name).stem for name in FILES if name.startswith("drafts/")]
    expected = {
        f"/datasets/{dataset['id']}": "11×2",
        f"/new/{draft}/settings": "q_proj",
        f"/runs/{SUPERVISED}": "Download",
        "/runs/shorter": "Reward",
        "/runs/no model": "There is no folder",
        "/storage": "doubles.csv",
    }

    for path, text in expected.items():
        assert text in studio.client.get(path).raise_for_status().text, path
