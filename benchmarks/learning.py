"""Shows that DPO and GRPO teach SmolLM2-135M-Instruct on a CPU: `learning.py banking77/train.csv WORK`."""

import argparse
import json
import os
import random
from pathlib import Path
from typing import Any

from banking import INTENTS, RECIPE, split, tuneloft


def train(name: str, rows: list[dict[str, str]], **settings: Any) -> None:
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {"name": name, "model": RECIPE["model"], "dataset": f"{name}.jsonl", **settings}
    Path(f"{name}.yaml").write_text(json.dumps(recipe))
    verdict = tuneloft("train", f"{name}.yaml")["verdict"]
    print(
        f"{name}: {verdict['sentence']}",
        *verdict["comparisons"],
        *verdict["warnings"],
        sep="\n  ",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tasks", nargs="+", default=["dpo", "grpo"])
    arguments = parser.parse_args()
    source = arguments.banking77.resolve()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    os.environ.setdefault("TUNELOFT_HOME", str(Path("home").resolve()))

    if "dpo" in arguments.tasks:
        chance = random.Random(0)
        pairs = [
            {
                "prompt": row["text"],
                "chosen": row["category"],
                "rejected": chance.choice(sorted(INTENTS - {row["category"]})),
            }
            for row in split(source)
        ]
        train("dpo", pairs, holdout=0.3, epochs=2, verdict_answers=0, sample_answers=0)
    if "grpo" in arguments.tasks:
        # The base model rambles on until it is cut off. These pay for a short answer that ends its sentence.
        rewards = ["length", {"name": "regex", "pattern": "[.!?]$"}]
        questions = [{"prompt": row["text"]} for row in split(source)]
        train(
            "grpo",
            questions,
            rewards=rewards,
            max_completion_length=32,
            max_steps=20,
            holdout=0.3,
            verdict_answers=100,
        )


if __name__ == "__main__":
    main()
