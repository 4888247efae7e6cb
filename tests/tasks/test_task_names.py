"""Code asks a task what is true of it. Only the task's own files know it by name."""

import re
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

import pytest

import tuneloft
from tuneloft.data.tokens.encoders import Encoder
from tuneloft.recipe import Recipe
from tuneloft.tasks import TASKS, TaskName, task_named

PACKAGE, WEB = Path(tuneloft.__file__).parent, Path(files("tuneloft.web"))
# "text" is also a column, a kind of input and a key of most events, so it counts only beside `task`.
# An argument's default compares nothing.
NAMED = re.compile(
    r"""(?<!TaskName = )["'](?:{})["']|\b(?:{})\s*:\s*["'\[{{(]|task\W* (?:[=!]==?|in) \W*text\b""".format(
        *["|".join(TASKS.keys() - {"text"})] * 2
    )
)


def file_of(dotted):
    return PACKAGE.joinpath(*dotted.partition(":")[0].split(".")[1:]).with_suffix(".py")


def test_no_other_file_names_a_task():
    own = {file_of(path) for task in TASKS.values() for path in (task.trainer, task.encoder)}
    sources = {*PACKAGE.rglob("*.py"), *WEB.glob("templates/**/*.html"), *WEB.glob("static/*.js")} - own
    found = [
        f"{file}:{number}: {line.strip()}"
        for file in sorted(sources)
        if file.parent not in (PACKAGE / "tasks", PACKAGE / "_moved")
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if NAMED.search(line)
    ]

    assert len(sources) > 200
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("line", "is_named"),
    [
        ('if task == "dpo":', True),
        ("{% if 'grpo' in tasks %}", True),
        ('const units = { grpo: "answers" };', True),
        ('if audit.task != "text":', True),
        ('if task in ("text", other):', True),
        ('if chunk.kind == "text":', False),
        ('def size(task: TaskName = "sft"):', False),
        ('"Set `task: grpo`."', False),
    ],
)
def test_a_name_is_caught_however_it_is_compared(line, is_named):
    assert bool(NAMED.search(line)) == is_named


def test_a_recipe_takes_every_task_and_no_other():
    assert list(TASKS) == list(get_args(TaskName))


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_all_that_a_task_points_to_is_there(task):
    charts = task.charts(Recipe(model="m", dataset="d"))

    assert issubclass(resolve_name(task.encoder), Encoder)
    # Read and not imported, which would load torch.
    assert f"class {task.trainer.partition(':')[2]}(" in file_of(task.trainer).read_text()
    assert {*task.settings} <= Recipe.model_fields.keys()
    assert [chart.key for chart in charts[0]] == [task.main_metric]
    assert {*task.metrics} <= {chart for row in charts for chart in row}


def test_a_task_that_is_not_known_yet_passes_for_supervised_learning():
    assert [task_named(name).name for name in (None, "", "dpo")] == ["sft", "sft", "dpo"]
