"""What editing one row costs: `python benchmarks/editing.py [ROWS]`.

A real server gets made-up rows. Each edit opens the editor, saves, and follows the redirect to the new
version's page, over HTTP. The disk is measured by what the datasets' files occupy, each counted once.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

EDITS = 20


def occupied(folder: Path) -> int:
    stats = (file.stat() for file in folder.rglob("*") if file.is_file())
    return sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())


def measure(client: httpx.Client, home: Path, count: int) -> None:
    draw = random.Random(0)
    rows = (
        {"prompt": draw.randbytes(200).hex(), "completion": draw.randbytes(200).hex()} for _ in range(count)
    )
    content = "".join(json.dumps(row) + "\n" for row in rows)
    id = client.post("/api/datasets", files={"file": ("rows.jsonl", content)}).raise_for_status().json()["id"]
    before, seconds = occupied(home / "datasets"), []
    for row in draw.sample(range(1, count + 1), EDITS):
        address, start = f"/datasets/{id}/rows/{row}/edit", time.perf_counter()
        client.get(address).raise_for_status()
        page = client.post(address, data={"action": "save", "cell-1": "Mended."}).raise_for_status()
        seconds.append(time.perf_counter() - start)
        id = page.url.path.rpartition("/")[2]
        if client.get(f"/api/datasets/{id}/rows/{row}").json()["cells"]["completion"] != "Mended.":
            raise SystemExit(f"Row {row} was not changed.")
    start = time.perf_counter()
    client.get(f"/datasets/{id}?offset={count - 50}").raise_for_status()
    last_page = time.perf_counter() - start
    print(f"{count:,} rows take {before / 1e6:.0f} MB.")
    print(f"An edit: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s.")
    print(f"Each version adds {(occupied(home / 'datasets') - before) / EDITS / 1e3:.0f} KB.")
    print(f"The last page of rows of version {EDITS + 1} opens in {last_page:.2f} s.")


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"TUNELOFT_HOME": home, "TUNELOFT_JOBS": "", "TUNELOFT_TOKEN": "benchmark"}
        command = [sys.executable, "-m", "tuneloft", "serve", "--no-browser", "--port", "0"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = re.findall(r"http://[\d.:]+", server.stdout.readline())[0]
                options = {"timeout": 600, "follow_redirects": True, "trust_env": False}
                with httpx.Client(
                    base_url=url, headers={"Authorization": "Bearer benchmark"}, **options
                ) as client:
                    measure(client, Path(home), int(sys.argv[1]) if sys.argv[1:] else 100_000)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
