"""schemathesis against a server with stand-in workers. FUZZ_EXAMPLES=200 makes a longer search."""

import os
import re
import subprocess
import sys

import pytest
import stand_ins
from studio_process import StudioProcess, wait_until

EXAMPLES = os.environ.get("FUZZ_EXAMPLES")
CONFIG = """
# Waiting would only add the workers' time.
[parameters]
"query.wait" = false
"body.dataset" = "DATASET"

# A made-up address would really be asked.
[[operations]]
include-name = "POST /api/generations"
enabled = false

[[operations]]
include-path = ["/api/chat", "/v1/chat/completions"]
# Chat is refused with 503 while a job has the device.
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]
"""


@pytest.mark.slow
def test_no_request_that_the_spec_allows_or_forbids_is_a_server_error(tmp_path):
    # Whatever is generated, the server has no Hub, no models and no programs to reach for.
    confined = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "PATH": str(tmp_path / "nothing")}
    with StudioProcess(tmp_path / "home", command=stand_ins.COMMAND, environment=confined) as studio:
        post = studio.client.post
        dataset = post("/api/datasets", files={"file": ("rows.csv", stand_ins.ROWS)}).json()["id"]
        run = post("/api/runs", json=stand_ins.scripted(dataset, {"judged": True})).json()["id"]
        studio.wait_for_run(run)
        export = post(f"/api/runs/{run}/exports", json={"format": "adapter"}).json()["id"]
        wait_until(lambda: studio.client.get(f"/api/exports/{export}").json()["verified"])
        spec = studio.client.get("/api/openapi.json")
        assert set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)', spec.text)) <= {
            *spec.json()["components"]["schemas"]
        }
        assert "#/$defs" not in spec.text
        # Made-up ids would get no further than a 404.
        known = "".join(
            f'[[operations]]\ninclude-path-regex = "^/api/{kind}/"\nexclude-method = "DELETE"\n'
            f'parameters = {{ id = "{id}" }}\n'
            for kind, id in (("datasets", dataset), ("runs", run), ("exports", export))
        )
        (tmp_path / "schemathesis.toml").write_text(CONFIG.replace("DATASET", dataset) + known)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{studio.url}/api/openapi.json"]
        command += ["--header", f"Authorization: Bearer {studio.token}", "--seed", "1", "--no-color"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--max-redirects", "0"]
        command += [
            "--phases",
            "coverage,fuzzing" if EXAMPLES else "fuzzing",
            "--max-examples",
            EXAMPLES or "5",
        ]
        command += ["--suppress-health-check", "all", "--request-timeout", "60", "--warnings", "off"]
        environment = {**os.environ, "NO_PROXY": "127.0.0.1"}

        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "Traceback" not in studio.output.read_text()
