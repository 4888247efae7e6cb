"""The job folder: all that a worker and the studio share. A spec goes in; events and results come out."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .events import EVENTS, JobEvent, NoteEvent
from .specs import Spec

# In the environment of a worker that is to leave when its standard input closes.
TIED = "TUNELOFT_TIED"
# In the environment of a worker and of all that it starts: its folder.
MARK = "TUNELOFT_JOB"


@dataclass(frozen=True)
class JobFolder:
    """A run keeps one folder: its prepare job, its train job and each resume use it in turn."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "worker.log"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def stop_request(self) -> Path:
        """Asks a train job to stop, wherever its ranks are. Whoever launches the job removes it first."""
        return self.path / "stop"

    @property
    def finish_request(self) -> Path:
        """Asks a train job to take no more steps, and to make its result of the newest checkpoint."""
        return self.path / "finish"

    @property
    def taken_by(self) -> Path:
        """Names the folder of the waiting worker that has this job. It empties the file when it is done."""
        return self.path / "taken-by"

    @property
    def start(self) -> Path:
        """For `start_from`, the earlier run's result, put here before the prepare job."""
        return self.path / "start"

    @property
    def kept_as_base(self) -> Path:
        """Marks what is left of a deleted job's folder: another run's base model."""
        return self.path / "kept-as-base"

    @property
    def prepared(self) -> Path:
        return self.path / "prepared.json"

    @property
    def inherited(self) -> Path:
        """The prompts that a clone holds out because its parent did, which may be deleted since."""
        return self.path / "inherited.json"

    def inherited_prompts(self) -> list[int]:
        return json.loads(self.inherited.read_bytes()) if self.inherited.exists() else []

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def kept_steps(self) -> list[int]:
        """A checkpoint gets its name only when it is whole."""
        return self.steps_named("step")

    def steps_named(self, prefix: str) -> list[int]:
        """Of the folders called `prefix-N` among the checkpoints. Anything else there is somebody's own."""
        names = (path.name for path in self.checkpoints.glob(f"{prefix}-*") if path.is_dir())
        found = (re.fullmatch(rf"{prefix}-([1-9][0-9]*)", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    @property
    def result(self) -> Path:
        return self.path / "result"

    def write_spec(self, spec: Spec) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "job.json").write_text(spec.model_dump_json(indent=2), encoding="utf-8")

    def read_spec(self) -> Spec:
        return TypeAdapter(Spec).validate_json((self.path / "job.json").read_bytes())

    def append(self, event: JobEvent) -> None:
        # The leading newline ends any half line that a killed worker left.
        with self.events.open("a") as file:
            file.write(f"\n{event.as_line()}\n")

    def read(self, offset: int = 0) -> Iterator[tuple[JobEvent, int]]:
        """Whole events from a byte offset on, each with the offset of the next."""
        for fields, end in self._lines(offset):
            try:
                event = EVENTS.validate_python(fields)
            except ValidationError:
                text = f"The worker reported something that this Tuneloft cannot read: {str(fields)[:200]}"
                event = NoteEvent(text=text, level="warning", fix=None)
            yield event, end

    def _lines(self, offset: int) -> Iterator[tuple[Any, int]]:
        """A line still being written is left for the next call."""
        if not self.events.exists():
            return
        with self.events.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                with contextlib.suppress(ValueError):
                    yield json.loads(line), offset
