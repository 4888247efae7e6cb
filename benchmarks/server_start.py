"""How soon the server answers, and what it holds while idle: `python benchmarks/server_start.py`."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import httpx
import psutil

STARTS = 5
IDLE_SECONDS = 5


@dataclass
class Start:
    seconds: float
    cpu_seconds: float
    idle_megabytes: float
    idle_cpu_percent: float


def measure(home: str, client: httpx.Client) -> Start:
    command = [sys.executable, "-m", "tuneloft", "serve", "--no-browser", "--port", "0"]
    environment = {**os.environ, "TUNELOFT_HOME": home}
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = re.search(r"http://\S+", server.stdout.readline())[0]
            # Signs in and loads the first page, as the browser does.
            client.get(link, follow_redirects=True).raise_for_status()
            seconds = time.perf_counter() - began
            process = psutil.Process(server.pid)
            cpu_seconds = sum(process.cpu_times()[:2])
            idle = process.cpu_percent(IDLE_SECONDS)
            return Start(seconds, cpu_seconds, process.memory_info().rss / 1e6, idle)
        finally:
            server.terminate()


def main() -> None:
    starts = {"new home": [], "used home": []}
    with httpx.Client(trust_env=False) as client:
        for _ in range(STARTS):
            with tempfile.TemporaryDirectory() as home:
                for measured in starts.values():
                    measured.append(measure(home, client))
    print(f"Medians of {STARTS} starts, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    for name, measured in starts.items():
        middle = Start(*map(statistics.median, zip(*(vars(one).values() for one in measured), strict=True)))
        print(
            f"{name}: first page after {middle.seconds:.2f} s ({middle.cpu_seconds:.2f} s of CPU); "
            f"idle at {middle.idle_megabytes:.0f} MB and {middle.idle_cpu_percent:.1f}% of a core"
        )


if __name__ == "__main__":
    main()
