"""Pushing with the real Hub client, to a stand-in for the Hub."""

import base64
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from export_tools import on_loopback

from tuneloft.disk import bytes_in
from tuneloft.job_folder import JobFolder, PushSpec
from tuneloft.prepared import ExportReport
from tuneloft.worker.files import REPORT_FILE

TOKEN = "hf_notARealTokenAtAll"
FILES = {
    "README.md": b"---\ntags: [tuneloft]\n---\n# Adapter\n",
    "adapter_config.json": b'{"base_model_name_or_path": "/home/ada/models/base", "revision": null}',
    "adapter_model.safetensors": bytes(range(256)) * 100,
}


class Hub(BaseHTTPRequestHandler):
    """Keeps one repository, ada/model, in `state`."""

    def answer(self):
        hub, path = self.state, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests += 1
        if path.startswith("/storage/"):
            hub.large[path.removeprefix("/storage/")] = body
            return 200, {}
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            return 401, {"error": f"Invalid credentials: {self.headers['Authorization']}"}
        if path == "/api/repos/create":
            if hub.private is not None:
                return 409, {"error": "Exists", "url": f"{hub.address}/ada/model"}
            request = json.loads(body)
            hub.private = request.get("private") or request.get("visibility") == "private"
            return 200, {"url": f"{hub.address}/ada/model"}
        if path == "/api/models/ada/model":
            files = [{"rfilename": name} for name in hub.files]
            return 200, {"id": "ada/model", "private": hub.private, "siblings": files}
        if path == "/api/models/ada/model/preupload/main":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            return 200, {
                "files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]
            }
        if path == "/ada/model.git/info/lfs/objects/batch":
            objects = json.loads(body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{hub.address}/storage/{entry['oid']}"}}
            return 200, {"objects": objects}
        if path == "/api/models/ada/model/commit/main":
            for file in [json.loads(line)["value"] for line in body.splitlines()][1:]:
                hub.files[file["path"]] = (
                    hub.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                )
            return 200, {"commitUrl": f"{hub.address}/ada/model/commit/1", "commitOid": "1"}
        return (200 if path == "/api/validate-yaml" else 404), {}

    def do_GET(self):
        status, reply = self.answer()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_PUT = do_GET


@pytest.fixture
def hub():
    state = SimpleNamespace(token=TOKEN, private=None, files={}, large={}, requests=0)
    with on_loopback(type("OurHub", (Hub,), {"state": state})) as state.address:
        yield state


@pytest.fixture
def export(tmp_path):
    folder = JobFolder(tmp_path / "export")
    folder.result.mkdir(parents=True)
    for name, content in FILES.items():
        (folder.result / name).write_bytes(content)
    report = ExportReport(format="adapter", verified=True, checks=[], size_bytes=bytes_in(folder.result))
    (folder.path / REPORT_FILE).write_text(report.model_dump_json())
    return folder


@pytest.fixture
def push(hub, export, tmp_path):
    def push(repo="ada/model", token=TOKEN, **options):
        folder = JobFolder(tmp_path / "push")
        folder.write_spec(PushSpec(export=export.path, repo=repo, **options))
        settings = {"HF_ENDPOINT": hub.address, "HF_TOKEN": token, "HF_HUB_DISABLE_XET": "1"}
        homes = {"HF_HOME": str(tmp_path / "hf"), "TUNELOFT_HOME": str(tmp_path / "home")}
        with folder.log.open("w") as log:
            command = [sys.executable, "-m", "tuneloft.worker", folder.path]
            subprocess.run(command, env={**os.environ, **settings, **homes}, stdout=log, stderr=log)
        written = [path.read_bytes() for path in folder.path.iterdir()]
        assert not any(TOKEN.encode() in content for content in (*written, *hub.files.values()))
        return list(folder.read_events())[-1].data

    return push


def test_a_push_is_private_and_whole_and_names_no_local_path(hub, push):
    assert push() == {"result": {"url": f"{hub.address}/ada/model", "private": True}}

    assert hub.private is True
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] == "base"
    assert hub.files == FILES | {"adapter_config.json": hub.files["adapter_config.json"]}


def test_a_push_is_public_only_when_asked(hub, push):
    assert push(private=False)["result"]["private"] is hub.private is False


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"private": False}, "is public"),
        ({"private": True, "files": {"model.safetensors": b""}}, "of another model"),
        ({"token": "another"}, "write access"),
    ],
)
def test_nothing_is_sent_to_the_wrong_repository(hub, push, state, cause):
    vars(hub).update(state)

    ending = push()

    assert cause in ending["message"]
    assert ending["bad_input"]
    assert not hub.large
    assert "README.md" not in hub.files


def fail_a_check(export):
    report = export.path / REPORT_FILE
    report.write_text(report.read_text().replace('"verified":true', '"verified":false'))


def lose_a_file(export):
    (export.result / "adapter_model.safetensors").unlink()


@pytest.mark.parametrize(
    ("damage", "options", "cause"),
    [
        (fail_a_check, {}, "passed its checks"),
        (lose_a_file, {}, "have changed"),
        (None, {"repo": "ada/../model"}, "not a repository name"),
        (None, {"token": ""}, "needs a Hub token"),
    ],
)
def test_a_push_that_cannot_be_right_never_reaches_the_hub(hub, export, push, damage, options, cause):
    if damage:
        damage(export)

    assert cause in push(**options)["message"]
    assert hub.requests == 0
