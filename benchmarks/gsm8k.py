"""Trains the GSM8K example with GRPO, and scores the test questions before and after.

    python benchmarks/gsm8k.py gsm8k/train.jsonl gsm8k/test.jsonl WORK [--set learning_rate=1e-4 ...]

To choose settings, give --tune: the test file is then not read, and 500 training rows stand in for it.
Given a WORK that has its run already, it only scores: so the best of several can then take the test.
An answer is *right* if it ends on the right number. The gain that is left when that number may stand
anywhere in the answer is not one of format.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from tuneloft.grading.intervals import compare
from tuneloft.grading.measures import final_number
from tuneloft.protocol.verdict import AnsweredRow, Comparison, answered_rows

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "gsm8k-qwen.yaml"
TUNING_ROWS = 500
RUN = "gsm8k"
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def tuneloft(*arguments: str) -> Any:
    return json.loads(subprocess.check_output([sys.executable, "-m", "tuneloft", *arguments, "--json"]))


def anywhere(answer: str, reference: str) -> float:
    return max(final_number(part, reference) for part in [answer, *NUMBER.findall(answer)])


def report(rows: list[AnsweredRow]) -> None:
    def measured(title: str, is_right: Any) -> Comparison:
        found = compare(
            "final_number",
            [is_right(row.base.text, row.reference) for row in rows],
            [is_right(row.tuned.text, row.reference) for row in rows],
        )
        interval = "{:+.1%} to {:+.1%}".format(*found.interval) if found.interval else "too few rows"
        gain = found.tuned - found.base
        print(f"{title}: {found.base:.1%} to {found.tuned:.1%}, {gain:+.1%} (95% interval: {interval})")
        return found

    print(f"{len(rows):,} questions, answered greedily.")
    strict, lenient = measured("Right", final_number), measured("The right number anywhere", anywhere)
    if (gain := strict.tuned - strict.base) > 0:
        share = min(1, max(0, 1 - (lenient.tuned - lenient.base) / gain))
        print(f"{share:.0%} of the gain is only format.")
    before, after = (sum(not getattr(row, side).stopped for row in rows) for side in ("base", "tuned"))
    print(f"Cut off at the length limit: {before:,} answers before, and {after:,} after.")


def train(model: str, rows: Path, changes: list[str], work: Path) -> None:
    recipe = yaml.safe_load(EXAMPLE.read_text())
    recipe |= {"model": model, "dataset": str(rows), "dataset_config": None, "holdout": 0, "name": RUN}
    recipe |= {key: yaml.safe_load(value) for key, value in (one.split("=", 1) for one in changes)}
    (work / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run = tuneloft("train", str(work / "recipe.yaml"))
    print(*(note["text"] for note in run["notes"]), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("work", type=lambda name: Path(name).resolve(), help="a folder for the run")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the recipe")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    work, rows, test = arguments.work, arguments.train.resolve(), arguments.test.resolve()
    work.mkdir(parents=True, exist_ok=True)
    os.environ.update(TUNELOFT_HOME=str(work / "home"), TUNELOFT_JOBS=str(work / "jobs"))
    if arguments.tune:
        lines = rows.read_bytes().splitlines()
        random.Random(0).shuffle(lines)
        rows, test = work / "train.jsonl", work / "tuning.jsonl"
        rows.write_bytes(b"\n".join(lines[TUNING_ROWS:]))
        test.write_bytes(b"\n".join(lines[:TUNING_ROWS]))
    if not (work / "jobs").exists():
        train(arguments.model, rows, arguments.set, work)
    verdict = tuneloft("eval", RUN, "--dataset", str(test))
    report(answered_rows(work / "jobs" / verdict["id"], limit=verdict["answered"]))


if __name__ == "__main__":
    main()
