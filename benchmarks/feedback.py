"""KTO and suspect rows on SmolLM2-135M-Instruct and six banking77 intents, on a CPU.

python benchmarks/feedback.py banking77/train.csv WORK
"""

import argparse
import csv
import json
import os
import random
from pathlib import Path
from typing import Any

from banking import INTENTS, RECIPE, Rows, tuneloft

SWAPPED_SHARE = 0.05


def train(name: str, rows: list[dict[str, Any]], **settings: Any) -> Any:
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {**RECIPE, "name": name, "dataset": f"{name}.jsonl", "sample_answers": 0, **settings}
    Path(f"{name}.yaml").write_text(json.dumps(recipe))
    return tuneloft("train", f"{name}.yaml")


def mislabelled(row: dict[str, str], chance: random.Random) -> dict[str, str]:
    return row | {"category": chance.choice(sorted(INTENTS - {row["category"]}))}


def kto(rows: Rows, seed: int) -> None:
    """Each question appears once: with its intent and a thumbs-up, or with another and a thumbs-down."""
    chance = random.Random(seed)
    marked = [
        row | {"label": True} if place % 2 else mislabelled(row, chance) | {"label": False}
        for place, row in enumerate(rows[:400])
    ]
    run = train(f"kto-{seed}", marked, task="kto", holdout=0.2, epochs=1, verdict_answers=0, suspect_rows=0)
    verdict = run["verdict"]
    print(
        f"KTO: {verdict['sentence']}", *verdict["comparisons"], *verdict["warnings"], sep="\n  ", flush=True
    )


def suspects(rows: Rows, seed: int) -> None:
    """With nothing held out, so that every row is trained on. All are scored, however busy the machine is."""
    chance = random.Random(seed)
    swapped = set(chance.sample(range(1, len(rows) + 1), round(SWAPPED_SHARE * len(rows))))
    noisy = [mislabelled(row, chance) if n in swapped else row for n, row in enumerate(rows, 1)]
    run = train(f"suspects-{seed}", noisy, holdout=0, suspect_rows=len(rows))
    found = tuneloft("suspects", run["id"])
    listed = [one["row"] for one in found["unlikely"]][: found["scored"] // 10]
    flagged = {one["row"] for one in found["unlikely"] if one["stands_out"]}
    print(
        f"Suspects: {len(rows)} rows, {run['step']} steps. {found['coverage']} ({found['seconds']:.0f} s)",
        f"{len(swapped.intersection(listed))} of {len(swapped)} swapped rows are in the top {len(listed)}",
        f"{len(swapped & flagged)} of the {len(flagged)} rows that stand out are swapped",
        sep="\n  ",
        flush=True,
    )


def main() -> None:
    measurements = {"suspects": suspects, "kto": kto}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", choices=measurements)
    parser.add_argument("--seed", type=int, default=0, help="Of the rows' order and of the wrong labels.")
    arguments = parser.parse_args()
    with arguments.banking77.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in INTENTS]
    random.Random(arguments.seed).shuffle(rows)
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    os.environ.setdefault("TUNELOFT_HOME", str(Path("home").resolve()))
    for name in [arguments.only] if arguments.only else measurements:
        measurements[name](rows, arguments.seed)


if __name__ == "__main__":
    main()
