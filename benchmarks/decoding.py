"""Times the generator on real shapes with random weights, each with a LoRA adapter of rank 16.

    python benchmarks/decoding.py [--parts token mixed one-caller four-bits verdict families] [--tiny]

Each part first prints how far the log-probabilities of sampled tokens are from the model's own forward pass.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from shapes import TINY, config_of
from transformers import AutoConfig, AutoModelForCausalLM

from tuneloft.units import size
from tuneloft.worker.generate.generator import Generator
from tuneloft.worker.generate.requests import GenerationRequest, Sampling
from tuneloft.worker.generate.scheduler import BatchScheduler
from tuneloft.worker.model.four_bits import packed
from tuneloft.worker.model.memory import free_memory
from tuneloft.worker.model.precision import inference

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
PROJECTIONS = r".*\.(q|k|v|o|gate|up|down)_proj"


class Timer:
    def __init__(self, tiny: bool) -> None:
        self._suffix, self._scale = (TINY, 8) if tiny else ("", 1)
        self._loaded: tuple[str, bool] | None = None
        self._generator: Generator

    def token(self) -> None:
        self._load("qwen-1.5b")
        requests = self._requests([256] * 64, prompts=8)
        with closing(self._generator.scheduler(64, keeps_cache=True)) as scheduler:
            first, (seconds, steps) = self._time(scheduler, requests)[0], self._time(scheduler, requests)
        print(
            f"A token for 64 rows: {1000 * median(steps):.2f} ms. All {len(steps)} steps, with reading the "
            f"prompts: {seconds:.2f} s, and {first:.2f} s the first time."
        )

    def mixed(self) -> None:
        self._load("qwen-1.5b")
        lengths = random.Random(0).choices(range(16, 513), k=256)
        for rows in (64, 256):
            with closing(self._generator.scheduler(rows, keeps_cache=True)) as scheduler:
                self._time(scheduler, self._requests(lengths))
                mixed, equal = (self._rate(scheduler, one) for one in (lengths, [sum(lengths) // 256] * 256))
            print(
                f"256 answers, {rows} at a time: {mixed:,.0f} tokens a second at mixed lengths, "
                f"{mixed / equal:.0%} of the {equal:,.0f} at equal ones."
            )

    def one_caller(self, four_bits: bool = False) -> None:
        self._load("llama-8b", four_bits)
        with closing(self._generator.scheduler()) as scheduler:
            for callers in (1, 16):
                first, rate = (self._rate(scheduler, [256] * callers) / callers for _ in range(2))
                print(f"{callers} at once: {rate:.0f} tokens a second each, and {first:.0f} the first time.")

    def four_bits(self) -> None:
        self.one_caller(four_bits=True)

    def verdict(self) -> None:
        self._load("llama-8b")
        tuned = self._requests([600] * 50)
        both = [one for request in tuned for one in (replace(request, adapter=False), request)]
        with closing(self._generator.scheduler(256)) as scheduler:
            print(
                f"50 answers from the base and 50 from the adapter: {self._time(scheduler, both)[0]:.1f} s."
            )

    def families(self) -> None:
        for shape in ("qwen3.5-4b", "gemma4-e2b", "gpt-oss-20b-6-bf16"):
            self._load(shape)
            with closing(self._generator.scheduler(32)) as scheduler:
                steps = self._time(scheduler, self._requests([64] * 32))[1]
            print(f"A token for 32 rows: {1000 * median(steps):.2f} ms.")

    def _load(self, shape: str, four_bits: bool = False) -> None:
        if self._loaded == (shape, four_bits):
            return
        vars(self).pop("_generator", None)
        free_memory()
        model = random_model(shape + self._suffix, four_bits)
        self._generator, self._loaded = Generator(model, DTYPE, ()), (shape, four_bits)
        began, requests = time.perf_counter(), self._requests([40, 24, 40])
        answers = self._generator.scheduler().answers(requests)
        seconds, gaps = time.perf_counter() - began, []
        for request, (ids, sampled) in zip(requests, answers, strict=True):
            with inference(model, DTYPE):
                logits = model(input_ids=torch.tensor([[*request.prompt, *ids]], device=DEVICE)).logits
            own = logits[0, -len(ids) - 1 : -1].float().log_softmax(1)[range(len(ids)), ids]
            gaps.append((own.cpu() - torch.tensor(sampled)).abs())
        print(
            f"\n{shape}{' in 4 bits' * four_bits}: log-probabilities are {torch.cat(gaps).mean():.4f} apart. "
            f"The first answers took {seconds:.1f} s, with the start-up check and compiling."
        )

    def _requests(self, lengths: Sequence[int], prompts: int | None = None) -> list[GenerationRequest]:
        """Their prompts have 100 tokens."""
        chance = random.Random(0)
        distinct = [
            chance.choices(range(300, 40_000), k=100 // self._scale) for _ in range(prompts or len(lengths))
        ]
        return [
            GenerationRequest(distinct[n % len(distinct)], length // self._scale, Sampling(1.0, seed=n))
            for n, length in enumerate(lengths)
        ]

    def _rate(self, scheduler: BatchScheduler, lengths: Sequence[int]) -> float:
        requests = self._requests(lengths)
        return sum(request.max_tokens for request in requests) / self._time(scheduler, requests)[0]

    def _time(
        self, scheduler: BatchScheduler, requests: Sequence[GenerationRequest]
    ) -> tuple[float, list[float]]:
        """In all, and for each step."""
        times = [time.perf_counter(), *(time.perf_counter() for _ in scheduler.finish(requests))]
        return times[-1] - times[0], [end - start for start, end in pairwise(times)]


def random_model(shape: str, four_bits: bool) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = AutoConfig.for_model(**config_of(shape)).get_text_config()
        model: Any = AutoModelForCausalLM.from_config(config, dtype=DTYPE)  # type: ignore[no-untyped-call]
    if four_bits:
        _quantise(model)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules=PROJECTIONS))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    return model.eval()


def _quantise(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit

    for name in [name for name, _ in model.named_modules() if name.endswith("_proj")]:
        linear = model.get_submodule(name)
        small: Any = Linear4bit(linear.in_features, linear.out_features, False, DTYPE, device="meta")
        small.weight, small.support_avx512bf16_for_cpu = packed(linear.weight.data), False
        model.set_submodule(name, small)
    model.is_loaded_in_4bit = True
    free_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=["token", "mixed", "one-caller", "four-bits"])
    parser.add_argument("--tiny", action="store_true", help="small models and short answers, for a CPU")
    arguments = parser.parse_args()
    timer = Timer(arguments.tiny)
    parts: list[Callable[[], None]] = [getattr(timer, name.replace("-", "_")) for name in arguments.parts]
    for part in parts:
        part()
        if DEVICE == "cuda":
            print(f"At most {size(torch.cuda.max_memory_allocated())} were in use.")
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
