"""SmolLM2 as the teacher, here and behind llama-server; and a run that learns from one and then is one."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from export_tools import llama_cpp_folder, run_job
from loopback_model import LoopbackModel
from studio_process import wait_until
from teaching import Writing, echo, exchanges, prompts
from worker_jobs import Job, in_process

from tuneloft.protocol.manifest import Manifest
from tuneloft.worker.export.model_card import model_card

pytestmark = pytest.mark.slow
CAPITALS = [{"prompt": f"What is the capital of {land}?"} for land in ("France", "Italy")]
CITY = {
    "type": "object",
    "properties": {"capital": {"enum": ["Berlin", "Paris", "Rome"]}},
    "required": ["capital"],
    "additionalProperties": False,
}


def run_here(job, spec, change=None):
    ending = in_process(run_job, job.folder.path, spec, {}, change)
    assert "result" in ending, ending
    return ending["result"]


def test_a_local_smollm2_answers_and_stops(tmp_path, smol):
    job = Writing(tmp_path, [*CAPITALS, {"prompt": "word " * 9000}])

    report = run_here(job, job.spec(str(smol), temperature=0, max_tokens=80, system="Answer in one word."))

    [(_, france), (_, italy)] = exchanges(job.rows)
    assert "Paris" in france and "Rome" in italy and "<|" not in france
    assert [(one["cause"], one["row"]) for one in report["dropped"]] == [("refused", 3)]


def fit_one_prompt_only():
    import torch

    from tuneloft.worker.generate.graph_decoding import GraphDecoder

    read = GraphDecoder.read

    def cramped(self, rows):
        if len(rows) > 1:
            raise torch.OutOfMemoryError
        return read(self, rows)

    GraphDecoder.read = cramped


def test_a_local_smollm2_is_held_to_a_schema_and_makes_do_with_little_memory(tmp_path, smol):
    job = Writing(tmp_path, CAPITALS)

    run_here(job, job.spec(str(smol), temperature=0, max_tokens=20, json_schema=CITY), fit_one_prompt_only)

    assert job.notes == ["The GPU ran out of memory, so the teacher's batch is now 1."]
    assert [answer for _, answer in exchanges(job.rows)] == ['{"capital": "Paris"}', '{"capital": "Rome"}']


def test_llama_server_is_the_teacher_and_gets_its_key(tmp_path, smol, monkeypatch):
    tools, model = llama_cpp_folder(), tmp_path / "smol.gguf"
    convert = [sys.executable, tools / "convert_hf_to_gguf.py", smol, "--outtype", "f16", "--outfile", model]
    subprocess.run(convert, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("TEACHER_API_KEY", "made-up")
    command = [tools / "llama-server", "-m", model, "--jinja", "-t", "1", "-c", "2048", "--port", str(port)]

    def is_ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with subprocess.Popen(command, env=os.environ | {"LLAMA_API_KEY": "made-up"}) as server:
        try:
            wait_until(is_ready)
            server.url = f"http://127.0.0.1:{port}/v1"
            job = Writing(tmp_path, [*CAPITALS, {"prompt": "word " * 9000}])
            job.run(server, temperature=0, max_tokens=40, json_schema=CITY)
        finally:
            server.kill()

    assert [json.loads(answer)["capital"] for _, answer in exchanges(job.rows)] == ["Paris", "Rome"]
    assert (job.dropped, job.report.tokens_are_guessed, job.notes) == ({"refused": 1}, False, [])


def test_a_run_names_its_teacher_in_its_card_and_can_teach_in_turn(tmp_path, tiny_model):
    with LoopbackModel(echo) as server:
        first = Writing(tmp_path, prompts(16)).run(server)

    run = Job(tmp_path / "run", tiny_model, rows=first.rows, max_steps=1).train()

    assert (run.ending, run.prepared.audit.findings) == ("finished", [])
    card = model_card(Manifest.load(run.folder.result), "adapter")
    assert "It was trained on model-written rows. The terms of their teacher may apply:\n\n    big\n" in card

    (tmp_path / "second").mkdir()
    second = Writing(tmp_path / "second", CAPITALS)
    spec = second.spec("a-run", json_schema={"const": "yes"}, max_tokens=20)
    run_here(second, spec.model_copy(update={"weights": run.folder.result}))
    assert [answer for _, answer in exchanges(second.rows)] == ['"yes"'] * 2
