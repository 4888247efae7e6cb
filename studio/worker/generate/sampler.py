"""Who writes a GRPO step's answers: the model in training, or vLLM, here or on a GPU of its own."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx
import torch

from ...errors import TuneloftError
from ...planning.costs import SAMPLING_TOKENS
from ..distributed import ranks
from ..model.memory import out_of_memory_means, retry_with_less
from ..model.precision import DTYPES
from ..reporting import announce, inform
from .generator import Generator, requests_for
from .requests import Sampling

if TYPE_CHECKING:
    from ..train.trainer import TrainingInputs

# From prompts and a seed to the answers' ids, and the log-probabilities with which they were drawn.
Sampler = Callable[[list[list[int]], int], tuple[list[list[int]], list[list[float]]]]
START_SECONDS, STOP_SECONDS = 1200, 20
# vLLM would take itself for one of the run's ranks.
TORCHRUN_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_")
PR_SET_PDEATHSIG = 1


def builtin_sampler(
    inputs: "TrainingInputs", model: Any, stop_ids: Collection[int], resources: ExitStack | None = None
) -> Sampler:
    """As many answers at a time as fit. Its graphs and its cache last until `resources` is closed."""
    recipe, say = inputs.recipe, partial(inform, inputs.folder)
    dtype = DTYPES[inputs.prepared.plan.execution.precision]
    generator = Generator(model, dtype, stop_ids, say)
    longest = int(inputs.steps.lengths.max())
    most_rows = max(1, min(SAMPLING_TOKENS // longest, inputs.steps.batch_size // ranks.count()))
    scheduler = generator.scheduler(most_rows, longest, keeps_cache=True)
    if resources:
        resources.callback(lambda: scheduler.close())

    def sample(prompts: list[list[int]], seed: int) -> tuple[list[list[int]], list[list[float]]]:
        requests = requests_for(
            prompts, recipe.max_completion_length, Sampling(recipe.temperature, seed=seed)
        )

        def write() -> tuple[list[list[int]], list[list[float]]]:
            scheduler.refresh()
            answers = scheduler.answers(requests)
            return [answer.ids for answer in answers], [answer.sampled_logprobs for answer in answers]

        def halve() -> bool:
            nonlocal most_rows, scheduler
            if most_rows := most_rows // 2:
                say(f"Out of memory: going on with {most_rows} answers at a time.")
                scheduler = generator.scheduler(most_rows, longest)
            return most_rows > 0

        with out_of_memory_means(
            "Out of memory while writing one answer. Clone the run with a lower max_completion_length or "
            "token_budget, or with QLoRA."
        ):
            return retry_with_less(write, halve)

    return sample


def vllm_arguments(
    inputs: "TrainingInputs", stop_ids: Collection[int], processes: ExitStack
) -> dict[str, Any]:
    """For GRPOConfig. A server is started here, and stopped with `processes`."""
    plan = inputs.prepared.plan
    if plan.execution.sampler == "builtin":
        return {}
    longest = int(inputs.steps.lengths.max())
    shared = {"use_vllm": True, "generation_kwargs": {"stop_token_ids": sorted(stop_ids)}}
    if plan.execution.sampler == "vllm":
        return {
            **shared,
            "vllm_mode": "colocate",
            "vllm_max_model_length": longest,
            "vllm_gpu_memory_utilization": plan.execution.memory["Sampling"] / plan.device.total_bytes,
            "trust_remote_code": inputs.recipe.trust_remote_code,
        }
    announce(inputs.folder, "Starting vLLM")
    command = server_command(str(inputs.prepared.model.path), longest, inputs.recipe.trust_remote_code)
    url = processes.enter_context(serve(command)) if ranks.is_first() else None
    return {
        **shared,
        "vllm_mode": "server",
        "vllm_server_base_url": ranks.gather(url)[0],
        "vllm_group_port": _free_port(),
    }


def vllm_sampler(vllm: Any, inputs: "TrainingInputs", model: Any) -> Sampler:
    """`vllm` is TRL's `VLLMGeneration`. The trainer has it fetch the weights before each sample."""
    execution = inputs.prepared.plan.execution
    # A server builds each layer that it is sent any part of anew, from uninitialised memory, and its
    # layers join several of ours. So it is sent everything.
    whole = execution.sampler == "vllm_server"
    # TRL's own way merges the adapter and takes it out again, which rounds the base a little more each step.
    vllm._iter_named_params = lambda: merged_weights(model, DTYPES[execution.precision], whole)

    def sample(prompts: list[list[int]], _: int) -> tuple[list[list[int]], list[list[float]]]:
        _, answers, scores, _ = vllm.generate(prompts, None, inputs.recipe.num_generations)
        return [list(ids) for ids in answers], [[token[0] for token in answer] for answer in scores]

    return sample


@torch.no_grad()
def merged_weights(model: Any, dtype: torch.dtype, whole: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights that training changes, or if `whole` all of them, under the base model's names."""
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    # An adapter on a stack of experts names its weight; any other's is its layer's.
    adapters = {
        getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight")): module
        for module in base.modules()
        if hasattr(module, "lora_A")
    }
    for path, weight in base.named_parameters():
        name = path.replace(".base_layer", "")
        if weight in adapters:
            yield name, (weight + adapters[weight].get_delta_weight("default")).to(dtype)
        elif ".lora_" not in name and (whole or weight.requires_grad):
            yield name, weight.data.to(dtype)


@contextmanager
def serve(command: list[str]) -> Iterator[str]:
    """Runs the server on loopback, on the job's last card, and gives its address once it answers."""
    port = _free_port()
    environment = {name: x for name, x in os.environ.items() if not name.startswith(TORCHRUN_VARIABLES)}
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    card = visible.rpartition(",")[2] if visible else str(torch.cuda.device_count() - 1)
    libc = ctypes.CDLL(None)
    server = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        env={**environment, "CUDA_VISIBLE_DEVICES": card, "VLLM_SERVER_DEV_MODE": "1"},
        # If this process is killed, the server must not keep its card.
        preexec_fn=lambda: libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    try:
        yield _once_healthy(server, f"http://127.0.0.1:{port}")
    finally:
        server.terminate()
        try:
            server.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _once_healthy(server: "subprocess.Popen[bytes]", url: str) -> str:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            httpx.get(f"{url}/health", trust_env=False).raise_for_status()
        except httpx.HTTPError:
            time.sleep(0.5)
        else:
            return url
    what = "did not answer in time" if server.poll() is None else f"ended with status {server.returncode}"
    raise TuneloftError(
        f"The vLLM server {what}; the log says why. Put that right, or set `sampler: builtin`."
    )


def server_command(model: str, longest: int, trust_remote_code: bool) -> list[str]:
    from trl.scripts.vllm_serve import ScriptArguments, build_command

    arguments = ScriptArguments(
        model=model, host="127.0.0.1", max_model_len=longest, trust_remote_code=trust_remote_code
    )
    command: list[str] = build_command(arguments)
    return command


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
