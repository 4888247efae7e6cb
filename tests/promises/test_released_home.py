"""`home-0.1.0.tar.xz` was written by 0.1.0 with real workers on `model/`. Never change it: add a migration.

- `home/`, without its cache: the runs "finished" (exported and scored), "stopped" (the same recipe, stopped
  at step 4 of 10), "grpo" and "dpo", a reward trial and a plan.
- `backup.zip`: `tuneloft backup` of that home.
- `cluster_job/`: a folder prepared for Slurm and never started. `other_jobs/`: the remaining kinds of spec.
- `answers.json`: what the API said of all this, and the losses that `cluster_job/` trained to.

The only edit was to put PLACEHOLDER for the folder that held them, and another Python in `node.sh`.
"""

import csv
import hashlib
import io
import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python
from studio_process import ENDED, TUNELOFT, StudioProcess, environment_for, wait_until

from tuneloft.protocol.job_folder import JobFolder

HERE = Path(__file__).parent
PLACEHOLDER = "/srv/tuneloft-0.1"
# As in test_curves.py: another processor rounds differently.
CLOSE = 1e-3


def unpack(root):
    with tarfile.open(HERE / "home-0.1.0.tar.xz") as archive:
        archive.extractall(root, filter="data")
    shutil.copytree(HERE / "model", root / "model")
    relocate(root, PLACEHOLDER, str(root))
    return root


def relocate(folder, old, new):
    """Logs and events keep the old path, since the database holds offsets into them. So do exports."""
    for path in folder.rglob("*.json"):
        if path.parent.name != "result":
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    for path in folder.rglob("tuneloft.db"):
        _relocate_database(path, old, new)
    for path in folder.glob("backup.zip"):
        with tempfile.TemporaryDirectory() as inside:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(inside)
                members = archive.infolist()
            relocate(Path(inside), old, new)
            with zipfile.ZipFile(path, "w") as archive:
                for member in members:
                    archive.writestr(member, Path(inside, member.filename).read_bytes())


def _relocate_database(path, old, new):
    columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    with closing(sqlite3.connect(path)) as database, database:
        database.create_function("sha256", 1, lambda content: hashlib.sha256(content).hexdigest())
        for table, column in database.execute(columns).fetchall():
            moved = f"replace([{column}], :old, :new)"
            if table == "adapterchunk" and column == "content":
                moved = f"CAST({moved} AS BLOB)"
            update = f"UPDATE [{table}] SET [{column}] = {moved} WHERE instr([{column}], :old)"
            database.execute(update, {"old": old, "new": new})
        database.execute("UPDATE adapterchunk SET sha256 = sha256(content)")


