"""Imports point one way, and the heavy libraries stay in the worker."""

import ast
import subprocess
import sys
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest
import stand_ins
from studio_process import end_workers, environment_for

import tuneloft

PACKAGE = Path(tuneloft.__file__).parent
MAY_BE_IMPORTED_BY = {
    "_moved": {"__init__"},
    "cli": {"__main__"},
    "server": {"cli"},
    "client": {"__init__"},
    "service": {"cli", "client", "server"},
    "queue": {"cli", "client", "server", "service"},
    "store": {"cli", "client", "server", "service", "queue"},
    "worker": set(),
    "torch": {"worker"},
    "unsloth": {"worker"},
}


@cache
def imported_by(path):
    """Parts of the package by their first name, and other libraries, wherever in the file."""
    package = ".".join(["tuneloft", *path.relative_to(PACKAGE).parent.parts])
    parts = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        # The standard library has a `queue` too.
        names = [name for name in names if name.partition(".")[0] not in sys.stdlib_module_names]
        parts |= {name.removeprefix("tuneloft.").partition(".")[0] for name in names}
    return parts


@pytest.mark.parametrize("part", MAY_BE_IMPORTED_BY)
def test_imports_point_one_way(part):
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if part in imported_by(path)]
    importers = {file.parts[0].removesuffix(".py") for file in files}

    assert importers - {part, "_moved"} <= MAY_BE_IMPORTED_BY[part]


SERVE_A_RUN = """
import sys, time
from fastapi.testclient import TestClient
from tuneloft.queue import launcher
from tuneloft.server.app import create_app
from tuneloft.store.database import Store
import stand_ins

launcher.WORKER = stand_ins.WORKER
store = Store.from_environment()
headers = {"Authorization": "Bearer " + store.home.access_token()}
with TestClient(create_app(store), base_url="http://localhost", headers=headers) as client:
    dataset = client.post("/api/datasets", files={"file": ("rows.csv", stand_ins.ROWS)}).json()["id"]
    run = client.post("/api/runs", json=stand_ins.scripted(dataset)).json()["id"]
    client.get(f"/api/runs/{run}/events")
    client.post("/api/plans", json=stand_ins.scripted(dataset)).raise_for_status()
    asked = {"model": run, "messages": [{"role": "user", "content": "hello"}]}
    client.post("/v1/chat/completions", json=asked).raise_for_status()
    client.post(f"/api/runs/{run}/scorings", json={"dataset": dataset}).raise_for_status()
    for route in ("adapters", "llama-cpp", f"runs/{run}/answers"):
        client.get(f"/api/{route}").raise_for_status()
    for page in ("/", f"/runs/{run}", f"/datasets/{dataset}"):
        client.get(page).raise_for_status()
print(*sys.modules)
"""


def test_the_server_never_loads_the_heavy_libraries(tmp_path):
    environment = environment_for(tmp_path, PYTHONPATH=str(Path(stand_ins.__file__).parent))
    done = subprocess.run(
        [sys.executable, "-c", SERVE_A_RUN], env=environment, capture_output=True, text=True
    )

    end_workers(tmp_path)

    loaded = set(done.stdout.split())
    assert "tuneloft.server.app" in loaded, done.stderr
    assert not loaded & {"torch", "transformers", "datasets", "unsloth", "pyarrow", "numpy"}


def test_the_first_page_waits_for_neither_the_api_nor_the_hubs_client():
    script = "import sys, tuneloft.server.app; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert "tuneloft.server.pages.runs" in loaded
    assert not loaded & {"tuneloft.server.api", "huggingface_hub.hf_api"}
