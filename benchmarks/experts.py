"""Times one layer of experts from a CUDA graph, in real shapes, and compares it with transformers' own.

Each case compiles in a process of its own, all at once; then they take turns on the GPU. All of them
together need about 50 GB, so on a smaller card name one model.
"""

import argparse
import copy
import multiprocessing
import os
from collections.abc import Callable
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from tuneloft.worker.engine.packed.experts import GroupedExperts
from tuneloft.worker.engine.packed.grouped_products import TILES, Tile, TiledProducts
from tuneloft.worker.engine.packed.kernels import Kernels

# What an H100 sustains on large bf16 products.
CEILING = 670e12
TOKENS, DECODED_TOKENS = 3400, 16
# The model type, its class, experts, picks for each token, hidden and inner widths, and its 4-bit format.
MODELS = {
    "Qwen3-30B-A3B": ("qwen3_moe", Qwen3MoeExperts, 128, 8, 2048, 768, "nf4"),
    "gemma-4-26B-A4B": ("gemma4_text", Gemma4TextExperts, 128, 8, 2816, 704, "nf4"),
    "gpt-oss-20b": ("gpt_oss", GptOssExperts, 32, 4, 2880, 2880, "mxfp4"),
}
OTHER_TILES = {
    "16 bits": [Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 4, 3), Tile(128, 128, 32, 8, 5, 128)],
    "16 bits on Hopper": [TILES["16 bits"], Tile(128, 256, 64, 8, 3)],
    "4 bits": [Tile(128, 128, 64, 4, 3), Tile(256, 128, 64, 8, 3), Tile(128, 256, 64, 8, 3)],
    "narrow": [Tile(32, 32, 128, 4, 3), Tile(64, 32, 128, 4, 3)],
    "outer": [Tile(64, 128, 128, 8, 3), Tile(32, 256, 256, 8, 4)],
    "decoding": [Tile(16, 32, 256, 4, 3), Tile(16, 128, 128, 8, 3)],
}


