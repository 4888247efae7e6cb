"""Prints the planner's estimates for the cluster examples on 1 to 8 nodes. Nothing is trained or timed."""

from pathlib import Path

import numpy as np
from contenders import Bench
from shapes import SHAPES

from tuneloft.data.tokens.token_file import TokenFile
from tuneloft.models.shape import ModelShape
from tuneloft.planning.cards import CARDS
from tuneloft.planning.planner import make_plan
from tuneloft.planning.search import Work
from tuneloft.recipe.presets import PRESETS
from tuneloft.units import size

NODES = (1, 2, 4, 8)


def estimates(model: str, method: str, tokens: Path) -> list[str]:
    recipe, rows = PRESETS[f"cluster-{model}-{method}"].recipe, TokenFile(tokens)
    assert recipe.cluster and recipe.cluster.card
    cells = []
    for nodes in NODES:
        work = Work(
            recipe=recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"nodes": nodes})}),
            shape=ModelShape.from_config(SHAPES[model]),
            device=CARDS[recipe.cluster.card].device,
            lengths=rows.lengths,
            trained_share=float(rows.trained.sum() / rows.lengths.sum()),
            held_out_lengths=np.zeros(0, np.int64),
        )
        run = make_plan(work, hypothetical=True).execution
        cells.append(
            f"{run.step_seconds:,.0f} s, {size(run.peak_bytes)}" + ("" if run.fits else ", too much")
        )
    return cells


def main() -> None:
    arguments = Bench.parser(__doc__).parse_args()
    bench = Bench.of(arguments)
    bench.share_tokenizer()
    tokens = bench.tokens(bench.recipe("llama-8b"))
    for model in ("llama-8b", "llama-70b"):
        for method in ("full", "lora"):
            print(model, method, *estimates(model, method, tokens), sep=" | ")


if __name__ == "__main__":
    main()
