"""The server under load, with a real worker that trains a tiny model: `python benchmarks/load.py`.

The server, the worker (one thread, as a GPU's worker has) and the listeners share this machine's cores.
"""

import argparse
import asyncio
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tuneloft.home import Home
from tuneloft.models.snapshots import find_model
from tuneloft.service.runs import get_run
from tuneloft.store.database import Store
from tuneloft.store.tables import Run, new_id

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from studio_process import StudioProcess, wait_until  # noqa: E402
from tiny_models import SMOL  # noqa: E402

SETTLE_SECONDS = 2
LISTINGS = 20
WATCH_SECONDS = 0.005
# With the comma, or a line that is half written would give a smaller number.
STEP_WRITTEN = re.compile(rb'"kind": "metric".*?"step": (\d+),')
STEP_SENT = re.compile(rb'event: metric\ndata: \{"step": (\d+)')


def start_run(studio: StudioProcess, model: Path, steps: int) -> str:
    recipe = {"model": str(model), "dataset": "sample:support-tickets", "batch_size": 4, "holdout": 0}
    recipe |= {"max_steps": steps, "sample_answers": 0}
    return studio.client.post("/api/runs", json=recipe).raise_for_status().json()["id"]


class Listener(asyncio.Protocol):
    """Only keeps what it hears, so that 200 of them take little from the cores that are measured."""

    def __init__(self) -> None:
        self.heard: list[tuple[float, bytes]] = []

    def data_received(self, data: bytes) -> None:
        self.heard.append((time.monotonic(), data))

    def arrivals(self) -> dict[int, float]:
        found, rest = {}, b""
        for when, data in self.heard:
            whole, _, rest = (rest + data).rpartition(b"\n\n")
            found |= {int(step): when for step in STEP_SENT.findall(whole)}
        return found


async def watch(events: Path, seconds: float) -> dict[int, float]:
    """When each step appeared in the worker's own file."""
    written, end = {}, time.monotonic() + seconds
    with events.open("rb") as file:
        file.seek(0, os.SEEK_END)
        while (now := time.monotonic()) < end:
            written |= {int(step): now for step in STEP_WRITTEN.findall(file.read())}
            await asyncio.sleep(WATCH_SECONDS)
    return written


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.5)


async def one_round(
    studio: StudioProcess, run: str, streams: int, seconds: float
) -> tuple[float, float, list[float]]:
    """Steps a second, the server's share of a core, and the delay of each step on each stream."""
    request = (
        f"GET /api/runs/{run}/events?after={studio.run(run)['last_event_id']} HTTP/1.1\r\n"
        f"Host: localhost\r\nAuthorization: Bearer {studio.token}\r\n\r\n"
    )
    connect = asyncio.get_running_loop().create_connection
    connections = [await connect(Listener, "127.0.0.1", studio.port) for _ in range(streams)]
    for transport, _ in connections:
        transport.write(request.encode())
    listeners = [listener for _, listener in connections]
    await until(lambda: all(listener.heard for listener in listeners))
    await asyncio.sleep(SETTLE_SECONDS)
    server = psutil.Process(studio.process.pid)
    server.cpu_percent()
    written = await watch(studio.home / "jobs" / run / "events.jsonl", seconds)
    busy = server.cpu_percent()
    await asyncio.sleep(SETTLE_SECONDS)
    await until(lambda: all(max(written) in listener.arrivals() for listener in listeners))
    delays = []
    for transport, listener in connections:
        transport.close()
        arrived = listener.arrivals()
        delays += [arrived.get(step, float("inf")) - when for step, when in written.items()]
    first, last = min(written), max(written)
    return (last - first) / (written[last] - written[first]), busy, delays


