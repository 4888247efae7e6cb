"""Tuneloft against its peers on one GPU, with equal rows, steps and LoRA settings.

Contenders start side by side, and take turns only for their timed steps. Each is reported as it ends.
"""

import argparse
import json
import subprocess
import sys
import time
from statistics import median
from typing import Any

from contenders import Bench, Contender, Peer
from shapes import TINY
from turns import Turns

from tuneloft.data.tokens.token_file import TokenFile
from tuneloft.hardware.detect import training_device
from tuneloft.planning.steps import Steps
from tuneloft.protocol.events import EngineEvent, FinishedEvent, NoteEvent
from tuneloft.units import GIB

WARM_STEPS = 6

PEERS = {
    "Tuneloft": None,
    "Unsloth, Studio's settings": Peer("unsloth", 2, checkpointing=True, optimizer="adamw_8bit"),
    "Unsloth, tuned by hand": Peer("unsloth", 16, checkpointing=False),
    "Unsloth, by hand without cuDNN": Peer("unsloth", 16, checkpointing=False, cudnn_attention=False),
    "Unsloth, packing": Peer("unsloth", 4, checkpointing=False, packed_rows=16),
    "PEFT, padded": Peer("peft", 2, checkpointing=True, pad_to=128),
    # For families that Unsloth pads: 16 rows as long as the longest do not fit on the card.
    "Unsloth, by hand in halves": Peer(
        "unsloth", 8, checkpointing=True, cudnn_attention=False, sorts_rows=True
    ),
}
OURS, STUDIO, BY_HAND, WITHOUT_CUDNN, PACKING, PADDED, IN_HALVES = PEERS
STOCK = {"max_steps": 20, "engine": "stock", "compile": False}
LORA, QLORA = {"max_steps": 40}, {"max_steps": 40, "method": "qlora"}

# Shape, recipe settings, and the contenders with the GiB that each may take.
Case = tuple[str, dict[str, Any], dict[str, int]]
TARGETS: dict[str, Case] = {
    "qwen3.5-4b": ("qwen3.5-4b", LORA, {OURS: 36, WITHOUT_CUDNN: 48}),
    "gemma4-e2b": ("gemma4-e2b", LORA, {OURS: 30, WITHOUT_CUDNN: 40}),
    "qwen3-moe-16": ("qwen3-30b-a3b-6", LORA, {OURS: 16, WITHOUT_CUDNN: 22}),
    "qwen3-moe-4": ("qwen3-30b-a3b-6", QLORA, {OURS: 11, WITHOUT_CUDNN: 22}),
    "gemma4-moe-16": ("gemma4-26b-a4b-6", LORA, {OURS: 21, WITHOUT_CUDNN: 28}),
    "gemma4-moe-4": ("gemma4-26b-a4b-6", QLORA, {OURS: 15, WITHOUT_CUDNN: 26}),
    "gpt-oss-16": ("gpt-oss-20b-6-bf16", LORA, {OURS: 20, IN_HALVES: 26}),
    "gpt-oss-4": ("gpt-oss-20b-6", QLORA, {OURS: 13, IN_HALVES: 26}),
    "granite-8b": ("granite-8b", LORA, {OURS: 48, WITHOUT_CUDNN: 58}),
}
CASES: dict[str, Case] = {
    **TARGETS,
    "8b-lora": ("llama-8b", {"max_steps": 20}, {OURS: 41, STUDIO: 18, BY_HAND: 36, WITHOUT_CUDNN: 36}),
    "8b-qlora": ("llama-8b", {"max_steps": 20, "method": "qlora"}, {OURS: 32, STUDIO: 9, BY_HAND: 28}),
    "8b-qlora-12gb": ("llama-8b", {"max_steps": 20, "method": "qlora", "memory_limit_gb": 12}, {OURS: 12}),
    "1b-lora": ("llama-1b", {"max_steps": 40}, {OURS: 12, BY_HAND: 10}),
    "1b-full": ("llama-1b", {"max_steps": 20, "method": "full", "learning_rate": 2e-5}, {OURS: 30}),
    "gemma-4b-lora": ("gemma-4b", {"max_steps": 20}, {OURS: 30, BY_HAND: 28}),
    "gemma-4b-fp16": (
        "gemma-4b",
        {"max_steps": 20, "method": "qlora", "precision": "fp16", "memory_limit_gb": 15},
        {OURS: 15},
    ),
    "8b-stock-14gb": ("llama-8b", {**STOCK, "method": "qlora", "memory_limit_gb": 14}, {OURS: 14}),
    "1.5b-stock-24gb": ("qwen-1.5b", {**STOCK, "memory_limit_gb": 24}, {OURS: 24}),
    "7b-short": ("llama-7b", {"max_steps": 16, "method": "qlora", "max_length": 128}, {OURS: 15, PADDED: 8}),
    "8b-32k-tokens": ("llama-8b", {"max_steps": 12, "batch_size": 152}, {OURS: 56, PACKING: 54}),
}
# A case is compared with the peers of another that has the same rows and steps.
SHARED_PEERS = {"8b-qlora-12gb": "8b-qlora"}

