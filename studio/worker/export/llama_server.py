"""A llama-server of our own, on a socket that only this user can reach."""

import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from ...data.examples.messages import Message
from ...errors import TuneloftError

# A large model on few cores takes minutes to load, and as long to read a prompt.
PATIENCE_SECONDS = 1800
CONTEXT, CONTEXT_WITH_IMAGES = 2048, 8192
# Wider than any model's range of logits.
LIFT = 300
TEMPERATURE = 10
# Token ids, or a text with its images.
Prompt = list[int] | dict[str, Any]


class ServerError(TuneloftError):
    """llama-server did not start, or refused a request."""


class ServerKilled(TuneloftError):
    """The system ended llama-server, which says nothing against the model."""


class LlamaServer:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def tokens(self, text: str, as_prompt: bool) -> list[int]:
        """A prompt gets the BOS token too, if the GGUF asks for one."""
        return list(
            self._post("/tokenize", content=text, add_special=as_prompt, parse_special=True)["tokens"]
        )

    def prompt_for(self, messages: list[Message], **more: Any) -> str:
        return str(self._post("/apply-template", messages=messages, **more)["prompt"])

    def logits(self, ids: list[int], candidates: list[int], stop: int) -> list[float]:
        """The candidates' logits for the next token, all shifted by one unknown amount.

        The server lists only its likeliest tokens, so a bias lifts these above the rest. It also insists on
        writing a token, and fails on half a character, so `stop` is lifted higher still. The temperature
        keeps the others' probabilities from rounding to zero.
        """
        biases = dict.fromkeys(candidates, LIFT) | {stop: 2 * LIFT}
        reply = self._complete(
            ids,
            n_predict=1,
            logit_bias=list(biases.items()),
            samplers=["top_k", "temperature"],
            top_k=len(biases),
            temperature=TEMPERATURE,
            n_probs=len(biases),
            post_sampling_probs=True,
        )
        listed = reply.get("completion_probabilities") or [{"top_probs": []}]
        found = {entry["id"]: entry["prob"] for entry in listed[0]["top_probs"]}
        if not all(found.get(token) for token in candidates):
            raise ServerError("llama-server gave no probability for a token. The weights may hold NaN.")
        return [math.log(found[token]) * TEMPERATURE - biases[token] for token in candidates]

    def stops(self, ids: list[int], within: int, forced: int | None = None) -> bool:
        bias = [] if forced is None else [[forced, LIFT]]
        return bool(
            self._complete(ids, n_predict=within, temperature=0, logit_bias=bias)["stop_type"] == "eos"
        )

    def write(self, ids: Prompt, most: int) -> list[int]:
        return list(self._complete(ids, n_predict=most, temperature=0, return_tokens=True)["tokens"])

    def length_of(self, prompt: Prompt) -> int:
        return int(self._complete(prompt, n_predict=0)["tokens_evaluated"])

    def _complete(self, ids: Prompt, **options: Any) -> Any:
        return self._post("/completion", prompt=ids, cache_prompt=True, seed=0, **options)

    def _post(self, path: str, **body: Any) -> Any:
        try:
            response = self._client.post(path, json=body)
        except httpx.TransportError as error:
            raise ServerError(f"llama-server stopped answering ({type(error).__name__}).") from None
        if response.is_error:
            raise ServerError(f"llama-server refused {path}: {response.text[:300]}")
        return response.json()


@contextmanager
def serving(program: Path, model: Path, log: Path, projector: Path | None = None) -> Iterator[LlamaServer]:
    # The user's own settings for llama-server could swap the template, or the model.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryDirectory() as private, log.open("wb") as output:
        socket, context = str(Path(private, "llama.sock")), CONTEXT_WITH_IMAGES if projector else CONTEXT
        options = ["--host", socket, "--ctx-size", str(context), "--parallel", "1", "--jinja", "--no-webui"]
        options += ["--mmproj", str(projector)] if projector else []
        process = subprocess.Popen(
            [program, "--model", model, *options, *thread_options("--threads")],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
        )
        transport = httpx.HTTPTransport(uds=socket, limits=httpx.Limits(max_keepalive_connections=0))
        try:
            with httpx.Client(
                transport=transport, base_url="http://localhost", timeout=PATIENCE_SECONDS, trust_env=False
            ) as client:
                _wait_until_loaded(process, client, log)
                yield LlamaServer(client)
        except ServerError:
            with suppress(subprocess.TimeoutExpired):
                # Its socket closes a moment before it has gone.
                if process.wait(1) == -signal.SIGKILL:
                    raise ServerKilled(
                        "llama-server was killed as it ran this GGUF, as happens when memory runs out. "
                        "Free some memory and export again, or try it where it will be used."
                    ) from None
            raise
        finally:
            process.kill()
            process.wait()


def thread_options(*flag: str) -> list[str]:
    """llama.cpp ignores the limit that the other libraries keep to."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return [*flag, threads] if threads.isdigit() else []


def _wait_until_loaded(process: subprocess.Popen[bytes], client: httpx.Client, log: Path) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        if time.monotonic() > deadline:
            raise ServerError(f"llama-server had not loaded it after {PATIENCE_SECONDS // 60} minutes.")
        time.sleep(0.05)
    raise ServerError(f"llama-server ended with status {process.returncode}: {complaint(log)}")


def complaint(log: Path) -> str:
    """The line of a failed program's output that is likeliest to name the cause."""
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or ["it printed nothing"]
    if any(line.startswith("Traceback") for line in lines):
        return lines[-1][:300]
    return next((line for line in lines if "error" in line.lower() or "failed" in line), lines[-1])[:300]