def measure_streams(studio: StudioProcess, model: Path, streams: int, seconds: float, pairs: int) -> None:
    run = start_run(studio, model, steps=100_000)
    studio.wait_for_run(run, lambda run: run["step"] > 20)
    # In turns, so that a drift in the machine's speed falls on both alike.
    rounds = [asyncio.run(one_round(studio, run, count, seconds)) for count in [0, streams] * pairs]
    studio.client.post(f"/api/runs/{run}/stop")
    studio.wait_for_run(run)
    speeds, busy, delays = zip(*rounds, strict=True)
    alone, heard = statistics.mean(speeds[::2]), statistics.mean(speeds[1::2])
    slowdowns = [without - beside for without, beside in zip(speeds[::2], speeds[1::2], strict=True)]
    # Two standard errors.
    margin = 2 * statistics.stdev(slowdowns) / pairs**0.5 / alone
    delays = sorted(itertools.chain(*delays))
    most = delays[int(0.95 * len(delays))]
    print(
        f"{streams} streams: 95% of {len(delays):,} metrics within {most * 1000:.0f} ms, "
        f"the slowest in {delays[-1] * 1000:.0f} ms\n"
        f"  training: {alone:.2f} steps/s without them ({min(speeds[::2]):.2f} to {max(speeds[::2]):.2f}), "
        f"{heard:.2f} with, so {1 - heard / alone:.1%} slower, give or take {margin:.1%}\n"
        f"  server: {statistics.mean(busy[::2]):.0f}% of a core without, "
        f"{statistics.mean(busy[1::2]):.0f}% with"
    )


def measure_listing(studio: StudioProcess, run: str, count: int) -> None:
    store = Store(Home(studio.home, studio.home / "jobs"))
    real = dict(get_run(store, run))
    with store.write() as session:
        session.add_all(Run(**real | {"id": new_id(), "name": f"copy-{n}"}) for n in range(count - 1))
    assert len(studio.client.get("/api/runs").json()) >= count
    for address in ("/api/runs", "/", f"/?offset={count - 50}"):
        answers = [studio.client.get(address).raise_for_status() for _ in range(LISTINGS)]
        times = [answer.elapsed.total_seconds() * 1000 for answer in answers]
        print(
            f"{count:,} runs, {address}: "
            f"median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms"
        )


def measure_download(studio: StudioProcess, run: str, gigabytes: float) -> None:
    export = studio.client.post(f"/api/runs/{run}/exports", json={"format": "adapter"}).json()["id"]
    wait_until(lambda: studio.client.get(f"/api/exports/{export}").json()["ended_at"], 600)
    # Sparse, so that it needs no disk. The server reads it as any other file.
    with (studio.home / "jobs" / export / "result" / "large").open("wb") as file:
        file.truncate(int(gigabytes * 1e9))
    server = psutil.Process(studio.process.pid)
    for name, end in (("zip", "download"), ("file", "files/large")):
        before = peak = server.memory_info().rss
        with studio.client.stream("GET", f"/api/exports/{export}/{end}") as response:
            for place, _ in enumerate(response.raise_for_status().iter_raw()):
                if place % 100 == 0:
                    peak = max(peak, server.memory_info().rss)
        size = response.num_bytes_downloaded
        print(
            f"{size / 1e9:.1f} GB {name} at {size / 1e6 / response.elapsed.total_seconds():.0f} MB/s: "
            f"the server held {before / 1e6:.0f} MB before, and {peak / 1e6:.0f} MB at most"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=5, help="of each round of streaming")
    parser.add_argument("--pairs", type=int, default=30, help="of rounds, with the streams and without")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--gigabytes", type=float, default=5)
    options = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        tokenizer = find_model(SMOL).snapshot.path
        script = "import sys, tiny_models; tiny_models.make_model(*sys.argv[1:])"
        subprocess.run([sys.executable, "-c", script, model, tokenizer], cwd=TESTS, check=True)
        on_cpu = {"OMP_NUM_THREADS": "1", "UNSLOTH_FORCE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
        with StudioProcess(Path(scratch, "home"), environment=on_cpu) as studio:
            finished = studio.wait_for_run(start_run(studio, model, steps=2))["id"]
            if options.gigabytes:
                measure_download(studio, finished, options.gigabytes)
            if options.runs:
                measure_listing(studio, finished, options.runs)
            if options.streams:
                measure_streams(studio, model, options.streams, options.seconds, options.pairs)


if __name__ == "__main__":
    main()
