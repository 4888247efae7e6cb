"""`JobFolder.emit` and `read_events`, from before events had types."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..protocol.events import FailedEvent, JobEvent

# That module imports this one, to give its class these members.
if TYPE_CHECKING:
    from ..protocol.job_folder import JobFolder

EventKind = Literal[
    "progress",
    "note",
    "engine",
    "metric",
    "evaluation",
    "samples",
    "checkpoint",
    "rewind",
    "listening",
    "finished",
    "stopped",
    "failed",
]


@dataclass(frozen=True)
class Event:
    kind: EventKind
    data: dict[str, Any]
    end: int


class _UncheckedEvent(JobEvent, extra="allow"):
    pass


def emit(self: "JobFolder", kind: EventKind, **data: Any) -> None:
    # The folder of a rank other than the first passes on only a failure, which it knows by its class.
    is_failure = kind == "failed" and data.keys() == {"message", "bad_input"}
    self.append(FailedEvent(**data) if is_failure else _UncheckedEvent(kind=kind, **data))


def read_events(self: "JobFolder", offset: int = 0) -> Iterator[Event]:
    if not self.events.exists():
        return
    with self.events.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                data = json.loads(line)
            except ValueError:
                continue
            yield Event(data.pop("kind"), data, offset)