CEILING = """
import torch, triton
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
print(2 * 8192**3 / triton.testing.do_bench(lambda: a @ a, warmup=1000, rep=2000) * 1e3)
"""


def summarise(contender: Contender, ceiling: float) -> dict[str, Any]:
    """As much as is known, of one that failed too."""
    metrics = contender.metrics()
    summary: dict[str, Any] = {"seconds_to": {stage: round(at) for stage, at in contender.reached.items()}}
    timed = metrics[contender.timed]
    tokens, seconds = (sum(metric[name] for metric in timed) for name in ("tokens", "seconds"))
    if timed:
        summary |= {
            "tokens_per_second": round(tokens / seconds),
            "timed_steps": len(timed),
            "slowest_step_seconds": round(max(metric["seconds"] for metric in timed), 3),
        }
    if metrics:
        peaks = [event.result.get("peak_bytes", 0) for event in contender.events(FinishedEvent)]
        summary["peak_gib"] = round(max(peaks + [metric["memory_bytes"] for metric in metrics]) / GIB, 2)
        summary["losses"] = [round(metric["loss"], 3) for metric in (metrics[0], metrics[-1])]
    notes = contender.events(NoteEvent)
    if contender.peer:
        return summary | {"notes": [note.text for note in notes]}
    if "Loading" in contender.reached:
        execution = contender.prepared().plan.execution
        summary |= {
            "planned_gib": round(contender.predicted_peak() / GIB, 2),
            "planned": [execution.engine, execution.token_budget, execution.checkpointed_layers],
            "lacked_memory": any(note.text.startswith("Out of memory") for note in notes),
        }
        if timed:
            summary["share_of_ceiling"] = round(useful_flops(contender) / seconds / ceiling, 3)
            planned = execution.step_seconds / contender.prepared().plan.learning.total_steps
            summary["planned_over_measured_time"] = round(planned * len(timed) / seconds, 2)
    engines = contender.events(EngineEvent)
    return summary | {"engine": engines[-1].data if engines else None}


def useful_flops(ours: Contender) -> float:
    """In its timed steps: real tokens through the active weights, trained ones through the head."""
    from random_models import multiplied_weights

    recipe, timed, file = ours.recipe, ours.metrics()[ours.timed], TokenFile(ours.job().data / "train")
    steps = Steps(file.lengths, recipe.batch_size or 0, recipe.seed)
    trained = sum(int(file.trained[steps.rows(metric["step"] - 1)].sum()) for metric in timed)
    layers, head = multiplied_weights(recipe.model.rpartition("/")[2])
    tokens = sum(metric["tokens"] for metric in timed)
    return (6 if recipe.method == "full" else 4) * (layers * tokens + head * trained)


def compare(ours: Contender, peer: Contender) -> str:
    mine, theirs = ({m["step"]: m for m in one.metrics()[one.timed]} for one in (ours, peer))
    same_rows = peer.peer is not None and peer.peer.packed_rows is None
    shared = sorted(mine.keys() & theirs.keys())
    if not shared:
        return f"{ours.name} against {peer.name}: no step was timed in both"

    def speed(metrics: dict[int, Any], steps: list[int]) -> float:
        return float(sum(metrics[n]["tokens"] for n in steps) / sum(metrics[n]["seconds"] for n in steps))

    # The median leaves out the steps in which the peer compiles again.
    usual = median(speed(mine, [step]) / speed(theirs, [step]) for step in shared)
    line = (
        f"{ours.name} is {speed(mine, shared) / speed(theirs, shared):.2f}x {peer.name} over {len(shared)} "
        f"steps, and {usual:.2f}x in the median step"
    )
    if same_rows:
        pairs = zip(ours.metrics(), peer.metrics(), strict=False)
        line += f"; losses differ by at most {max(abs(a['loss'] / b['loss'] - 1) for a, b in pairs):.2%}"
    return line


