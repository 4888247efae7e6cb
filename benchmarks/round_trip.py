"""For each method: stop a run, resume it, compare its curve with an unbroken run's, and export it."""

import time
from concurrent.futures import ThreadPoolExecutor

from contenders import Bench, Contender


def round_trip(unbroken: Contender, broken: Contender) -> str:
    unbroken.start()
    broken.start()
    while broken.running and len(broken.metrics()) < 3:
        time.sleep(0.01)
    broken.interrupt()
    broken.wait()
    stopped = broken.run()
    broken.start("resume", stopped["id"])
    broken.wait(), unbroken.wait()
    if failure := broken.failure() or unbroken.failure():
        return f"failed: {failure}"

    resumed = broken.run()
    pairs = zip(resumed["metrics"], unbroken.run()["metrics"], strict=True)
    gap = max(abs(a["loss"] / b["loss"] - 1) for a, b in pairs)
    broken.start("export", stopped["id"], "--format", "merged", "--out", "merged")
    broken.wait()
    return (
        f"{stopped['status']} at step {stopped['step']}, then {resumed['status']} on the "
        f"{resumed['engine']['name']} path, losses within {gap:.3%} of the unbroken run's.\n"
        f"  Verdict: {(resumed['verdict'] or {}).get('sentence')}\n"
        f"  Warnings: {[note['text'] for note in resumed['notes'] if note['level'] == 'warning']}\n"
        f"  Merged export: {broken.failure() or broken.run()}"
    )


def main() -> None:
    parser = Bench.parser(__doc__)
    parser.add_argument("--shape", default="llama-1b")
    parser.add_argument("--methods", nargs="+", default=["full", "qlora"])
    arguments = parser.parse_args()
    bench = Bench.of(arguments)
    bench.write_models([arguments.shape])
    small = {"max_steps": 30, "eval_steps": 15, "holdout": 0.002, "max_length": 512, "token_budget": 1024}
    with ThreadPoolExecutor() as pool:
        reports = {}
        for method in arguments.methods:
            recipe = bench.recipe(arguments.shape, method=method, learning_rate=None, **small)
            pair = (Contender(bench, f"{method} {name}", recipe) for name in ("unbroken", "broken"))
            reports[method] = pool.submit(round_trip, *pair)
        for method, report in reports.items():
            print(f"{method}: {report.result()}", flush=True)


if __name__ == "__main__":
    main()
