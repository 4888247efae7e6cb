"""How reading and auditing scale: `python benchmarks/data_scale.py dolly.jsonl`.

The file is databricks-dolly-15k as JSONL. Each stage runs in a fresh process without torch, as in the studio,
with an empty cache; its time includes starting Python and loading the tokenizer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import ImportSpec

AUDIT = """
import pathlib, sys
sys.modules["torch"] = None
from tuneloft.data.prepare import prepare_data
from tuneloft.recipe import Recipe
table, tokenizer, cache = map(pathlib.Path, sys.argv[1:])
prepare_data(Recipe(model="model", dataset="dolly"), table, None, tokenizer, None, cache)
"""


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float

    def __add__(self, other: "Cost") -> "Cost":
        peak = max(self.peak_mb, other.peak_mb)
        return Cost(self.seconds + other.seconds, self.cpu_seconds + other.cpu_seconds, peak)


def measure(scratch: Path, *arguments: str | Path) -> Cost:
    environment = os.environ | {"TUNELOFT_HOME": str(scratch / "home"), "TRANSFORMERS_VERBOSITY": "error"}
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("A stage failed.")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


def read(file: Path, scratch: Path) -> Cost:
    job = JobFolder(scratch / "job")
    job.write_spec(ImportSpec(file=file, table=scratch / "table"))
    return measure(scratch, "-m", "tuneloft.worker", job.path)


def audit(scratch: Path, tokenizer: Path) -> Cost:
    return measure(scratch, "-c", AUDIT, scratch / "table", tokenizer, scratch / "cache")


def repeat(dolly: Path, copies: int, file: Path) -> Path:
    """Copies with different prompts, so that none is a duplicate."""
    with file.open("w", encoding="utf-8") as out:
        for copy in range(copies):
            with dolly.open("rb") as lines:
                for row in map(json.loads, lines):
                    row["instruction"] += f" ({copy})" if copy else ""
                    out.write(json.dumps(row, ensure_ascii=False) + "\n")
    return file


def report(name: str, cost: Cost) -> None:
    figures = f"{cost.seconds:6.1f} s {cost.cpu_seconds:6.1f} CPU s {cost.peak_mb:5.0f} MB"
    print(f"{name:36}{figures}   load {os.getloadavg()[0]:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    options = parser.parse_args()
    from tuneloft.models.snapshots import find_model

    tokenizer = find_model(options.model).snapshot.path

    print(f"{os.cpu_count()} cores")
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            file = repeat(options.dolly, copies, scratch / "rows.jsonl")
            report(f"Dolly x {copies}, read and audited", read(file, scratch) + audit(scratch, tokenizer))
            report(f"Dolly x {copies}, audited again (cached)", audit(scratch, tokenizer))
    with tempfile.TemporaryDirectory() as name:
        file = repeat(options.dolly, 2**30 // options.dolly.stat().st_size + 1, Path(name, "rows.jsonl"))
        report(f"{file.stat().st_size / 1e9:.2f} GB of JSONL, read", read(file, Path(name)))


if __name__ == "__main__":
    main()
