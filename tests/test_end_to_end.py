"""The command line with real workers: train, Ctrl-C, resume, export. Then the run answers OpenAI's client."""

import json
import signal
import subprocess

import openai
import pytest
import yaml
from studio_process import TUNELOFT, StudioProcess, environment_for, wait_until

from tuneloft.service import runs

STEPS = 60


@pytest.mark.slow
def test_a_run_is_interrupted_resumed_and_exported(store, tiny_model, rows_file, tmp_path):
    settings = {"name": "real", "max_steps": STEPS, "batch_size": 4, "holdout": 0.1, "learning_rate": 0.01}
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump({"model": str(tiny_model), "dataset": rows_file.name, **settings}))
    environment = environment_for(store.home.root, TUNELOFT_WAITING_WORKERS="1")

    def tuneloft(*arguments):
        done = subprocess.run(
            [*TUNELOFT, *arguments, "--json"], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with subprocess.Popen([*TUNELOFT, "train", recipe], env=environment, stderr=subprocess.PIPE) as train:
        wait_until(lambda: train.poll() is not None or any(run.step for run in runs.list_runs(store)), 300)
        train.send_signal(signal.SIGINT)
        said = train.communicate()[1].decode()
    stopped = runs.run_history(store, "real")
    assert (train.returncode, stopped.run.status) == (1, "stopped"), said
    assert 0 < stopped.run.step < STEPS

    run = tuneloft("resume", "real")
    assert [row["step"] for row in run["metrics"]] == list(range(1, STEPS + 1))
    assert run["metrics"][: stopped.run.step] == stopped.metrics
    assert run["evaluations"][-1]["loss"] < run["evaluations"][0]["loss"]

    assert tuneloft("export", "real", "--format", "adapter", "--out", tmp_path / "out")["verified"]
    assert (tmp_path / "out" / "adapter_model.safetensors").is_file()

    with StudioProcess(store.home.root) as studio:
        direct = openai.DefaultHttpxClient(trust_env=False)
        create = openai.OpenAI(
            base_url=f"{studio.url}/v1", api_key=studio.token, http_client=direct
        ).chat.completions.create
        asked = {
            "messages": [{"role": "user", "content": "What is 3 doubled?"}],
            "max_tokens": 8,
            "temperature": 0,
        }
        tuned, base = (create(model=name, **asked).choices[0] for name in ("real", "real:base"))
        streamed = "".join(
            chunk.choices[0].delta.content or "" for chunk in create(model="real", stream=True, **asked)
        )
    assert streamed == tuned.message.content != base.message.content
    assert base.finish_reason == "length"
