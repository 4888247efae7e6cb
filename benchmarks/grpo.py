"""Times whole GRPO steps of 8 GSM8K prompts x 8 answers, in Tuneloft and in stock Unsloth without vLLM."""

from statistics import fmean, median

from contenders import Bench, Contender, Peer
from turns import Turns

from tuneloft.units import size

STOCK = Peer("unsloth", rows_at_once=16, checkpointing=False, script="grpo_peer.py")


def main() -> None:
    parser = Bench.parser(__doc__, data="GSM8K's train.jsonl")
    parser.add_argument("--shape", default="qwen-1.5b")
    parser.add_argument("--steps", type=int, default=6, help="the first two or three are not timed")
    parser.add_argument("--tokens", type=int, default=256, help="in each answer")
    arguments = parser.parse_args()
    bench = Bench.of(arguments)
    bench.write_models([arguments.shape])
    # Random weights never stop, and no two answers are equally long in characters, so no work is skipped.
    recipe = bench.recipe(
        arguments.shape,
        rewards=["length"],
        sampler="builtin",
        batch_size=64,
        num_generations=8,
        max_completion_length=arguments.tokens,
        max_steps=arguments.steps,
        learning_rate=1e-6,
    )
    ours, stock = Contender(bench, "Tuneloft", recipe), Contender(bench, "Unsloth", recipe, STOCK)
    list(Turns({ours: 0, stock: 0}, warm_steps=1))
    seconds = []
    for contender in (ours, stock):
        if failure := contender.failure():
            raise SystemExit(f"{contender.name} failed: {failure}")
        timed = contender.metrics()[contender.timed]
        times = [metric["seconds"] for metric in timed]
        seconds.append(median(times))
        print(
            f"{contender.name}: {seconds[-1]:.2f} s a step ({min(times):.2f} to {max(times):.2f}), "
            f"answers of {fmean(metric['completion_length'] for metric in timed):.0f} tokens, "
            f"{size(max(metric['memory_bytes'] for metric in timed))}"
        )
    run = ours.run()
    print(f"Tuneloft's peak was {size(run['result']['peak_bytes'])}; planned: {size(ours.predicted_peak())}.")
    print(*(note["text"] for note in run["notes"]), sep="\n")
    print(f"Tuneloft is {seconds[1] / seconds[0]:.1f} times as fast.")


if __name__ == "__main__":
    main()
