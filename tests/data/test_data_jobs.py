"""The import job in its own process, the Hub through a local stand-in, and what each module may import."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import CASES, exchange, table_of

from tuneloft.data.table import TableFolder
from tuneloft.job_folder import ImportSpec, JobFolder
from tuneloft.settings import Home

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: chat
  data_files: [{split: train, path: chat.parquet}]
- config_name: codes
  data_files: [{split: train, path: codes-*.csv}, {split: test, path: test.csv}]
---
"""
CHATS = [exchange("Hi", "Hello"), exchange("Bye", "So long")]


def hub_files():
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(CHATS), parquet)
    return {
        "README.md": CARD.encode(),
        "chat.parquet": parquet.getvalue(),
        "codes-1.csv": b"q,a\nPad 7,007\n",
        "codes-2.csv": b"q,a\nNothing?,None\n",
        "test.csv": b"q,a\nHalf?,0.50\n",
    }


class Hub(BaseHTTPRequestHandler):
    """Has `org/open`, and `org/gated` for the token `secret`."""

    files = hub_files()

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        match = re.fullmatch(r"(?:/api)?/datasets/org/(open|gated)(?:/([\w-]+)/\w+/?(.*))?", path)
        if not match:
            return self.reply(404, code="RepoNotFound")
        repository, action, name = match.groups()
        if repository == "gated" and self.headers.get("Authorization") != "Bearer secret":
            return self.reply(401, code="GatedRepo")
        entries = [{"type": "file", "path": n, "size": len(c), "oid": COMMIT} for n, c in self.files.items()]
        if action in (None, "revision"):
            return self.reply(200, json.dumps({"id": f"org/{repository}", "sha": COMMIT}).encode())
        if action == "paths-info":
            entries = [entry for entry in entries if entry["path"] in parse_qs(body)["paths"]]
        if action in ("tree", "paths-info") and not name:
            return self.reply(200, json.dumps(entries).encode())
        if action != "resolve" or name not in self.files:
            return self.reply(404, code="EntryNotFound")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, self.files[name][int(span[1]) : int(span[2]) + 1])
        return self.reply(200, self.files[name])

    do_HEAD = do_POST = do_GET

    def reply(self, status, content=b"", code=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def environment(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
            "TUNELOFT_HOME": str(tmp_path / "home"),
        }
        server.shutdown()


def run_import(tmp_path, environment, **source):
    folder = JobFolder(tmp_path / "job")
    folder.write_spec(ImportSpec(table=tmp_path / "table", **source))
    subprocess.run([sys.executable, "-m", "tuneloft.worker", folder.path], env=environment, check=False)
    return list(folder.read_events())


def run_python(script, *arguments, environment=None):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def test_the_import_job_reports_progress_and_can_be_run_again(tmp_path, environment):
    left_by_a_kill = tmp_path / ".table.0123abcd.partial"
    left_by_a_kill.mkdir()
    events = run_import(tmp_path, environment, file=CASES / "instructions_sheet.xlsx")
    assert (events[0].kind, events[-1].kind) == ("progress", "finished")
    assert events[-1].data["result"]["rows"] == 4
    assert not left_by_a_kill.exists()
    assert run_import(tmp_path, environment, file=tmp_path / "deleted.xlsx")[-1].data == events[-1].data


def test_a_gated_dataset_is_read_with_the_saved_token(tmp_path, environment):
    (tmp_path / "home").mkdir()
    Home(tmp_path / "home", tmp_path).save_hub_token("secret")
    events = run_import(tmp_path, environment, hub_id="org/gated", hub_config="chat")
    assert events[-1].kind == "finished", events[-1].data
    assert [row.cells for row in TableFolder(tmp_path / "table")] == CHATS


HUB_SCRIPT = """
import json, pathlib, sys
sys.modules["torch"] = None
from tuneloft.data.importing import import_hub
from tuneloft.data.table import TableFolder
from tuneloft.errors import InputError

results = []
for number, source in enumerate(json.loads(sys.argv[2])):
    folder = pathlib.Path(sys.argv[1], str(number))
    try:
        import_hub(*source, folder)
        results.append({row.number: row.cells["a"] for row in TableFolder(folder)})
    except InputError as error:
        results.append(str(error))
print(json.dumps(results))
"""


def test_hub_configs_splits_and_refusals(tmp_path, environment):
    sources = [("org/open", "codes", split) for split in (None, "test", "dev")]
    sources += [(name, None, None) for name in ("org/open", "org/gated", "org/absent")]
    results = run_python(HUB_SCRIPT, tmp_path, json.dumps(sources), environment=environment)
    train, test, no_split, no_config, gated, absent = results
    assert train == {"1": "007", "2": "None"}
    assert test == {"1": "0.50"}
    assert "`dataset_split` to one of: train, test" in no_split
    assert "'chat', 'codes'" in no_config
    assert "`dataset_config`" in no_config
    assert "Accept its terms" in gated
    assert "Check the spelling" in absent


LIGHT_SCRIPT = """
import json, pathlib, sys
from tuneloft.data import audit, examples, importing, limits, mapping, samples, table
examples.preview(table.TableFolder(pathlib.Path(sys.argv[1])), mapping.Mapping())
heavy = {"numpy", "pyarrow", "openpyxl", "datasets", "tokenizers", "transformers", "torch"}
print(json.dumps(sorted(heavy & sys.modules.keys())))
"""


def test_what_the_server_uses_imports_nothing_heavy(tmp_path):
    assert run_python(LIGHT_SCRIPT, table_of(tmp_path, CHATS).path) == []
