"""A teacher labels banking77 questions, SmolLM2-135M learns from it, and both are scored on the true labels.

    python benchmarks/distillation.py banking77/train.csv WORK

Ollama serves the teacher, which llama.cpp converts, so the PATH needs both (see docs/exports.md).
"""

import argparse
import csv
import json
import os
import subprocess
import time
from pathlib import Path

from banking import INTENTS, RECIPE, Rows, serving, split, tuneloft

from tuneloft.models.snapshots import download_weights, find_model

# The examples are model-written, and are not from banking77.
SYSTEM = """You sort a bank's customer messages by intent. Examples:

When will the card that I ordered come? {"intent": "card_arrival"}
I want a new PIN. {"intent": "change_pin"}
What rate do you use to convert currencies? {"intent": "exchange_rate"}
Somebody took my wallet with the card in it. {"intent": "lost_or_stolen_card"}
Please close my account. {"intent": "terminate_account"}
Adding money to my account did not work. {"intent": "top_up_failed"}"""
SCHEMA = {
    "type": "object",
    "properties": {"intent": {"enum": sorted(INTENTS)}},
    "required": ["intent"],
    "additionalProperties": False,
}


def write_rows(name: str, rows: list[dict[str, str]]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def label(name: str, rows: Rows, teacher: dict[str, str]) -> None:
    """The teacher is given the questions alone. One that it leaves out counts as wrong."""
    write_rows(f"{name}-questions.jsonl", [{"prompt": row["text"]} for row in rows])
    spec = {"source": f"{name}-questions.jsonl", "make": "answers", "teacher": teacher, "system": SYSTEM}
    spec |= {"json_schema": SCHEMA, "temperature": 0, "max_tokens": 32, "concurrency": 4}
    Path(f"{name}.yaml").write_text(json.dumps(spec))
    started = time.monotonic()
    report = tuneloft("data", "generate", f"{name}.yaml", "--out", f"{name}.jsonl")["report"]
    right = 0
    for made in map(json.loads, Path(f"{name}.jsonl").read_text().splitlines()):
        intent = json.loads(made["messages"][-1]["content"])["intent"]
        right += intent == rows[made["source_row"] - 1]["category"]
    dropped = {one["cause"]: one["count"] for one in report["dropped"]}
    seconds = time.monotonic() - started
    print(
        f"Teacher, {name}: {right} of {len(rows)} right, in {seconds:.0f} s. Dropped: {dropped}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", type=lambda name: Path(name).resolve())
    parser.add_argument("work", type=lambda name: Path(name).resolve(), help="a new folder")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True)
    os.chdir(arguments.work)
    os.environ.setdefault("TUNELOFT_HOME", str(arguments.work / "home"))
    os.environ.update(TUNELOFT_TOKEN=os.urandom(16).hex(), OLLAMA_NO_CLOUD="1")
    unseen = split(arguments.csv)
    with Path("train.csv").open(encoding="utf-8", newline="") as file:
        training = list(csv.DictReader(file))

    download_weights(found := find_model(arguments.teacher), lambda *_: None)
    convert = ["convert_hf_to_gguf.py", found.snapshot.path, "--outtype", "q8_0", "--outfile", "teacher.gguf"]
    subprocess.run(convert, check=True, capture_output=True)
    threads = os.environ.get("OMP_NUM_THREADS", 0)
    Path("Modelfile").write_text(f"FROM ./teacher.gguf\nPARAMETER num_thread {threads}\n")
    with serving("env", f"HOME={arguments.work}", "ollama", "serve") as client:
        subprocess.run(["ollama", "create", "teacher"], check=True, capture_output=True)
        teacher = {"url": str(client.base_url), "model": "teacher"}
        label("training", training, teacher)
        label("unseen", unseen, teacher)

    recipe = {"name": "student", "model": RECIPE["model"], "dataset": "training.jsonl", "holdout": 0}
    Path("student.yaml").write_text(json.dumps(recipe))
    run = tuneloft("train", "student.yaml")
    print(f"Student: {run['total_steps']} steps. Findings: {run['audit']['findings']}", flush=True)
    truth = [{"prompt": row["text"], "answer": json.dumps({"intent": row["category"]})} for row in unseen]
    write_rows("truth.jsonl", truth)
    verdict = tuneloft("eval", "student", "--dataset", "truth.jsonl")
    for side, title in (("base", "Before training"), ("tuned", "Student")):
        print(f"{title}, unseen: {verdict[side]['json_match']:.1%} of {verdict['answered']} right.")


if __name__ == "__main__":
    main()
