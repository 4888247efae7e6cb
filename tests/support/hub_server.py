"""A Hub on loopback, for the real Hub client. Its refusals have the true statuses and headers."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from export_tools import on_loopback

# What each token that the Hub knows may do.
WRITER, READER, NOT_LET_IN, FINE_GRAINED = "hf_writer", "hf_reader", "hf_notLetIn", "hf_fineGrained"
ADDRESS = re.compile(
    r"(?:/api/models|(?:/api)?/datasets)?/(?P<id>[\w.-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/(?P<action>[\w-]+)/(?P<revision>[^/]+)/?(?P<name>.*))?"
)


class Refusal(Exception):
    def __init__(self, status, message, code=""):
        self.status, self.headers = status, {"X-Error-Code": code, "X-Error-Message": message}


@dataclass
class Repository:
    gated: bool = False
    private: bool = False
    tags: list = field(default_factory=list)
    # The files of each commit, oldest first.
    commits: dict = field(default_factory=dict)

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        """`files` is all that the repository holds from now on."""
        self.commits[hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()] = dict(files)
        return self


class Hub:
    def __init__(self):
        self.address, self.repositories, self.large_files = None, {}, {}
        # Each as "METHOD path".
        self.requests = []
        # A `Refusal` for every request, or for every file's.
        self.outage = self.file_outage = None
        # While this is clear, weights are sent only half.
        self.flowing = threading.Event()
        self.flowing.set()

    def add(self, id, files, **settings):
        self.repositories[id] = Repository(**settings).commit(files)
        return self.repositories[id]

    def downloads(self, name):
        return sum(bool(re.fullmatch(rf"GET .*/resolve/\w+/{name}", request)) for request in self.requests)

    def environment(self, folder, token=""):
        """For a process of its own: the client reads these when it is imported."""
        return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": self.address,
            "HF_HOME": str(folder / "hub"),
            "HF_TOKEN": token,
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "TUNELOFT_HOME": str(folder / "home"),
        }


@contextmanager
def serve_hub():
    hub = Hub()
    with on_loopback(type("OurHandler", (Handler,), {"hub": hub})) as hub.address:
        try:
            yield hub
        finally:
            hub.flowing.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.hub.requests.append(f"{self.command} {path}")
        self.status, self.sent_headers = 200, {}
        try:
            content = self.answer(path)
        except Refusal as refusal:
            self.status, self.sent_headers = refusal.status, refusal.headers
            content = {"error": refusal.headers["X-Error-Message"], "url": self.sent_headers.get("Location")}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(self.status)
        for name, value in {"Content-Length": str(len(content)), **self.sent_headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(content[: len(content) // 2])
                if path.endswith(".safetensors"):
                    self.hub.flowing.wait()
                self.wfile.write(content[len(content) // 2 :])

    do_HEAD = do_POST = do_PUT = do_GET

    def answer(self, path):
        if self.hub.outage:
            raise self.hub.outage
        if path.startswith("/storage/"):
            self.hub.large_files[path.removeprefix("/storage/")] = self.body
            return {}
        if self.token not in ("", WRITER, READER, NOT_LET_IN, FINE_GRAINED):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            return {}
        match = ADDRESS.fullmatch(path)
        repository = match and self.hub.repositories.get(match["id"])
        if not repository or (repository.private and self.token not in (WRITER, READER)):
            if self.token:
                raise Refusal(404, "Repository not found", "RepoNotFound")
            raise Refusal(401, "Invalid username or password.")
        if match["action"] in ("preupload", "info", "commit"):
            return self.upload(repository, match["id"], match["action"])
        return self.read(repository, **match.groupdict())

    def read(self, repository, id, action, revision, name):
        commit = repository.head if revision in (None, "main") else revision
        if commit not in repository.commits:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        files = repository.commits[commit]
        if action in (None, "revision"):
            about = {"id": id, "sha": commit, "private": repository.private, "tags": repository.tags}
            return {**about, "siblings": [{"rfilename": name} for name in files]}
        entries = [{"type": "file", "path": n, "size": len(c), "oid": etag(c)} for n, c in files.items()]
        if action == "paths-info":
            return [entry for entry in entries if entry["path"] in parse_qs(self.body.decode())["paths"]]
        if action == "tree" and not name:
            return entries
        # Anyone may see what a gated repository holds, and its card.
        if repository.gated and name != "README.md":
            self.pass_the_gate(id)
        if self.hub.file_outage:
            raise self.hub.file_outage
        if action != "resolve" or name not in files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.sent_headers = {"ETag": f'"{etag(files[name])}"', "X-Repo-Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.status = 206
            return files[name][int(span[1]) : int(span[2]) + 1]
        return files[name]

    def pass_the_gate(self, id):
        if not self.token:
            raise Refusal(401, f"Access to model {id} is restricted. Please log in.", "GatedRepo")
        if self.token == NOT_LET_IN:
            raise Refusal(
                403, f"Access to model {id} is restricted and you are not in the list.", "GatedRepo"
            )
        if self.token == FINE_GRAINED:
            words = "Please enable access to public gated repositories in your fine-grained token settings"
            raise Refusal(403, f"{words} to view this repository.")

    def create(self, request):
        id = f"{request['organization']}/{request['name']}"
        if self.token != WRITER:
            raise Refusal(403, f"You don't have the rights to create a model under the namespace of {id}")
        if id in self.hub.repositories:
            self.status = 409
        else:
            self.hub.add(
                id, {}, private=bool(request.get("private") or request.get("visibility") == "private")
            )
        return {"url": f"{self.hub.address}/{id}"}

    def upload(self, repository, id, action):
        if self.token != WRITER:
            raise Refusal(403, "Forbidden: you must use a write token to upload to a repository.")
        if action == "preupload":
            names = [file["path"] for file in json.loads(self.body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            return {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}
        if action == "info":
            objects = json.loads(self.body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{self.hub.address}/storage/{entry['oid']}"}}
            return {"objects": objects}
        sent = {
            file["path"]: self.hub.large_files[file["oid"]]
            if "oid" in file
            else base64.b64decode(file["content"])
            for file in [json.loads(line)["value"] for line in self.body.splitlines()][1:]
        }
        commit = repository.commit(repository.files | sent).head
        return {"commitUrl": f"{self.hub.address}/{id}/commit/{commit}", "commitOid": commit}

    def log_message(self, *_):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()
