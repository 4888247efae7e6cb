"""Tuneloft beside Unsloth's vision trainer, on the Qwen3-VL 4B shape over two epochs: `vision.py WORK`.

Both train the same adapter on the same photos and rows, with the tower frozen. Unsloth runs in each of a
few settings, and its fastest counts. Times are from the loaded model to the last step, so Tuneloft's include
reading the images, compiling and its start-up check. `--tiny` tries the script itself on a CPU.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import numpy as np
from contenders import Bench, Contender, Peer
from PIL import Image

from tuneloft.units import GIB

SHAPE = "qwen3-vl-4b"
EPOCHS, BATCH_SIZE = 2, 16
# As a camera's pictures are after upload, in both orientations and a few proportions.
PHOTO_SIZES = [(1024, 768), (768, 1024), (1024, 683), (640, 480), (500, 333), (800, 800)]
WORDS = "a the red small old dog car tree stands lies near beside under window street table two green"
# By rows at once. The first is as in Unsloth's notebook.
PEERS = {
    2: Peer("unsloth", 2, True, "adamw_8bit", script="vision_peer.py"),
    8: Peer("unsloth", 8, False, cudnn_attention=False, script="vision_peer.py"),
    16: Peer("unsloth", 16, False, cudnn_attention=False, script="vision_peer.py"),
}


def write_photos(folder: Path, count: int) -> None:
    """Smooth random pictures, each with a caption of 8 to 80 random words."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as rows:
        for number in range(count):
            coarse = Image.fromarray(random.integers(0, 256, (48, 48, 3), np.uint8))
            coarse.resize(PHOTO_SIZES[number % len(PHOTO_SIZES)]).save(folder / f"{number}.jpg", quality=90)
            caption = " ".join(random.choice(WORDS.split(), random.integers(8, 81)))
            row = {"image": f"{number}.jpg", "prompt": "Describe this picture.", "completion": caption}
            print(json.dumps(row), file=rows)


def wait_to_load(contenders: list[Contender]) -> None:
    """All import their libraries side by side, and are then paused."""
    for contender in contenders:
        contender.start()
    starting = list(contenders)
    while starting := [one for one in starting if one.running and not one.paused]:
        for contender in starting:
            contender.metrics()
            if "Loading" in contender.reached:
                contender.pause()
        time.sleep(0.01)


def race(contender: Contender, steps: int) -> tuple[float, float] | None:
    """Prints its line. Gives the seconds that it trained for, and those of its median step."""
    contender.pause(False)
    while contender.running and len(contender.metrics()) < steps:
        time.sleep(0.05)
    metrics, ended = contender.metrics(), contender.seconds
    if contender.peer:
        contender.kill()
    contender.wait()
    if len(metrics) < steps:
        print(f"{contender.name} failed: {contender.failure()}", flush=True)
        return None
    began = contender.reached.get("Reading", contender.reached["Loading"])
    seconds = ended - began
    step = median(metric["seconds"] for metric in metrics)
    peak = max(metric.get("memory_bytes") or 0 for metric in metrics)
    planned = "" if contender.peer else f", planned {contender.predicted_peak() / GIB:.1f} GB"
    print(
        f"{contender.name}: {seconds:.1f} s of {ended:.1f} s since the command, "
        f"step 1 after {contender.reached['Step 1'] - began:.1f} s, median step {step:.3f} s, "
        f"{sum(metric['tokens'] for metric in metrics):,} tokens, last loss {metrics[-1]['loss']:.3f}, "
        f"peak {peak / GIB:.1f} GB{planned}",
        flush=True,
    )
    return seconds, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the model, the photos and the runs")
    parser.add_argument("--photos", type=int, default=4096)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--peers", type=int, nargs="*", choices=PEERS, default=list(PEERS), help="Unsloth's rows at once"
    )
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    work, shape = arguments.work.resolve(), SHAPE + "-tiny" * arguments.tiny
    photos = BATCH_SIZE if arguments.tiny else arguments.photos // BATCH_SIZE * BATCH_SIZE
    bench = Bench(work / f"photos-{photos}", arguments.tokenizer, work)
    write_photos(bench.data, photos)
    bench.write_models([shape])
    steps, side = EPOCHS * photos // BATCH_SIZE, 64 if arguments.tiny else 512
    recipe = bench.recipe(shape, batch_size=BATCH_SIZE, max_steps=steps, max_image_size=side, suspect_rows=0)

    contenders = [Contender(bench, "Tuneloft", recipe)]
    contenders += [Contender(bench, f"Unsloth, {n} rows at once", recipe, PEERS[n]) for n in arguments.peers]
    try:
        wait_to_load(contenders)
        ours, *peers = (race(contender, steps) for contender in contenders)
    finally:  # Ctrl-C must not leave paused processes behind.
        for contender in contenders:
            contender.kill()
    if ours and any(peers):
        whole, step = map(min, zip(*filter(None, peers), strict=True))
        print(f"Tuneloft is {whole / ours[0]:.2f}x the fastest in all, and {step / ours[1]:.2f}x in a step.")


if __name__ == "__main__":
    main()
