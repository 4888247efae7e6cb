"""Teach SmolLM2 six banking77 intents, and ask it unseen questions everywhere that a user would.

    python benchmarks/banking.py banking77/train.csv WORK

The PATH needs `ollama` and llama.cpp, each from an environment of its own (see docs/exports.md).
"""

import argparse
import csv
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from openai import OpenAI

INTENTS = {
    "card_arrival",
    "change_pin",
    "exchange_rate",
    "lost_or_stolen_card",
    "terminate_account",
    "top_up_failed",
}
RECIPE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dataset": "train.csv",
    "prompt": "{text}",
    "answer": "{category}",
}
TUNELOFT = [sys.executable, "-m", "tuneloft"]
Rows = list[dict[str, str]]


def split(source: Path) -> Rows:
    """Writes train.csv and unseen.csv, and gives the rows of the second."""
    with source.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in INTENTS]
    random.Random(0).shuffle(rows)
    for name, part in (("train.csv", rows[:320]), ("unseen.csv", rows[320:520])):
        with Path(name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["text", "category"])
            writer.writeheader()
            writer.writerows(part)
    return rows[320:520]


def tuneloft(*arguments: str) -> Any:
    return json.loads(subprocess.check_output([*TUNELOFT, *arguments, "--json"]))


def train(name: str, **settings: object) -> None:
    Path(f"{name}.yaml").write_text(json.dumps({**RECIPE, "name": name, **settings}))
    run = tuneloft("train", f"{name}.yaml")
    print(f"{name}: {run['verdict']['sentence']} {run['engine']['reason']}", flush=True)


@contextmanager
def serving(*command: str) -> Iterator[OpenAI]:
    """Runs a server on a free loopback port, which PORT in its command stands for."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    os.environ["OLLAMA_HOST"] = address = f"http://127.0.0.1:{port}"
    with Path("servers.log").open("ab") as log:
        process = subprocess.Popen([part.replace("PORT", port) for part in command], stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{address}/v1/models").status_code != 503:
                    break
            time.sleep(0.2)
        yield OpenAI(base_url=f"{address}/v1", api_key=os.environ["TUNELOFT_TOKEN"])
    finally:
        process.terminate()
        process.wait()


def ask(where: str, client: OpenAI, rows: Rows) -> None:
    right = stopped = 0
    for row in rows:
        messages: Any = [{"role": "user", "content": row["text"]}]
        [choice] = client.chat.completions.create(
            model="banking", messages=messages, temperature=0, max_tokens=16
        ).choices
        right += choice.message.content == row["category"]
        stopped += choice.finish_reason == "stop"
    print(f"{where}: {right} of {len(rows)} exact, and {stopped} stopped by themselves.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", type=lambda name: Path(name).resolve())
    parser.add_argument("work", type=lambda name: Path(name).resolve(), help="a new folder")
    parser.add_argument("--model", default=RECIPE["model"])
    parser.add_argument("--score-only", action="store_true", help="stop after `tuneloft eval`")
    arguments = parser.parse_args()
    RECIPE["model"] = arguments.model
    arguments.work.mkdir(parents=True)
    os.chdir(arguments.work)
    os.environ.setdefault("TUNELOFT_HOME", str(arguments.work / "home"))
    os.environ.update(TUNELOFT_TOKEN=os.urandom(16).hex(), OLLAMA_NO_CLOUD="1")
    unseen = split(arguments.csv)

    train("banking")
    print(f"tuneloft eval: {tuneloft('eval', 'banking', '--dataset', 'unseen.csv')['sentence']}", flush=True)
    if arguments.score_only:
        return
    with serving(*TUNELOFT, "serve", "--no-browser", "--port", "PORT") as client:
        ask("The studio", client, unseen)
    train("unlearnt", learning_rate=1e-9, max_steps=10)

    tuneloft("export", "banking", "--format", "gguf", "--out", "gguf")
    with serving("llama-server", "--model", "gguf/model-Q8_0.gguf", "--jinja", "--port", "PORT") as client:
        ask("llama-server, Q8_0", client, unseen)
    with serving("env", f"HOME={arguments.work}", "ollama", "serve") as client:
        subprocess.run(["ollama", "create", "banking", "-f", "gguf/Modelfile"], check=True)
        ask("Ollama, Q8_0", client, unseen)


if __name__ == "__main__":
    main()
