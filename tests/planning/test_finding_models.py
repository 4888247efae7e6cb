"""The prepare job against a stand-in Hub: downloads, gated models, refusals, and no Hub at all."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tuneloft.data.importing import import_file
from tuneloft.errors import InputError
from tuneloft.job_folder import JobFolder, PrepareSpec
from tuneloft.models import find_model
from tuneloft.recipe import Recipe

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Has `org/gated`, whose files are for the token `secret`."""

    def do_GET(self):
        files = self.server.files
        match = re.fullmatch(r"(?:/api/models)?/org/gated(?:/(\w+)/\w+/?(.*))?", urlsplit(self.path).path)
        if not match:
            return self.reply(404, code="RepoNotFound")
        action, name = match.groups()
        if action == "tree":
            return self.reply(
                200, [{"type": "file", "path": n, "size": len(c), "oid": COMMIT} for n, c in files.items()]
            )
        if action != "resolve":
            return self.reply(
                200, {"id": "org/gated", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            )
        if self.headers.get("Authorization") != "Bearer secret":
            return self.reply(401, code="GatedRepo")
        if self.command == "GET" and name == "model.safetensors":
            self.server.downloads += 1
            time.sleep(1)
        return self.reply(200, files[name])

    do_HEAD = do_GET

    def reply(self, status, content=b"", code=""):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {
            "ETag": f'"{hashlib.sha1(content).hexdigest()}"',
            "X-Repo-Commit": COMMIT,
            "X-Error-Code": code,
        }
        for name, value in {"Content-Length": str(len(content)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
        server.downloads = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def prepare(tmp_path, hub):
    (tmp_path / "rows.csv").write_text("question,answer\nOne?,Yes\nTwo?,No\n")
    import_file(tmp_path / "rows.csv", tmp_path / "table")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "NO_PROXY": "127.0.0.1",
        "TUNELOFT_HOME": str(tmp_path / "home"),
    }

    def run(model="org/gated", token="secret", for_training=True, **settings):
        folder = JobFolder(tmp_path / "job")
        recipe = Recipe(model=model, dataset="rows.csv", **settings)
        folder.write_spec(PrepareSpec(recipe=recipe, table=tmp_path / "table", for_training=for_training))
        folder.events.unlink(missing_ok=True)
        command = [sys.executable, "-m", "tuneloft.worker", folder.path]
        subprocess.run(command, env={**environment, "HF_TOKEN": token}, check=False)
        return [event.data for event in folder.read_events()]

    return run


def test_weights_come_only_for_a_run_that_fits_and_are_then_used_without_the_hub(prepare, hub):
    assert prepare(for_training=False)[-1]["result"]["model"]["commit"] == COMMIT
    assert "without your memory limit" in prepare(memory_limit_gb=0.1)[-1]["message"]
    assert hub.downloads == 0

    events = prepare()
    progress = [event for event in events if event.get("stage") == "Downloading org/gated"]
    assert progress[0]["total"] == len(hub.files["model.safetensors"])
    assert hub.downloads == 1

    hub.shutdown()
    hub.server_close()
    offline = prepare()[-1]["result"]
    assert offline["model"] == events[-1]["result"]["model"]
    assert "Hub was not reached" in offline["plan"]["notes"][-1]["text"]


def test_a_gated_model_explains_the_licence_step(prepare):
    ending = prepare(token="")[-1]

    assert ending["bad_input"]
    assert "accept its licence" in ending["message"]


def test_an_unknown_id_says_to_check_the_spelling(prepare):
    assert "Check the spelling" in prepare(model="org/misspelt")[-1]["message"]


def test_a_path_that_is_no_model_is_refused_without_asking_the_hub(tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        find_model(str(tmp_path))
    with pytest.raises(InputError, match="There is no folder"):
        find_model(str(tmp_path / ("missing" * 100)))