def report(bench: Bench, *lines: str | None) -> None:
    text = "\n".join(filter(None, lines))
    print(text, flush=True)
    with (bench.work / "results.txt").open("a") as results:
        print(text, file=results)


def race(bench: Bench, cases: dict[str, Case], ceiling: float, arguments: argparse.Namespace) -> None:
    case_of: dict[Contender, str] = {}

    def enter(case: str, name: str, gib: int) -> Contender:
        shape, settings, _ = cases[case]
        # Left to itself the planner would not compile for so few steps. Compiling is not timed on any side.
        settings = {"compile": True, "memory_limit_gb": gib, **settings, **json.loads(arguments.settings)}
        contender = Contender(bench, f"{case}: {name}", bench.recipe(shape, **settings), PEERS[name])
        case_of[contender] = case
        return contender

    sizes = {
        enter(case, name, gib): gib
        for case, (_, _, entrants) in cases.items()
        for name, gib in entrants.items()
        if arguments.only in (None, "ours" if name == OURS else "peers")
    }
    turns = Turns(
        sizes, WARM_STEPS, training_device().free_bytes / GIB - 1, arguments.timeout, arguments.deadline
    )
    ended: list[Contender] = []
    for contender in turns:
        case, failure = case_of[contender], contender.failure()
        report(bench, f"{contender.name} {json.dumps(summarise(contender, ceiling))}", failure)
        if contender.peer == PEERS[WITHOUT_CUDNN] and "out of memory" in (failure or "").lower():
            turns.add(enter(case, IN_HALVES, sizes[contender]), sizes[contender])
            continue
        for other in ended:
            ours, peer = (other, contender) if contender.peer else (contender, other)
            if (
                peer.peer
                and not ours.peer
                and SHARED_PEERS.get(case_of[ours], case_of[ours]) == case_of[peer]
            ):
                report(bench, compare(ours, peer))
        ended.append(contender)


def epoch(bench: Bench, ceiling: float) -> None:
    """From the command to the saved adapter, alone, in a new home."""
    contender = Contender(bench, "epoch: Tuneloft", bench.recipe("llama-8b", epochs=1))
    contender.start()
    while contender.running and not contender.metrics():
        time.sleep(0.1)
    whole = contender.wait()
    summary = summarise(contender, ceiling) | {"whole_seconds": round(whole, 1)}
    if metrics := contender.metrics()[19:]:
        left = sum(metric["seconds"] for metric in metrics[1:])
        summary["time_left_at_step_20_over_real"] = round(metrics[0]["seconds_left"] / left, 3)
    report(bench, f"{contender.name} {json.dumps(summary)}", contender.failure())


def main() -> None:
    parser = Bench.parser(__doc__)
    names = [*CASES, "epoch"]
    parser.add_argument("--cases", nargs="+", choices=[*names, "targets"], default=names)
    parser.add_argument("--only", choices=["ours", "peers"])
    parser.add_argument("--settings", default="{}", help="changes to every recipe, as JSON")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for each, without its pauses")
    parser.add_argument("--deadline", type=float, default=float("inf"), help="seconds for the whole race")
    parser.add_argument("--ceiling", type=float, help="in TFLOP/s; by default it is measured")
    parser.add_argument("--tiny", action="store_true", help="tiny models of the same layouts, for a CPU")
    began, arguments = time.perf_counter(), parser.parse_args()
    bench, cases = Bench.of(arguments), {}
    for case in (name for asked in arguments.cases for name in (TARGETS if asked == "targets" else [asked])):
        if case in CASES:
            shape, settings, entrants = CASES[case]
            cases[case] = (
                (shape + TINY, settings, dict.fromkeys(entrants, 4)) if arguments.tiny else CASES[case]
            )
    bench.write_models(
        [shape for shape, _, _ in cases.values()] + ["llama-8b"] * ("epoch" in arguments.cases)
    )
    ceiling = 1e12 * (arguments.ceiling or 0) or float(
        subprocess.check_output([sys.executable, "-c", CEILING])
    )
    caches, taken = "warm" if (bench.work / "kernels").exists() else "cold", time.perf_counter() - began
    report(
        bench,
        f"{training_device().name}: the ceiling is {ceiling / 1e12:.0f} TFLOP/s, kernel caches are {caches}, "
        f"and getting ready took {taken:.0f} s",
    )
    arguments.deadline -= taken
    race(bench, cases, ceiling, arguments)
    if "epoch" in arguments.cases:
        epoch(bench, ceiling)


if __name__ == "__main__":
    main()
