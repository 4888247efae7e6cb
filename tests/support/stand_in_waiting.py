"""The real waiting worker, with nothing to import, whose jobs `stand_in_worker.py` does.

Its base takes 16 GiB. With `no_room` in a recipe's script, loading it fails.
"""

import json
import os
import runpy
import sys
from pathlib import Path

from tuneloft.worker.waiting import __main__ as waiting
from tuneloft.worker.waiting.libraries import LIBRARIES, ImportedLibraries

NAME = sys.argv[1]


class NoLibraries(ImportedLibraries):
    loaded = False

    def imports(self):
        return iter(())

    def load_base(self, planned):
        if json.loads(planned.read_spec().recipe.system).get("no_room"):
            raise MemoryError("No room.")
        self.loaded = True

    def tidy_after(self, folder):
        self.loaded = NAME == "unsloth"
        return NAME != "torch"

    def held_bytes(self):
        return 2**34 if self.loaded else 2**20


def run_job(folder):
    if NAME == "unsloth":
        (folder.path / "trained-by").write_text(str(os.getpid()))
    sys.argv[1:] = [str(folder.path)]
    runpy.run_path(str(Path(__file__).with_name("stand_in_worker.py")))
    ending, _ = list(folder.read())[-1]
    if folder.read_spec().kind == "prepare" and ending.kind == "finished":
        folder.prepared.write_text(json.dumps(ending.result))
    return ending


LIBRARIES[NAME], waiting.run_job = NoLibraries, run_job
waiting.main(*sys.argv[1:])
