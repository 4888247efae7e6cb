"""The studio through a forwarded port, as `ssh -L` gives, and behind real nginx set up as the manual says."""

import re
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import stand_ins
from playwright.sync_api import expect, sync_playwright
from studio_process import StudioProcess, wait_until

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
MANUAL = Path(__file__).parents[2] / "docs" / "access.md"


@contextmanager
def forwarded(port):
    def copy(source, target):
        with suppress(OSError):
            while piece := source.recv(2**16):
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)

    def forward(near, *_):
        with socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=copy, args=(near, far), daemon=True).start()
            copy(far, near)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://localhost:{server.server_address[1]}"
        server.shutdown()


@contextmanager
def behind_nginx(port, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        own_port = free.getsockname()[1]
    location = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1].replace("8642", str(port))
    scratch = "".join(
        f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; {scratch} server {{ listen 127.0.0.1:{own_port}; {location} }} }}"
    )
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or nginx.poll() is not None)
            yield f"http://127.0.0.1:{own_port}/tuneloft"
        finally:
            nginx.kill()


def use_the_studio(studio, address):
    """Signs in, uploads, hears a run that is still under way, and downloads its result."""
    with httpx.Client(base_url=address, trust_env=False, timeout=60, follow_redirects=True) as client:
        assert client.get("/api/runs").status_code == 401
        assert str(client.get("/", params={"token": studio.token}).raise_for_status().url) == address + "/"
        client.headers["Origin"] = address.removesuffix("/tuneloft")
        # More than the 1 MB that nginx takes by default.
        rows = "question,answer\n" + f"{'word ' * 200},yes\n" * 1200
        dataset = client.post("/api/datasets", files={"file": ("rows.csv", rows)}).raise_for_status().json()
        run = client.post("/api/runs", json=stand_ins.scripted(dataset["id"], {"hold_at": 2})).json()["id"]

        with client.stream("GET", f"/api/runs/{run}/events") as stream:
            lines = stream.iter_lines()
            # The run goes no further until this is heard, so a proxy that buffers would time out here.
            next(line for line in lines if '"step": 2, "loss"' in line)
            (studio.home / "jobs" / run / "go").touch()
            assert any('"status": "finished"' in line for line in list(lines))

        export = client.post(f"/api/runs/{run}/exports", json={"format": "adapter"}).json()["id"]
        wait_until(lambda: client.get(f"/api/exports/{export}").json()["verified"])
        part = client.get(f"/api/exports/{export}/download", headers={"Range": "bytes=0-1"})
        assert (part.status_code, part.content) == (206, b"PK")
        return dataset["id"]


def test_a_forwarded_port_needs_no_setting(tmp_path):
    with StudioProcess(tmp_path, command=stand_ins.COMMAND) as studio, forwarded(studio.port) as address:
        use_the_studio(studio, address)


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
@pytest.mark.slow
def test_behind_nginx_under_a_prefix(tmp_path):
    with (
        StudioProcess(tmp_path / "home", "--root-path", "/tuneloft", command=stand_ins.COMMAND) as studio,
        behind_nginx(studio.port, tmp_path) as address,
        sync_playwright() as playwright,
    ):
        recipe = stand_ins.scripted(use_the_studio(studio, address), {"hold_at": 2})
        run = studio.client.post("/api/runs", json=recipe).json()["id"]
        studio.wait_for_run(run, lambda run: run["step"] == 2)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        answers = []
        page.on("response", lambda response: answers.append((response.url, response.status)))

        page.goto(f"{address}/runs/{run}?token={studio.token}")
        page.get_by_role("button", name="Stop", exact=True).click()
        expect(page.get_by_role("button", name="Resume", exact=True)).to_be_visible(timeout=60_000)

    assert any("/events" in url for url, _ in answers)
    assert [url for url, status in answers if status >= 400 or not url.startswith(address + "/")] == []
