"""Time `tuneloft data generate`, from start to exit, against a teacher that takes a second for each row.

python benchmarks/teacher_throughput.py [--rows 1000] [--concurrency 8 32]
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from loopback_model import Asked, LoopbackModel


def answer(asked: Asked) -> str:
    time.sleep(1)
    return f"The answer to: {asked.prompt}"


def measure(rows: int, concurrency: int, work: Path) -> None:
    (work / "prompts.csv").write_text("prompt\n" + "".join(f"Question {n}?\n" for n in range(rows)))
    command = [sys.executable, "-m", "tuneloft", "data", "generate", "spec.yaml", "--out", "rows.jsonl"]
    environment = os.environ | {"TUNELOFT_HOME": str(work / "home")}
    with LoopbackModel(answer) as server:
        spec = {"source": "prompts.csv", "make": "answers", "teacher": {"url": server.url, "model": "slow"}}
        (work / "spec.yaml").write_text(json.dumps(spec | {"concurrency": concurrency}))
        started = time.monotonic()
        subprocess.run(command, cwd=work, env=environment, check=True, capture_output=True)
        seconds = time.monotonic() - started
    written, ideal = len((work / "rows.jsonl").read_text().splitlines()), math.ceil(rows / concurrency)
    asking = server.asked[-1].at + 1 - server.asked[0].at
    print(
        f"{concurrency} at once: {written} rows from {len(server.asked)} requests in {seconds:.1f} s, "
        f"{seconds / ideal:.2f} times the ideal of {ideal} s. First request to last reply: {asking:.1f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[8, 32])
    arguments = parser.parse_args()
    for concurrency in arguments.concurrency:
        with tempfile.TemporaryDirectory() as work:
            measure(arguments.rows, concurrency, Path(work))


if __name__ == "__main__":
    main()
