"""Shared prefixes, FP8, small steps and long rows: `tuneloft train` with every speed setting left to it.

Cases run one after another, each with the GPU to itself.
"""

import csv
import json
import random
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from contenders import Bench, Contender
from shapes import TINY
from speed import CEILING, report, useful_flops

from tuneloft.hardware.detect import training_device
from tuneloft.protocol.events import EngineEvent, FinishedEvent, HeldOutEvent, NoteEvent
from tuneloft.recipe import Recipe
from tuneloft.units import GIB

Rows = list[dict[str, str]]
LONG_PROMPT_CHARACTERS = 2000


@dataclass(frozen=True)
class Sources:
    dolly: Rows
    banking: Path | None


@dataclass(frozen=True)
class Case:
    settings: dict[str, Any]
    # Dolly as it is, if None.
    rows: Callable[[Sources], Rows] | None = None
    # The tokenizer's own model, with its real weights, instead of a shape.
    is_real: bool = False


def with_all_labels(sources: Sources) -> Rows:
    if not sources.banking:
        sys.exit("The banking case needs --banking.")
    with sources.banking.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    system = "Answer with one of these intents: " + ", ".join(sorted({row["category"] for row in rows}))
    return [{"system": system, "prompt": row["text"], "completion": row["category"]} for row in rows]


def pairs_with_long_prompts(sources: Sources) -> Rows:
    """A question about a long passage, its answer, and another question's."""
    rows = [row for row in sources.dolly if len(row["context"]) > LONG_PROMPT_CHARACTERS]
    others = random.Random(0).sample(rows, len(rows))
    return [
        {
            "prompt": f"{row['context'][: 2 * LONG_PROMPT_CHARACTERS]}\n\n{row['instruction']}",
            "chosen": row["response"][:400],
            "rejected": other["response"][:400],
        }
        for row, other in zip(rows, others, strict=True)
    ]


def one_long_answer(sources: Sources) -> Rows:
    """Longer than any `max_length` here, so that each row is cut to just that."""
    answers = cycle(row["response"] for row in sources.dolly)
    return [{"prompt": f"Part {n}.", "completion": " ".join(islice(answers, 1500))} for n in range(2)]


def long_rows(tokens: int, gib: int) -> Case:
    few = {"batch_size": 1, "max_steps": 2}
    return Case({"method": "qlora", "max_length": tokens, "memory_limit_gb": gib, **few}, one_long_answer)


LEARNING = {"max_rows": 2000, "holdout": 0.1, "max_steps": 100, "learning_rate": None, "verdict_answers": 0}
CASES = {
    "16-rows": Case({"max_steps": 30}),
    "4-rows": Case({"max_steps": 100, "batch_size": 4}),
    "fp8": Case({"max_steps": 30, "fp8": True}),
    "banking": Case(
        {"max_steps": 30, "system": "{system}", "prompt": "{prompt}", "answer": "{completion}"},
        with_all_labels,
    ),
    "dpo": Case({"max_steps": 12, "batch_size": 8}, pairs_with_long_prompts),
    "loss-bf16": Case(LEARNING, is_real=True),
    "loss-fp8": Case({**LEARNING, "fp8": True}, is_real=True),
    "41000-tokens": long_rows(41_000, 16),
    "80000-tokens": long_rows(80_000, 24),
}


def recipe_for(name: str, bench: Bench, shape: str, sources: Sources, changes: dict[str, Any]) -> Recipe:
    case = CASES[name]
    recipe = bench.recipe(shape, **{"suspect_rows": 0, **case.settings, **changes})
    if case.rows:
        file = bench.work / f"{name}.jsonl"
        file.write_text("\n".join(map(json.dumps, case.rows(sources))), encoding="utf-8")
        recipe = recipe.model_copy(update={"dataset": str(file)})
    return recipe.model_copy(update={"model": bench.tokenizer}) if case.is_real else recipe


def summarise(contender: Contender, case: Case, ceiling: float) -> dict[str, Any]:
    timed, prepared = contender.metrics()[contender.timed], contender.prepared()
    tokens, seconds = (sum(metric[name] for metric in timed) for name in ("tokens", "seconds"))
    peak = max(event.result.get("peak_bytes", 0) for event in contender.events(FinishedEvent))
    execution = prepared.plan.execution
    summary = {
        "step_seconds": round(fmean(metric["seconds"] for metric in timed), 4),
        "planned_step_seconds": round(execution.step_seconds / prepared.plan.learning.total_steps, 4),
        "tokens_per_second": round(tokens / seconds),
        "computed_share": round(sum(metric["computed_tokens"] for metric in timed) / tokens, 3),
        "longest_row": min(prepared.audit.longest, contender.recipe.max_length),
        "peak_gib": round(peak / GIB, 2),
        "planned_gib": round(contender.predicted_peak() / GIB, 2),
        "held_out_losses": [round(event.loss, 4) for event in contender.events(HeldOutEvent)],
        "engine": contender.events(EngineEvent)[-1].data,
        "notes": [note.text for note in contender.events(NoteEvent)],
    }
    if not (case.rows or case.is_real):
        summary["share_of_ceiling"] = round(useful_flops(contender) / seconds / ceiling, 3)
    return summary


def main() -> None:
    parser = Bench.parser(__doc__)
    parser.add_argument("--banking", type=Path, help="banking77's train.csv")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shape", default="llama-8b", help=f"from shapes.py; with {TINY}, it runs on a CPU")
    parser.add_argument("--settings", default="{}", help="changes to every recipe, as JSON")
    parser.add_argument("--ceiling", type=float, help="in TFLOP/s; by default it is measured")
    arguments = parser.parse_args()
    bench, shape = Bench.of(arguments), arguments.shape
    with bench.data.open(encoding="utf-8") as lines:
        sources = Sources(list(map(json.loads, lines)), arguments.banking)
    bench.write_models([shape for name in arguments.cases if not CASES[name].is_real])
    recipes = {
        name: recipe_for(name, bench, shape, sources, json.loads(arguments.settings))
        for name in arguments.cases
    }
    ceiling = 1e12 * (arguments.ceiling or 0) or float(
        subprocess.check_output([sys.executable, "-c", CEILING])
    )
    report(bench, f"{training_device().name}: the ceiling is {ceiling / 1e12:.0f} TFLOP/s")
    for name, recipe in recipes.items():
        contender = Contender(bench, f"{shape} {name}", recipe)
        contender.start()
        contender.wait()
        outcome = contender.failure() or json.dumps(summarise(contender, CASES[name], ceiling))
        report(bench, f"{contender.name} {outcome}")


if __name__ == "__main__":
    main()
