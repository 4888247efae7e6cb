"""With the real server and real workers: where the tokens go, and whose code is run."""

import json
import shutil
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from studio_process import TOKEN, TUNELOFT, StudioProcess, environment_for, wait_until

HUB_TOKEN, WANDB_KEY = "hf_" + "madeUpForTests" * 3, "0123456789" * 4


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorizations.add(self.headers["Authorization"])
        self.send_error(401)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        hub.authorizations = set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def studio(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
    environment |= {"HF_HOME": str(folder / "hub"), "WANDB_MODE": "offline"}
    environment |= {f"WANDB_{name}_DIR": str(folder / "wandb") for name in ("CACHE", "CONFIG", "DATA")}
    with StudioProcess(folder / "home", environment=environment) as studio:
        studio.client.put("/api/hub-token", json={"token": HUB_TOKEN}).raise_for_status()
        studio.client.put("/api/wandb-key", json={"key": WANDB_KEY}).raise_for_status()
        yield studio


def run_to_its_end(studio, model, **settings):
    recipe = {"model": str(model), "dataset": "sample:support-tickets", "max_steps": 1, "holdout": 0}
    return studio.wait_for_run(studio.client.post("/api/runs", json=recipe | settings).json()["id"])


@pytest.mark.slow
def test_tokens_reach_no_log_recipe_export_backup_or_page(studio, hub, tiny_model, tmp_path):
    refused = run_to_its_end(studio, "someone/private")
    trained = run_to_its_end(studio, tiny_model, wandb=True, batch_size=2)
    assert (refused["status"], trained["status"]) == ("failed", "finished")
    assert f"Bearer {HUB_TOKEN}" in hub.authorizations
    assert list(studio.home.glob("jobs/*/wandb/offline-run-*"))
    export = studio.client.post(f"/api/runs/{trained['id']}/exports", json={"format": "adapter"}).json()["id"]
    wait_until(lambda: studio.client.get(f"/api/exports/{export}").json()["ended_at"], 300)
    backup = tmp_path / "backup"
    subprocess.run([*TUNELOFT, "backup", backup], env=environment_for(studio.home), check=True)

    draft = studio.client.post(f"/runs/{trained['id']}/clone").headers["Location"]
    addresses = ["/", draft, draft.replace("settings", "model"), "/api/hub-token", "/api/wandb-key"]
    addresses += [f"/exports/{export}", f"/api/exports/{export}/download"]
    for run in (refused["id"], trained["id"]):
        addresses += [f"/runs/{run}", *(f"/api/runs/{run}{end}" for end in ("", "/log", "/events"))]
    contents = {address: studio.client.get(address).raise_for_status().content for address in addresses}
    contents |= {path: path.read_bytes() for path in studio.home.parent.rglob("*") if path.is_file()}
    with zipfile.ZipFile(backup) as archive:
        contents |= {name: archive.read(name) for name in archive.namelist()}

    homes = {HUB_TOKEN: studio.home / "hub-token", WANDB_KEY: studio.home / "wandb-key", TOKEN: studio.output}
    for secret, place in homes.items():
        assert [name for name, content in contents.items() if secret.encode() in content] == [place]
    assert {homes[secret].stat().st_mode & 0o777 for secret in (HUB_TOKEN, WANDB_KEY)} == {0o600}


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_that_recipe_allows_it(studio, tiny_model, tmp_path):
    model, sign = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(sign)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    config = json.loads((model / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (model / "config.json").write_text(json.dumps(config))
    recipe = {"model": str(model), "dataset": "sample:support-tickets"}

    studio.client.post("/api/plans", json=recipe | {"trust_remote_code": True})
    sign.unlink()

    assert "Set trust_remote_code" in run_to_its_end(studio, model)["error"]
    assert not sign.exists()
