"""Events are typed, and lie on disk as they always have."""

import json
import math
import tarfile
from pathlib import Path

import pytest
from pydantic import ValidationError

from tuneloft.protocol.events import CheckpointEvent, MetricEvent, RewindEvent, StoppedEvent
from tuneloft.protocol.job_folder import JobFolder

RELEASED_HOME = Path(__file__).parents[1] / "promises" / "home-0.1.0.tar.xz"


@pytest.fixture
def folder(tmp_path):
    return JobFolder(tmp_path)


def test_lines_are_those_that_slurm_scripts_search_for(folder):
    folder.append(CheckpointEvent(step=3))
    folder.append(StoppedEvent())

    assert folder.events.read_text() == '\n{"kind": "checkpoint", "step": 3}\n\n{"kind": "stopped"}\n'


def test_released_events_are_read_whole(folder):
    with tarfile.open(RELEASED_HOME) as home:
        files = [home.extractfile(one).read() for one in home if one.name.endswith("events.jsonl")]
    folder.events.write_bytes(b"".join(files))
    written = [json.loads(line) for line in folder.events.read_text().splitlines() if line]

    assert {"metric", "evaluation", "engine", "finished", "stopped"} <= {one["kind"] for one in written}
    assert [json.loads(event.as_line()) for event, _ in folder.read()] == written


@pytest.mark.parametrize("figures", [{"loss": math.nan}, {"of_the_task": {"one": math.inf}}])
def test_a_number_that_is_not_finite_is_refused(folder, figures):
    with pytest.raises(ValueError, match="not JSON compliant"):
        folder.append(MetricEvent(step=1, **figures))


def test_a_misspelt_field_is_refused():
    with pytest.raises(ValidationError, match="steps"):
        CheckpointEvent(step=1, steps=2)


def test_half_lines_are_passed_over_and_reading_goes_on_from_an_offset(folder):
    folder.events.write_text('{"kind": "checkp')
    folder.append(CheckpointEvent(step=1))
    folder.append(RewindEvent(step=1))
    with folder.events.open("a") as file:
        file.write('{"kind": "stopped"}')

    (first, end), (second, _) = folder.read()

    assert (first, second) == (CheckpointEvent(step=1), RewindEvent(step=1))
    assert [event for event, _ in folder.read(end)] == [second]


def test_an_unknown_event_becomes_a_warning(folder):
    folder.events.write_text('{"kind": "weather"}\n')

    [(note, _)] = folder.read()

    assert note.level == "warning" and "weather" in note.text