def grouped_mm(self: Any, x: Tensor, stack: Tensor, bias: Tensor | None = None, plus: None = None) -> Tensor:
    """torch's own product in place of ours, with the two passes that sort its rows and put them back."""
    rows = x[self._order // (len(self._order) // len(x))]
    y = torch._grouped_mm(rows, stack.mT, self._bounds[1:])
    if bias is not None:
        y += bias.repeat_interleave(self._bounds.diff(), dim=0, output_size=len(y))
    return y[self._order.argsort()]


def stored_weight(shape: torch.Size, storage: str) -> Any:
    if storage == "mxfp4":
        groups = (shape[0], shape[2], shape[1] // 32)
        weight: Any = torch.nn.Parameter(torch.randint(256, (*groups, 16), dtype=torch.uint8), False)
        weight.mxfp4_scales, weight.mxfp4_transposed = (
            torch.randint(118, 121, groups, dtype=torch.uint8),
            True,
        )
        return weight
    values = torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02)
    if storage == "bf16":
        return torch.nn.Parameter(values, False)
    codes, state = quantize_4bit(values, quant_type="nf4", compress_statistics=True)
    weight = torch.nn.Parameter(codes, False)
    weight.quant_state = state
    return weight


def widened(weight: Any) -> Tensor:
    if hasattr(weight, "quant_state"):
        weight = dequantize_4bit(weight.data, weight.quant_state)
    elif hasattr(weight, "mxfp4_scales"):
        weight = convert_moe_packed_tensors(weight.data, weight.mxfp4_scales)
    return torch.nn.Parameter(weight.float(), False)


class Layer:
    def __init__(self, model: str, storage: str, rank: int) -> None:
        model_type, kind, experts, picks, hidden, inner, _ = MODELS[model]
        config = AutoConfig.for_model(model_type)
        config.hidden_size, config.intermediate_size, config.moe_intermediate_size = hidden, inner, inner
        config.num_experts = config.num_local_experts = experts
        config._experts_implementation = "eager"
        with torch.device("meta"):
            outline = kind(config)
        self._base = copy.deepcopy(outline)
        self._loaded = torch.nn.ModuleDict({"experts": self._base})
        if rank:
            targets = ["experts.gate_up_proj", "experts.down_proj"]
            inject_adapter_in_model(
                LoraConfig(r=rank, target_modules=[], target_parameters=targets), self._loaded
            )
        for name, weight in outline.named_parameters():
            setattr(self._base, name, stored_weight(weight.shape, storage if weight.ndim == 3 else "bf16"))
        for module in self._loaded.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight = torch.nn.Parameter(torch.randn(module.weight.shape) * 0.02)
        self._ours = GroupedExperts(outline, self._loaded.experts, torch.bfloat16, Kernels(True))
        self._x, self._dy = torch.randn(2, TOKENS, hidden, dtype=torch.bfloat16)
        self._weights, self._index = torch.randn(TOKENS, experts).softmax(1).topk(picks)
        self.flops = 4 * TOKENS * picks * 3 * hidden * inner

    def train(self, reference: bool = False) -> list[Tensor]:
        x = (self._x.float() if reference else self._x).detach().requires_grad_()
        weights = self._weights.detach().requires_grad_()
        y = (self._loaded.experts if reference else self._ours)(x, self._index, weights)
        adapters = [weight for weight in self._loaded.parameters() if weight.requires_grad]
        return [y.detach(), *torch.autograd.grad(y, [x, weights, *adapters], self._dy.to(y.dtype))]

    def decode(self) -> list[Tensor]:
        with torch.no_grad():
            return [self._ours(*(x[:DECODED_TOKENS] for x in (self._x, self._index, self._weights)))]

    def expected(self) -> list[Tensor]:
        wide = {name: widened(weight) for name, weight in self._base.named_parameters()}
        with patch.dict(self._base._parameters, wide):
            return self.train(reference=True)


def time_and_error(work: Callable[[], list[Tensor]], expected: list[Tensor]) -> tuple[float, float]:
    """Seconds for one replay, and the largest relative error among its output and gradients."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(20):
        graph.replay()
    end.record()
    end.synchronize()
    errors = [(a - b[: len(a)]).norm() / b[: len(a)].norm() for a, b in zip(found, expected, strict=False)]
    return start.elapsed_time(end) / 20_000, float(torch.stack(errors).max())


def variants(layer: Layer, storage: str, rank: int, tiles: bool) -> list[tuple[str, Any, Any]]:
    """Each is a name, the work, and the patch to do it under."""
    found: list[tuple[str, Any, Any]] = [
        ("training", layer.train, patch.dict(TILES)),
        (f"decoding {DECODED_TOKENS} tokens", layer.decode, patch.dict(TILES)),
    ]
    if not tiles:
        return found
    of_the_base = ["16 bits", "16 bits on Hopper"] if storage == "bf16" else ["4 bits"]
    for kind in ["narrow", "outer"] if rank else [*of_the_base, "decoding"]:
        work = layer.decode if kind == "decoding" else layer.train
        found += [
            (f"{kind}: {tuple(tile)}", work, patch.dict(TILES, {kind: tile})) for tile in OTHER_TILES[kind]
        ]
    if storage == "bf16" and not rank and torch.cuda.get_device_capability()[0] == 9:
        found.append(("torch._grouped_mm", layer.train, patch.object(TiledProducts, "multiply", grouped_mm)))
    return found


def measure(model: str, storage: str, rank: int, tiles: bool, compiled: Any, turn: Any) -> None:
    try:
        torch.manual_seed(0)
        with torch.device("cuda"):
            layer = Layer(model, storage, rank)
        for _, work, setting in variants(layer, storage, rank, tiles):
            with setting:
                work()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        # A case that fails must not keep the others waiting.
        compiled.wait()
    with turn:
        expected = layer.expected()
        for name, work, setting in variants(layer, storage, rank, tiles):
            with setting:
                seconds, error = time_and_error(work, expected)
            share = f", {layer.flops / seconds / CEILING:.0%} of the ceiling" if work == layer.train else ""
            case = f"{model}, {storage}, rank {rank}, {name}"
            print(f"{case:<72}{seconds * 1000:6.3f} ms, error {error:.2%}{share}", flush=True)
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[0, 16], help="of adapters; 0 is none")
    parser.add_argument("--tiles", action="store_true", help="also time other tiles, and torch._grouped_mm")
    options = parser.parse_args()
    cases = [
        (model, storage, rank)
        for model in options.models
        for storage, rank in product(("bf16", MODELS[model][-1]), options.ranks)
    ]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    shared = (options.tiles, context.Barrier(len(cases), timeout=240), context.Lock())
    processes = [context.Process(target=measure, args=(*case, *shared)) for case in cases]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
