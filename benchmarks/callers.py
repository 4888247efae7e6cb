"""How much longer many callers of /v1 wait than one, through a real studio and the official client.

    python benchmarks/callers.py [MODEL] [--callers 16] [--tokens 64]

Each caller has a prompt of its own, and the stop tokens are ruled out, so that all write as much.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing import get_context
from os import environ
from secrets import token_hex
from statistics import median

import openai
from transformers import GenerationConfig

ROUNDS = 3


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str


@cache
def client_of(endpoint: Endpoint) -> openai.OpenAI:
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=endpoint.url, api_key=endpoint.token, http_client=direct)


def ask(endpoint: Endpoint, model: str, stops: list[int], tokens: int, number: int) -> None:
    stream = client_of(endpoint).chat.completions.create(
        model=f"base:{model}",
        messages=[{"role": "user", "content": f"Write a story about {number + 2} lighthouse keepers."}],
        max_tokens=tokens,
        seed=number,
        logit_bias={str(stop): -100 for stop in stops},
        stream=True,
        stream_options={"include_usage": True},
    )
    *_, last = stream
    assert last.usage and last.usage.completion_tokens == tokens


def measure(endpoint: Endpoint, model: str, callers: int, tokens: int) -> None:
    own = GenerationConfig.from_pretrained(model).eos_token_id
    asking = partial(ask, endpoint, model, own if isinstance(own, list) else [own], tokens)
    # Each has its own process, or they would wait for each other to read their streams.
    client_of.cache_clear()
    with get_context("fork").Pool(callers) as pool:

        def seconds_for(count: int) -> float:
            started = time.perf_counter()
            pool.map(asking, range(count), chunksize=1)
            return time.perf_counter() - started

        for count in (1, callers):
            seconds_for(count)
        # In turns, so that another program's load falls on both alike.
        rounds = [(seconds_for(1), seconds_for(callers)) for _ in range(ROUNDS)]
    for alone, together in rounds:
        print(f"1 caller {alone:.2f} s, {callers} callers {together:.2f} s: {together / alone:.1f}x")
    print(f"Median: {median(together / alone for alone, together in rounds):.1f}x, for {tokens} tokens each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--callers", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    options, token = parser.parse_args(), token_hex(24)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoint = Endpoint(f"http://127.0.0.1:{port}/v1", token)
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "tuneloft", "serve", "--no-browser", "--port", str(port)]
        settings = {"TUNELOFT_HOME": home, "TUNELOFT_JOBS": f"{home}/jobs", "TUNELOFT_TOKEN": token}
        with subprocess.Popen(command, env=environ | settings, stdout=subprocess.DEVNULL) as studio:
            try:
                while studio.poll() is None:
                    with suppress(openai.APIConnectionError):
                        client_of(endpoint).models.list()
                        break
                measure(endpoint, options.model, options.callers, options.tokens)
            finally:
                studio.terminate()


if __name__ == "__main__":
    main()
