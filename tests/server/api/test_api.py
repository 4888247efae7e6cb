import io
import json
import re
import zipfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import stand_ins
from studio_process import StudioProcess, wait_until


@pytest.fixture
def studio(stand_in_studio):
    return stand_in_studio


def start(studio, script=None, **settings):
    recipe = stand_ins.scripted(studio.dataset, script, **settings)
    return studio.client.post("/api/runs", json=recipe).raise_for_status().json()["id"]


def events_of(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "event" in fields:
            yield int(fields.pop("id")), fields.pop("event"), json.loads(fields.pop("data"))


def read_events(studio, run, **request):
    with studio.client.stream("GET", f"/api/runs/{run}/events", **request) as response:
        return list(events_of(response))


def steps_in(events):
    return [data["step"] for _, kind, data in events if kind == "metric"]


def export(studio, run, format):
    id = studio.client.post(f"/api/runs/{run}/exports", json={"format": format}).json()["id"]
    wait_until(lambda: studio.client.get(f"/api/exports/{id}").json()["ended_at"])
    return studio.client.get(f"/api/exports/{id}").json()


def test_the_same_upload_is_stored_once_and_its_name_leaves_no_folder(studio):
    again = studio.client.post("/api/datasets", files={"file": ("../../other.csv", stand_ins.ROWS)}).json()
    files = {"file": ("../../" + "é" * 300 + ".csv", "question,answer\na,b\n")}
    odd = studio.client.post("/api/datasets", files=files).json()

    assert (again["id"], again["table"]["rows"]) == (studio.dataset, 40)
    assert odd["name"] == "é" * 98 + ".csv"
    assert studio.client.delete(f"/api/datasets/{odd['id']}").status_code == 204
    assert [dataset["id"] for dataset in studio.client.get("/api/datasets").json()] == [studio.dataset]
    assert not list(studio.home.parent.glob(f"{studio.home.name}/**/*.csv"))


def test_a_bad_upload_is_answered_with_the_cause(studio):
    response = studio.client.post("/api/datasets", files={"file": ("paper.csv", b"%PDF-1.7")})

    assert response.status_code == 400
    assert "paper.csv is a damaged or cut-off PDF" in response.json()["detail"]


def test_every_mistake_in_a_recipe_is_named(studio):
    response = studio.client.post("/api/runs", json={"model": "m", "epoch": 1, "holdout": 2})

    assert response.status_code == 422
    assert set(response.json()["problems"]) == {"dataset", "epoch", "holdout"}
    assert "Did you mean epochs?" in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 422),
        (b"[1]", 422),
        (b"", 422),
        (b'{"model": "m", "dataset": "d.csv", "learning_rate": NaN}', 422),
        (b'{"model": "m", "dataset": "d.csv", "\\ud800": 1}', 422),
        (b'{"model": "m", "dataset": "sample:support-tickets", "prompt": "\\ud800"}', 422),
        (b'{"model": "m", "dataset": "missing.csv"}', 400),
        (b'{"model": "m", "dataset": "d.csv", "start_from": "nothing"}', 400),
        (b"[" * 100_000, 400),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_body_is_refused(studio, body, status):
    response = studio.client.post("/api/runs", content=body, headers={"Content-Type": "application/json"})

    assert response.status_code == status
    assert response.json()["detail"]


def test_only_an_upload_may_be_large(studio):
    rows = "question,answer\n" + f"{'word ' * 200},yes\n" * 3000

    body = json.dumps({"name": rows}).encode()
    for sent in (body, iter([body])):  # With a length, and in chunks.
        refusal = studio.client.post("/api/runs", content=sent, headers={"Content-Type": "application/json"})
        assert (refusal.status_code, "limit of 2 MiB" in refusal.json()["detail"]) == (413, True)
    with closing(HTTPConnection("127.0.0.1", studio.port)) as connection:
        announced = {"Content-Length": str(11 * 2**30), "Content-Type": "multipart/form-data; boundary=b"}
        connection.request(
            "POST", "/api/datasets", headers={"Authorization": f"Bearer {studio.token}", **announced}
        )
        assert b"limit of 10 GB. Upload a part" in connection.getresponse().read()
    dataset = studio.client.post("/api/datasets", files={"file": ("large.csv", rows)}).json()
    assert dataset["table"]["rows"] == 3000
    studio.client.delete(f"/api/datasets/{dataset['id']}").raise_for_status()


def test_a_run_is_streamed_live_stopped_and_resumed(studio):
    run = start(studio, {"hold_at": 4})
    live = []
    with studio.client.stream("GET", f"/api/runs/{run}/events") as response:
        for event in events_of(response):
            live.append(event)
            if steps_in([event]) == [4]:
                assert studio.run(run)["pid"]
                assert studio.client.delete(f"/api/runs/{run}").status_code == 409
                studio.client.post(f"/api/runs/{run}/stop").raise_for_status()
    assert live[-1][2]["status"] == "stopped"

    studio.client.post(f"/api/runs/{run}/resume").raise_for_status()
    later = read_events(studio, run, headers={"Last-Event-ID": str(live[-1][0])}, params={"after": 0})

    ids = [id for id, _, _ in live + later]
    assert ids == sorted(set(ids))
    assert steps_in(live + later) == [1, 2, 3, 4, 5, 6]
    assert {"engine", "note", "rewind", "evaluation", "log"} <= {kind for _, kind, _ in live + later}
    replay = read_events(studio, run)
    assert steps_in(replay) == [1, 2, 3, 4, 5, 6]
    assert [data["status"] for _, kind, data in replay if kind == "status"] == ["finished"]
    assert studio.client.get(f"/api/runs/{run}/events", params={"after": ids[-1]}).status_code == 204
    assert studio.client.post(f"/api/runs/{run}/resume").status_code == 409