def differences(old, new, where=""):
    """`new` may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from differences(old[key], new.get(key, "no such key"), f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{place}]")
    elif old != new:
        yield f"{where}: was {old!r}, is {new!r}"


def read(studio, path):
    return studio.client.get(f"/api/{path}").raise_for_status().json()


def released(root):
    return json.loads((root / "answers.json").read_bytes())


def serve(root, origin):
    if origin == "backup":
        restore = [*TUNELOFT, "restore", root / "backup.zip"]
        subprocess.run(restore, env=environment_for(root / origin), check=True)
    return StudioProcess(root / origin)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """For the tests that change nothing."""
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def home(root):
    with serve(root, "home") as studio:
        yield studio


@pytest.fixture(scope="module")
def backup(root):
    with serve(root, "backup") as studio:
        yield studio


@pytest.fixture(params=["home", "backup"])
def studio(request):
    return request.getfixturevalue(request.param)


def test_runs_metrics_completions_and_verdicts_read_as_they_did(root, studio):
    old = released(root)["carried"]
    if studio.home.name == "backup":
        # A backup holds no checkpoint, so an unfinished run starts over.
        for run in (*old["runs"], old["runs/stopped"]):
            if run["name"] == "stopped":
                run["stage"] = "import"

    assert list(differences(old, {path: read(studio, path) for path in old})) == []


def test_exports_checkpoints_trials_and_plans_read_as_they_did(root, home):
    old = released(root)["left_behind"]

    assert list(differences(old, {path: read(home, path) for path in old})) == []


@pytest.mark.parametrize("run", ["finished", "grpo", "dpo"])
def test_metrics_come_as_csv_and_as_events_as_they_did(root, studio, run):
    answers = released(root)
    texts = answers["csv"][run], studio.client.get(f"/api/runs/{run}/metrics.csv").text
    events = studio.client.get(f"/api/runs/{run}/events").text.splitlines()
    sent = [json.loads(line.removeprefix("data:")) for line in events if line.startswith("data:")]

    assert list(differences(*(list(csv.DictReader(io.StringIO(text))) for text in texts))) == []
    assert list(differences(answers["events"][run], sent)) == []


def test_the_pages_open(studio):
    doubles = read(studio, "runs/finished")["dataset_id"]
    expected = {
        "/": "dpo",
        "/adapters": "grpo",
        f"/datasets/{doubles}": "11×2",
        "/runs/finished": "Download",
        "/runs/stopped": "Resume",
        "/runs/grpo": "byte_sum",
        "/runs/grpo/completions?step=2": "byte_sum",
        "/runs/dpo": "Preference accuracy",
        "/compare?run=finished&run=dpo": "pairs.csv",
        "/storage": "doubles.csv",
    }

    for path, text in expected.items():
        assert text in studio.client.get(path).raise_for_status().text, path


def test_the_stored_export_downloads_unchanged(home):
    [export] = read(home, "runs/finished/exports")
    download = home.client.get(f"/api/exports/{export['id']}/download").raise_for_status()

    with tarfile.open(HERE / "home-0.1.0.tar.xz") as archive:
        files = [one for one in archive if one.name.startswith(f"home/jobs/{export['id']}/result/")]
        stored = {Path(one.name).name: archive.extractfile(one).read() for one in files}
    with zipfile.ZipFile(io.BytesIO(download.content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == stored
    assert "adapter_model.safetensors" in stored


def test_every_kind_of_job_still_reads_its_spec(root):
    kinds = set()
    for path in root.rglob("job.json"):
        old, spec = json.loads(path.read_bytes()), JobFolder(path.parent).read_spec()
        new = {name: to_jsonable_python(getattr(spec, name)) for name in old}
        assert list(differences(old, new)) == [], path
        kinds.add(old["kind"])

    assert len(kinds) == 10


def assert_resumes_as_if_unbroken(studio, root):
    """Gives the steps that were trained now."""
    answers = released(root)["carried"]
    before = read(studio, "runs/stopped/metrics")
    studio.client.post("/api/runs/stopped/resume").raise_for_status()
    run, unbroken = studio.wait_for_run("stopped"), answers["runs/finished"]
    metrics = read(studio, "runs/stopped/metrics")

    assert run["status"] == "finished"
    for name in ("step", "loss", "grad_norm", "learning_rate", "held_out_loss"):
        expected = [row.get(name) or 0 for row in answers["runs/finished/metrics"]]
        assert [row.get(name) or 0 for row in metrics] == pytest.approx(expected, rel=CLOSE), name
    for model in ("base", "tuned"):
        assert run["verdict"][model]["loss"] == pytest.approx(unbroken["verdict"][model]["loss"], rel=CLOSE)
    return [row["step"] for row in metrics if row not in before]


def assert_exports(studio, run, format):
    id = (
        studio.client.post(f"/api/runs/{run}/exports", json={"format": format})
        .raise_for_status()
        .json()["id"]
    )
    wait_until(lambda: read(studio, f"exports/{id}")["status"] in ENDED, 300)
    export = read(studio, f"exports/{id}")

    assert (export["status"], export["verified"], export["step"]) == ("finished", True, 10), export["error"]
    assert {check["passed"] for check in export["checks"]} == {True}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    root = unpack(tmp_path_factory.mktemp("resumed"))
    with serve(root, "home") as studio:
        yield studio, assert_resumes_as_if_unbroken(studio, root)


def test_the_stopped_run_goes_on_from_its_checkpoint_to_the_unbroken_losses(resumed):
    _, steps = resumed

    assert steps == [5, 6, 7, 8, 9, 10]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_resumed_run_exports(resumed):
    studio, _ = resumed

    assert_exports(studio, "stopped", "adapter")
    assert_exports(studio, "stopped", "merged")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_restored_backup_trains_again_and_exports_its_stored_adapter(tmp_path):
    with serve(unpack(tmp_path), "backup") as studio:
        assert assert_resumes_as_if_unbroken(studio, tmp_path) == list(range(1, 11))
        assert_exports(studio, "finished", "merged")


@pytest.mark.slow
def test_the_worker_takes_two_turns_in_a_folder_that_was_prepared_for_a_cluster(tmp_path):
    folder = unpack(tmp_path) / "cluster_job"

    def take_a_turn():
        command = [sys.executable, "-m", "tuneloft.worker", folder]
        subprocess.run(command, cwd=folder, env=environment_for(tmp_path / "node"), check=True)
        return (folder / "events.jsonl").read_text().splitlines()

    (folder / "stop").touch()
    lines = take_a_turn()
    # The stored Slurm script greps for this very text, to decide whether to queue again.
    assert sum(line.startswith('{"kind": "checkpoint"') for line in lines) == 1
    assert '"stopped"}' in lines[-1]

    (folder / "stop").unlink()
    events = [json.loads(line) for line in take_a_turn() if line]
    losses = [event["loss"] for event in events if event["kind"] == "metric"]
    assert losses == pytest.approx(released(tmp_path)["cluster_losses"], rel=CLOSE)
    assert events[-1]["kind"] == "finished"
    assert (folder / "result/adapter_model.safetensors").is_file()
