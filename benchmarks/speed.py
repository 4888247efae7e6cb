"""Tuneloft against its peers on one GPU, with equal rows, steps and LoRA settings.

Contenders that fit on the card together warm up together, and are timed one at a time.
"""

import json
import subprocess
import sys
import time
from typing import Any

from contenders import Bench, Contender, Peer, time_one_at_a_time
from shapes import SHAPES

from tuneloft.data.token_file import TokenFile
from tuneloft.hardware.detect import training_device
from tuneloft.planning.shape import ModelShape
from tuneloft.planning.steps import Steps

GIB = 2**30
WARM_STEPS = 6

PEERS = {
    "Tuneloft": None,
    "Unsloth, Studio's settings": Peer("unsloth", 2, checkpointing=True, optimizer="adamw_8bit"),
    "Unsloth, tuned by hand": Peer("unsloth", 16, checkpointing=False),
    "Unsloth, by hand without cuDNN": Peer("unsloth", 16, checkpointing=False, cudnn_attention=False),
    "Unsloth, packing": Peer("unsloth", 4, checkpointing=False, packed_rows=16),
    "PEFT, padded": Peer("peft", 2, checkpointing=True, pad_to=128),
}
OURS, STUDIO, BY_HAND, WITHOUT_CUDNN, PACKING, PADDED = PEERS
STOCK = {"max_steps": 20, "engine": "stock", "compile": False}

# Shape, recipe settings, and the contenders with roughly the GiB that each takes.
CASES: dict[str, tuple[str, dict[str, Any], dict[str, int]]] = {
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
    "moe-qlora": ("gemma4-moe", {"max_steps": 40, "method": "qlora", "compile": False}, {OURS: 30}),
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


def waves(sizes: dict[Contender, int], room: float) -> list[list[Contender]]:
    groups: list[list[Contender]] = []
    for contender in sorted(sizes, key=sizes.__getitem__, reverse=True):
        roomy = (group for group in groups if sum(sizes[other] for other in [*group, contender]) <= room)
        if group := next(roomy, None):
            group.append(contender)
        else:
            groups.append([contender])
    return groups


def summarise(bench: Bench, contender: Contender, ceiling: float) -> dict[str, Any]:
    if failure := contender.failure():
        return {"failure": failure}
    metrics = contender.metrics()
    timed = metrics[contender.untimed_steps :]
    tokens, seconds = (sum(metric[name] for metric in timed) for name in ("tokens", "seconds"))
    summary = {
        "tokens_per_second": round(tokens / seconds),
        "timed_steps": len(timed),
        "tokens_per_step": round(tokens / len(timed)),
        "slowest_step_seconds": round(max(metric["seconds"] for metric in timed), 3),
        "peak_gib": round(max(metric["memory_bytes"] for metric in metrics) / GIB, 2),
        "first_step_after_seconds": round(contender.first_step_seconds or 0),
    }
    if contender.peer is None:
        run, recipe = contender.run(), contender.recipe
        execution = run["plan"]["execution"]
        file = TokenFile(bench.tokens(recipe))
        steps = Steps(file.lengths, recipe.batch_size or 0, recipe.seed)
        trained = sum(int(file.trained[steps.rows(metric["step"] - 1)].sum()) for metric in timed)
        config = SHAPES[recipe.model.rpartition("/")[2]]
        shape = ModelShape.from_config({**config, **config.get("text_config", {})})
        useful = (6 if recipe.method == "full" else 4) * (
            shape.active_weights * tokens + shape.head_weights * trained
        )
        summary |= {
            "peak_gib": round(run["result"]["peak_bytes"] / GIB, 2),
            "share_of_ceiling": round(useful / seconds / ceiling, 3),
            "predicted_peak_gib": round(contender.predicted_peak() / GIB, 2),
            "predicted_over_measured_time": round(
                execution["step_seconds"] / len(metrics) / seconds * len(timed), 2
            ),
            "engine": run["engine"],
        }
    return summary


def compare(ours: Contender, peer: Contender, summaries: dict[Contender, dict[str, Any]]) -> str:
    speeds = [summaries[contender].get("tokens_per_second") for contender in (ours, peer)]
    if not all(speeds):
        return f"{ours.name} against {peer.name}: one of them failed"
    line = f"{ours.name} is {speeds[0] / speeds[1]:.2f}x {peer.name}"
    if peer.peer and peer.peer.packed_rows is None:
        pairs = zip(ours.metrics(), peer.metrics(), strict=True)
        line += (
            f"; their losses differ by at most {max(abs(a['loss'] / b['loss'] - 1) for a, b in pairs):.2%}"
        )
    return line


def race(bench: Bench, cases: list[str], ceiling: float) -> None:
    contenders, sizes = {}, {}
    for case in cases:
        shape, settings, entrants = CASES[case]
        # Left to itself the planner would not compile for so few steps. Compiling is not timed on any side.
        recipe = bench.recipe(shape, **{"compile": True, **settings})
        contenders[case] = [Contender(bench, f"{case}: {name}", recipe, PEERS[name]) for name in entrants]
        sizes |= dict(zip(contenders[case], entrants.values(), strict=True))
    summaries = {}
    for wave in waves(sizes, training_device().free_bytes / GIB - 4):
        time_one_at_a_time(wave, WARM_STEPS)
        for contender in wave:
            summaries[contender] = summarise(bench, contender, ceiling)
            print(contender.name, json.dumps(summaries[contender]), flush=True)
    for case, (ours, *_) in contenders.items():
        for peer in contenders.get(SHARED_PEERS.get(case, case), [])[1:]:
            print(compare(ours, peer, summaries))


def epoch(bench: Bench, ceiling: float) -> None:
    """From the command to the saved adapter, alone, in a new home."""
    contender = Contender(bench, "epoch: Tuneloft", bench.recipe("llama-8b", epochs=1))
    contender.start()
    while contender.running and not contender.metrics():
        time.sleep(0.1)
    whole = contender.wait()
    summary = summarise(bench, contender, ceiling) | {"whole_seconds": round(whole, 1)}
    if metrics := contender.metrics()[19:]:
        left = sum(metric["seconds"] for metric in metrics[1:])
        summary["time_left_at_step_20_over_real"] = round(metrics[0]["seconds_left"] / left, 3)
    print(contender.name, json.dumps(summary))


def main() -> None:
    parser = Bench.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "epoch"], default=[*CASES, "epoch"])
    arguments = parser.parse_args()
    bench = Bench(arguments.data.resolve(), arguments.tokenizer, arguments.work.resolve())
    bench.share_tokenizer()
    bench.write_models(CASES[case][0] if case in CASES else "llama-8b" for case in arguments.cases)
    ceiling = float(subprocess.check_output([sys.executable, "-c", CEILING]))
    print(f"{training_device().name}: the ceiling is {ceiling / 1e12:.0f} TFLOP/s", flush=True)
    race(bench, [case for case in arguments.cases if case in CASES], ceiling)
    if "epoch" in arguments.cases:
        epoch(bench, ceiling)


if __name__ == "__main__":
    main()
