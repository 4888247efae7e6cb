"""vLLM needs a GPU, so TRL's real code for it runs against a stand-in."""

import os
import signal
import sys
from concurrent.futures.process import BrokenProcessPool
from types import SimpleNamespace

import httpx
import psutil
import pytest
import stand_in_vllm
from worker_jobs import ON_GPU, Job, in_process

from tuneloft.errors import TuneloftError

SERVER = [sys.executable, stand_in_vllm.__file__]
GRPO = {"rewards": ["length"], "num_generations": 4, "batch_size": 4, "max_completion_length": 4}
pytestmark = pytest.mark.skipif(ON_GPU, reason="the stand-in is for a CPU")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_vllm_samples_from_the_weights_of_each_step(tmp_path, tiny_model, method):
    job = Job(
        tmp_path, tiny_model, **GRPO, method=method, sampler="vllm", temperature=0.7, max_steps=3, holdout=0
    )

    job.train(stand_in_vllm.install)

    assert min(job.curve("grad_norm")) > 0
    assert max(job.curve("gap")) < 1e-3


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_server_is_sent_every_parameter_as_merging_would_give_it(kind):
    sent, merged, changed = in_process(_sent_to, kind)

    assert sent.keys() == merged.keys()
    assert all(abs(sent[name] - merged[name]).max() < 1e-6 for name in merged)
    assert changed == {name for name in merged if name.endswith(("q_proj.weight", "experts.down_proj"))}


def test_vllm_is_refused_where_it_cannot_run(tmp_path, tiny_model):
    assert "vLLM needs a GPU" in Job(tmp_path, tiny_model, **GRPO, sampler="vllm").train().ending


def test_the_server_is_started_on_loopback_and_the_last_card_awaited_and_stopped():
    about = in_process(_visit, SERVER)

    assert about["host"] == "127.0.0.1"
    assert about["environment"]["CUDA_VISIBLE_DEVICES"] == "GPU-b"
    assert about["environment"]["VLLM_SERVER_DEV_MODE"] == "1"
    assert "RANK" not in about["environment"]
    assert not psutil.pid_exists(about["pid"])


def test_a_server_that_fails_to_start_is_reported():
    with pytest.raises(TuneloftError, match="ended with status 3"):
        in_process(_visit, [*SERVER, "--fail"])


def test_the_server_ends_with_a_killed_worker(tmp_path):
    with pytest.raises(BrokenProcessPool):
        in_process(_visit, SERVER, tmp_path / "pid")

    pid = int((tmp_path / "pid").read_text())
    _, alive = psutil.wait_procs([psutil.Process(pid)] if psutil.pid_exists(pid) else [], timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_the_server_s_command_is_trl_s():
    command = " ".join(in_process(_command))

    assert "serve /models/qwen --host 127.0.0.1" in command
    assert "--max-model-len 300" in command
    assert "--weight-transfer-config" in command


def _sent_to(kind):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    from tuneloft.worker.generate.sampler import vllm_sampler

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, **experts))
    stacks = ["experts.down_proj"] if kind == "qwen3_moe" else None
    lora = LoraConfig(target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    model, sent = get_peft_model(base, lora), {}
    for sampler in ("vllm_server", "vllm"):
        vllm, execution = SimpleNamespace(), SimpleNamespace(sampler=sampler, precision="fp32")
        vllm_sampler(
            vllm, SimpleNamespace(prepared=SimpleNamespace(plan=SimpleNamespace(execution=execution))), model
        )
        sent[sampler] = {name: weight.numpy().copy() for name, weight in vllm._iter_named_params()}
    with torch.no_grad():
        merged = {name: weight.numpy() for name, weight in model.merge_and_unload().named_parameters()}
    return sent["vllm_server"], merged, set(sent["vllm"])


def _visit(command, die_after_writing=None):
    from tuneloft.worker.generate.sampler import serve

    os.environ.update(CUDA_VISIBLE_DEVICES="GPU-a,GPU-b", RANK="0")
    with serve(command) as url:
        about = httpx.get(url, trust_env=False).raise_for_status().json()
        if die_after_writing:
            die_after_writing.write_text(str(about["pid"]))
            os.kill(os.getpid(), signal.SIGKILL)
        return about


def _command():
    from tuneloft.worker.generate.sampler import server_command

    return server_command("/models/qwen", 300, trust_remote_code=False)