def test_a_long_run_is_replayed_whole_and_thinned_on_request(studio):
    run = start(studio, max_steps=2500)

    assert steps_in(read_events(studio, run)) == list(range(1, 2501))
    assert len(studio.client.get(f"/api/runs/{run}/metrics").json()) == 2500
    assert len(studio.client.get(f"/api/runs/{run}/metrics?points=100").json()) <= 105


def test_a_run_is_listed_cloned_and_deleted_by_name(studio):
    recipe, key = stand_ins.scripted(studio.dataset, name="by name"), {"Idempotency-Key": "once"}
    ids = {studio.client.post("/api/runs", json=recipe, headers=key).json()["id"] for _ in range(2)}
    run = studio.wait_for_run("by name")
    assert ids == {run["id"]}
    assert (run["plan"]["learning"]["total_steps"], run["evaluations"][0]["step"]) == (6, 3)
    assert "Training from step 0" in studio.client.get("/api/runs/by name/log").text

    clone = studio.client.post("/api/runs/by name/clone", json={"max_steps": 2}).json()
    further = studio.client.post("/api/runs/by name/further").json()
    assert studio.wait_for_run(clone["id"])["step"] == 2
    assert studio.wait_for_run(further["id"])["recipe"]["start_from"] == run["id"]
    assert studio.client.delete("/api/runs/by name").status_code == 204
    assert studio.client.get(f"/api/runs/{run['id']}").status_code == 404
    assert [run["id"] for run in studio.client.get("/api/runs?limit=2").json()] == [
        further["id"],
        clone["id"],
    ]


def test_a_plan_starts_no_run(studio):
    before = studio.client.get("/api/runs").json()
    plan = studio.client.post("/api/plans", json=stand_ins.scripted(studio.dataset)).json()
    refused = studio.client.post("/api/plans", json=stand_ins.scripted(studio.dataset, {"refuse": "No."}))

    assert plan["audit"]["train_rows"] == 38
    assert (refused.status_code, refused.json()["detail"]) == (400, "No.")
    assert studio.client.get("/api/runs").json() == before


def test_a_verified_export_downloads_as_a_zip_of_known_length(studio):
    run = studio.wait_for_run(start(studio, name='Café "one"\r\nX-Header: 1'))["id"]
    done = export(studio, run, "adapter")

    response = studio.client.get(f"/api/exports/{done['id']}/download")

    assert done["verified"]
    assert int(response.headers["Content-Length"]) == len(response.content)
    assert response.headers["Content-Disposition"].endswith("Caf%C3%A9-one-X-Header-1-adapter.zip")
    archive = zipfile.ZipFile(io.BytesIO(response.content))
    assert archive.testzip() is None
    assert {"weights", "tokenizer/empty"} <= set(archive.namelist())
    assert export(studio, run, "adapter") == done


def test_an_export_that_failed_its_check_has_no_download(studio):
    failed = export(studio, studio.wait_for_run(start(studio, {"broken": True}))["id"], "merged")

    assert (failed["verified"], failed["checks"][0]["passed"]) == (False, False)
    assert studio.client.get(f"/api/exports/{failed['id']}/download").status_code == 409


def test_the_hub_token_goes_in_and_never_comes_out(studio):
    assert studio.client.put("/api/hub-token", json={"token": "two\nlines"}).status_code == 400
    studio.client.put("/api/hub-token", json={"token": "hf_secret"}).raise_for_status()

    assert studio.client.get("/api/hub-token").json() == {"saved": True}
    assert (studio.home / "hub-token").stat().st_mode & 0o077 == 0
    studio.client.put("/api/hub-token", json={"token": ""})
    assert studio.client.get("/api/hub-token").json() == {"saved": False}


def test_hardware_and_storage_are_shown_and_space_is_freed(studio):
    run = studio.wait_for_run(start(studio, keep_checkpoints=1))["id"]

    def keys():
        return {item["key"] for item in studio.client.get("/api/storage").json()["items"]}

    assert f"checkpoints:{run}" in keys()
    assert studio.client.delete(f"/api/storage/checkpoints:{run}").status_code == 204
    assert {key for key in keys() if run in key} == {f"run:{run}"}
    assert studio.client.get("/api/hardware").json()[-1]["device"]["kind"] == "cpu"
    assert "trains on this machine" in studio.client.get(f"/api/runs/{run}/submission").json()["detail"]


def test_every_route_is_in_the_manual(studio):
    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    paths = studio.client.get("/api/openapi.json").json()["paths"]

    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert routes == set(re.findall(r"`([A-Z]+ /(?:api|v1)/[^`]*)`", manual))


@pytest.mark.slow
def test_killing_the_server_loses_and_doubles_nothing(tmp_path, rows_file):
    with StudioProcess(tmp_path / "home", command=stand_ins.COMMAND) as studio:
        studio.dataset = rows_file
        first, second = start(studio, {"hold_at": 3}), start(studio, {"hold_at": 3})
        studio.wait_for_run(first, lambda run: run["step"] == 3)
        studio.kill()
        (studio.home / "jobs" / first / "go").touch()
        events = studio.home / "jobs" / first / "events.jsonl"
        wait_until(lambda: '"finished"' in events.read_text().splitlines()[-1])

        studio.start()
        pid = studio.wait_for_run(second, lambda run: run["step"] == 3)["pid"]
        studio.kill()
        studio.start()
        assert studio.run(second)["pid"] == pid
        (studio.home / "jobs" / second / "go").touch()

        for run in (first, second):
            assert studio.wait_for_run(run)["status"] == "finished"
            assert steps_in(read_events(studio, run)) == [1, 2, 3, 4, 5, 6]
            assert studio.client.get(f"/api/runs/{run}/log").text == "Training from step 0\n"
