"""A task that the studio has never heard of.

Run as a script, this is a scripted studio that offers it, or that studio's stand-in worker.
"""

import runpy
import sys
from pathlib import Path
from typing import Literal

from tuneloft import tasks
from tuneloft.tasks.base import Task, TaskMetric


class Rhyme(Task):
    name, title = "rhyme", "Learn to rhyme"
    settings = ("beta",)
    adapter_rates = (0.03, 0.02, 0.01)
    default_beta, beta_reason = 0.25, "Verse needs a loose rein."
    default_steps, steps_reason = 14, "One for each line of a sonnet."
    metrics = (TaskMetric("rhyme_share", "Lines that rhyme", unit="share"),)


if __name__ == "__main__":
    # The two lines of tasks/__init__.py.
    tasks.TaskName = Literal[tasks.TaskName, "rhyme"]
    tasks.TASKS["rhyme"] = Rhyme()
    if sys.argv[1] == "serve":
        from tuneloft.cli.program import main
        from tuneloft.queue import launcher

        launcher.WORKER = (sys.executable, "-I", __file__)
        main()
    else:
        runpy.run_path(str(Path(__file__).parents[1] / "support/stand_in_worker.py"), run_name="__main__")
