"""Metrics that only some runs have lie in one JSON column."""

import csv
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from fastapi.testclient import TestClient

from tuneloft.home import Home
from tuneloft.protocol.events import MetricEvent
from tuneloft.queue import follower
from tuneloft.server.app import create_app
from tuneloft.service import runs
from tuneloft.store import history
from tuneloft.store.database import Store
from tuneloft.store.tables import Run

RELEASED_HOME = Path(__file__).parents[1] / "promises" / "home-0.1.0.tar.xz"
RELEASED_HEADER = (
    "run_id,run_name,step,loss,learning_rate,grad_norm,tokens,tokens_per_second,memory_bytes,seconds,"
    "seconds_left,total_steps,reward_margin,reward_accuracy,reward,kl,completion_length,cut_off_share,"
    "no_spread_share,held_out_loss"
)
# The released home has no run of DPO or of several processes. The numbers need all 17 digits.
MORE = """UPDATE metric SET reward_margin = 0.1 + 0.2, reward_accuracy = 1.0 / 3, kl = 1e-300,
    ranks = '[{"tokens": 3, "seconds": 0.30000000000000004}]' WHERE step = 2"""


def as_released(row):
    named = {
        name: json.loads(row[name]) if isinstance(row[name], str) else row[name] for name in row.keys()[2:]
    }
    return {name: value for name, value in named.items() if value is not None or name in history.COMMON}


def test_the_migration_keeps_every_released_metric_to_the_last_digit(tmp_path):
    home = Home(tmp_path, tmp_path)
    with tarfile.open(RELEASED_HOME) as archive:
        home.database.write_bytes(archive.extractfile("home/tuneloft.db").read())
    with closing(sqlite3.connect(home.database)) as old, old:
        old.row_factory = sqlite3.Row
        old.execute(MORE)
        before = {
            (row["run_id"], row["event_id"]): as_released(row) for row in old.execute("SELECT * FROM metric")
        }

    store = Store(home)

    with store.read() as session:
        events = {run.id: history.events_after(session, run.id, 0) for run in runs.list_runs(store)}
    after = {(id, one.id): one.data for id in events for one in events[id] if one.kind == "metric"}
    assert any(step.get("rewards") for step in before.values())
    assert json.dumps(sorted(after.items())) == json.dumps(sorted(before.items()))
    with closing(sqlite3.connect(home.database)) as new:
        assert new.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        [(table,)] = new.execute("SELECT sql FROM sqlite_master WHERE name = 'metric'")
    assert "WITHOUT ROWID" in table and "ON DELETE CASCADE" in table


def test_a_metric_that_no_table_knows_reaches_the_api_the_stream_and_the_csv(queue):
    store, run = queue.store, runs.stop_run(queue.store, queue.start().id)
    store.folder(run).append(MetricEvent(step=1, loss=1.0, surprise=0.25, not_measured=None))
    follower.follow(store, run)

    headers = {"Authorization": f"Bearer {store.home.access_token()}"}
    with TestClient(create_app(store), base_url="http://localhost", headers=headers) as client:
        [step] = client.get(f"/api/runs/{run.id}/metrics").json()
        stream = client.get(f"/api/runs/{run.id}/events").text
        lines = client.get(f"/api/runs/{run.id}/metrics.csv").content.decode("utf-8-sig").splitlines()

    assert step == dict.fromkeys(history.COMMON) | {"step": 1, "loss": 1.0, "surprise": 0.25}
    assert f"event: metric\ndata: {json.dumps(step)}\n" in stream
    assert lines[0] == f"{RELEASED_HEADER},surprise"
    assert next(csv.DictReader(lines))["surprise"] == "0.25"


def test_thinning_keeps_the_extremes_of_the_tasks_main_metric(queue):
    run = queue.finished()
    steps = [
        {"step": step, "loss": 0.0, "reward": {777: 9, 1555: -9}.get(step, 0.5)} for step in range(1, 3001)
    ]
    with queue.store.write() as session:
        run = session.get_one(Run, run.id)
        audit = run.prepared.audit.model_copy(update={"task": "grpo"})
        run.prepared = run.prepared.model_copy(update={"audit": audit})
        history.record_metrics(session, run, steps)

    kept = [row["step"] for row in queue.history(run, points=30).metrics]

    assert {1, 777, 1555, 3000} <= set(kept) and len(kept) < 40
