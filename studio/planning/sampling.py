"""GRPO: what writes the answers."""

from ..errors import InputError
from ..hardware.device import Device
from ..recipe import Method, Recipe, Sampler
from .shape import ModelShape


def choose_sampler(
    recipe: Recipe, shape: ModelShape, device: Device, method: Method, has_vllm: bool
) -> tuple[Sampler, str]:
    """With the reason. A method that cannot have the recipe's sampler gets the built-in one."""
    obstacle = _obstacle_to_vllm(recipe, device, method, has_vllm)
    if recipe.sampler == "vllm_server" and not obstacle:
        return "vllm_server", "vLLM has a GPU of its own."
    if recipe.sampler != "builtin" and not obstacle:
        return "vllm", "vLLM is installed. It shares the GPU with training."
    how = "replayed from CUDA graphs" if shape.tuned and device.kind != "cpu" else "by the model itself"
    return "builtin", f"Answers are written in batches, {how}. {obstacle or ''}".strip()


def check_sampler(recipe: Recipe, device: Device, method: Method, has_vllm: bool) -> None:
    if recipe.sampler.startswith("vllm") and (why := _obstacle_to_vllm(recipe, device, method, has_vllm)):
        raise InputError(f"{why} Change that, or set `sampler: builtin`.")


def _obstacle_to_vllm(recipe: Recipe, device: Device, method: Method, has_vllm: bool) -> str | None:
    if device.kind == "cpu":
        return "vLLM needs a GPU."
    if not has_vllm:
        return "vLLM, Tuneloft's `vllm` extra, is not installed."
    if method == "qlora":
        return "vLLM cannot take the changing weights of a 4-bit model."
    if recipe.special_tokens:
        return "vLLM cannot take new special tokens."
    if recipe.sampler == "vllm_server" and recipe.cluster:
        return "A vLLM server is only started on this machine, not on a cluster."
    return None
