"""A real server, in a process of its own, on a free loopback port and with a scratch home.

with StudioProcess(tmp_path / "home") as studio:
    run = studio.client.post("/api/runs", json=recipe).json()
    studio.wait_for_run(run["id"])
    page.goto(studio.sign_in_url)
"""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

TOKEN = "token-for-tests"
TUNELOFT = [sys.executable, "-m", "tuneloft"]
ENDED = ("finished", "stopped", "failed")


def wait_until(condition, seconds=120):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s"
        time.sleep(0.05)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment_for(home, **more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TUNELOFT_")}
    inherited |= {name: os.environ[name] for name in ["TUNELOFT_WAITING_WORKERS"] if name in os.environ}
    return {**inherited, "TUNELOFT_HOME": str(home), "TUNELOFT_TOKEN": TOKEN, **more}


def workers_of(home):
    """With whatever they started."""
    jobs = (
        (one, (one.info["environ"] or {}).get("TUNELOFT_JOB")) for one in psutil.process_iter(["environ"])
    )
    return [process for process, job in jobs if job and Path(job).is_relative_to(Path(home).resolve())]


def end_workers(home):
    """Workers outlive their server, but must not outlive a test."""
    for process in workers_of(home):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class StudioProcess:
    def __init__(self, home, *options, command=TUNELOFT, environment=None):
        self.home = Path(home)
        self.token = TOKEN
        self.port = 0
        self._command = [*command, "serve", "--no-browser", *options]
        self._environment = environment_for(home, **(environment or {}))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        end_workers(self.home)

    def start(self):
        """After `kill`, it starts on the port that it had."""
        self.home.mkdir(parents=True, exist_ok=True)
        self.output = self.home / f"server-{time.monotonic_ns()}.log"
        with self.output.open("wb") as output:
            command = [*self._command, "--port", str(self.port)]
            self.process = subprocess.Popen(command, env=self._environment, stdout=output, stderr=output)
        self.port = int(wait_until(self._announcement)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.sign_in_url = f"{self.url}/?token={TOKEN}"
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client.get("/api/health").raise_for_status()

    def _announcement(self):
        assert self.process.poll() is None, self.output.read_text()
        return re.search(r"http://127\.0\.0\.1:(\d+)/", self.output.read_text())

    def kill(self):
        """As `kill -9` does. Workers go on."""
        self.client.close()
        self.process.kill()
        self.process.wait()

    def run(self, id):
        return self.client.get(f"/api/runs/{id}").raise_for_status().json()

    def wait_for_run(self, id, condition=lambda run: run["status"] in ENDED, seconds=300):
        def met():
            run = self.run(id)
            assert condition(run) or run["status"] != "failed", run["error"]
            return condition(run) and run

        return wait_until(met, seconds)
