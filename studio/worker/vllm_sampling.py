"""GRPO's answers from vLLM, through TRL: in this process, or from a server on a GPU of its own."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import httpx
import torch

from ..errors import TuneloftError
from . import ranks
from .engine import DTYPES
from .reporting import announce
from .sampling import Sampler

if TYPE_CHECKING:
    from .trainers.stepwise import Course

START_SECONDS, STOP_SECONDS = 1200, 20
# vLLM would take itself for one of the run's ranks.
TORCHRUN_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_")
PR_SET_PDEATHSIG = 1


def vllm_arguments(course: "Course", stop_ids: Collection[int], processes: ExitStack) -> dict[str, Any]:
    """For GRPOConfig. A server is started here, and stopped with `processes`."""
    plan = course.prepared.plan
    if plan.execution.sampler == "builtin":
        return {}
    longest = int(course.steps.lengths.max())
    shared = {"use_vllm": True, "generation_kwargs": {"stop_token_ids": sorted(stop_ids)}}
    if plan.execution.sampler == "vllm":
        return {
            **shared,
            "vllm_mode": "colocate",
            "vllm_max_model_length": longest,
            "vllm_gpu_memory_utilization": plan.execution.memory["Sampling"] / plan.device.total_bytes,
            "trust_remote_code": course.recipe.trust_remote_code,
        }
    announce(course.folder, "Starting vLLM")
    command = server_command(str(course.prepared.model.path), longest, course.recipe.trust_remote_code)
    url = processes.enter_context(serve(command)) if ranks.is_first() else None
    return {
        **shared,
        "vllm_mode": "server",
        "vllm_server_base_url": ranks.gather(url)[0],
        "vllm_group_port": _free_port(),
    }


def vllm_sampler(vllm: Any, course: "Course", model: Any) -> Sampler:
    """`vllm` is TRL's `VLLMGeneration`. The trainer has it fetch the weights before each sample."""
    # TRL's own way merges the adapter and takes it out again, which rounds the base a little more each step.
    vllm._iter_named_params = lambda: merged_weights(model, DTYPES[course.prepared.plan.execution.precision])

    def sample(prompts: list[list[int]], _: int) -> tuple[list[list[int]], list[list[float]]]:
        _, answers, scores, _ = vllm.generate(prompts, None, course.recipe.num_generations)
        return [list(ids) for ids in answers], [[token[0] for token in answer] for answer in scores]

    return sample


@torch.no_grad()
def merged_weights(model: Any, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights that training changes, under the base model's names."""
    if not hasattr(model, "peft_config"):
        yield from ((name, w.data.to(dtype)) for name, w in model.named_parameters() if w.requires_grad)
        return
    for name, module in model.get_base_model().named_modules():
        if hasattr(module, "lora_A"):
            yield f"{name}.weight", (module.base_layer.weight + module.get_delta_weight("default")).to(dtype)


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
