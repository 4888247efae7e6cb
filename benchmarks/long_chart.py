"""Time from opening a long run's page to its drawn charts, in Chromium: `long_chart.py [--steps N]`."""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tuneloft.home import Home
from tuneloft.recipe import Recipe
from tuneloft.store import history
from tuneloft.store.database import Store
from tuneloft.store.tables import Run, Status

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from pages.browsing import SPIKE_SHOWS
from studio_process import StudioProcess

ROUNDS = 5
SPIKE = 9.0
# Milliseconds since the navigation began, once a frame with the last chart in it has been painted.
DRAWN = """async () => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector("[data-chart=grad_norm] .reading").textContent) await frame();
    await frame();
    await frame();
    return performance.now();
}"""


def record_run(home: Path, steps: int) -> str:
    """A falling, noisy loss, with a spike of one step."""
    recipe = Recipe(model="some/model", dataset="rows")
    run = Run(name="long", model=recipe.model, recipe=recipe, dataset_id="rows", dataset_name="rows")
    run.status, noise = Status.stopped, random.Random(0).random
    metrics = [
        {"step": step, "loss": SPIKE if step == steps // 3 else 2 - step / steps + noise() / 4}
        | {"grad_norm": noise(), "learning_rate": 1e-4, "memory_bytes": 2**33, "seconds": 0.1}
        | {"tokens_per_second": 9000 + 500 * noise(), "total_steps": steps}
        for step in range(1, steps + 1)
    ]
    with Store(Home(home, home / "jobs")).write() as session:
        session.add(run)
        session.flush()
        history.record_metrics(session, run, metrics)
    return run.id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    steps = parser.parse_args().steps
    with (
        tempfile.TemporaryDirectory() as home,
        StudioProcess(home) as studio,
        sync_playwright() as playwright,
    ):
        id = record_run(Path(home), steps)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(studio.sign_in_url)
        times = []
        for _ in range(ROUNDS):
            page.goto(f"{studio.url}/runs/{id}", wait_until="domcontentloaded")
            times.append(page.evaluate(DRAWN))
        print(f"{steps:,} steps charted in {statistics.median(times):.0f} ms, the median of {ROUNDS}")
        print(f"Each, in ms: {', '.join(f'{time:.0f}' for time in times)}")
        print(f"A spike of one step is {'visible' if page.evaluate(SPIKE_SHOWS) else 'HIDDEN'}")


if __name__ == "__main__":
    main()
