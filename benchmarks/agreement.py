"""Trains a small model of each family for 100 steps on a GPU, with Tuneloft and with plain TRL and PEFT."""

from statistics import fmean

from contenders import Bench, Contender, Peer

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3")
STOCK_TRL = Peer("peft", 16, checkpointing=False)


def main() -> None:
    parser = Bench.parser(__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    arguments = parser.parse_args()
    bench = Bench.of(arguments)
    bench.write_models(arguments.families)
    pairs = {}
    for family in arguments.families:
        recipe = bench.recipe(family, max_steps=100, max_length=256, compile=True)
        pairs[family] = [
            Contender(bench, f"{family} {bool(peer)}", recipe, peer) for peer in (None, STOCK_TRL)
        ]
        for contender in pairs[family]:
            contender.start()
    for family, (ours, stock) in pairs.items():
        ours.wait(), stock.wait()
        if failure := ours.failure() or stock.failure():
            print(family, "failed:", failure)
            continue
        curves = [[metric["loss"] for metric in contender.metrics()] for contender in (ours, stock)]
        ends = [fmean(curve[-10:]) for curve in curves]
        print(
            f"{family}: from {curves[0][0]:.3f} to {ends[0]:.3f}, against {ends[1]:.3f} "
            f"({abs(ends[0] / ends[1] - 1):.2%} apart). {ours.run()['engine']['reason']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
