"""For tests of the queue: run as a script, this is the `tuneloft` command with stand-in workers."""

import json
import sys
from pathlib import Path

from tuneloft.cli.program import main
from tuneloft.queue import launcher
from tuneloft.queue.clusters import attendant

FORKED = (sys.executable, "-I", "-S", str(Path(__file__).with_name("fork_client.py")))
WORKER = (*FORKED, str(Path(__file__).with_name("stand_in_worker.py")))
COMMAND = [sys.executable, __file__]
# Starts sooner, for tests that do not look at the studio's process.
FORKED_COMMAND = [*FORKED, __file__]
ROWS = "question,answer\n" + "".join(f"What is {n} doubled?,{2 * n}\n" for n in range(40))


def scripted(dataset, script=None, **settings):
    """A recipe that tells the stand-in worker what to do."""
    return {"model": "some/model", "dataset": str(dataset), "system": json.dumps(script or {}), **settings}


if __name__ == "__main__":
    launcher.WORKER = WORKER
    attendant.SECONDS_BETWEEN_LOOKS = 0.2
    main()
