"""A new task needs no change to the planner, the store or the pages."""

import json
import sys
from array import array

import made_up_task
import numpy as np
import stand_ins
from studio_process import StudioProcess

from tuneloft.models.shape import ModelShape
from tuneloft.planning.cards import CARDS
from tuneloft.planning.planner import make_plan
from tuneloft.planning.search import Work
from tuneloft.protocol.events import MetricEvent
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.recipe import Recipe
from tuneloft.tasks import TASKS


def test_its_defaults_are_in_the_plan(monkeypatch):
    monkeypatch.setitem(TASKS, "rhyme", made_up_task.Rhyme())
    shape, lengths = ModelShape("llama", 30, 576, 1536, 576, 192, 49152, tied=True), np.full(100, 50)
    work = Work(Recipe(model="m", dataset="d"), shape, CARDS["t4"].device, lengths, 0.5, lengths[:5], "rhyme")

    plan = make_plan(work)

    choices = {choice.setting: (choice.value, choice.reason) for choice in plan.choices}
    assert (plan.learning.total_steps, plan.learning.learning_rate) == (14, 0.03)
    assert choices["max_steps"] == ("14", "One for each line of a sonnet.")
    assert choices["beta"] == ("0.25", "Verse needs a loose rein.")


def test_its_metric_is_charted_on_the_run_page(tmp_path):
    with StudioProcess(tmp_path, command=[sys.executable, made_up_task.__file__]) as studio:
        recipe = stand_ins.scripted("sample:support-tickets", {"hold_at": 1}, task="rhyme")
        id = studio.client.post("/api/runs", json=recipe).raise_for_status().json()["id"]
        studio.wait_for_run(id, lambda run: run["step"])
        JobFolder(tmp_path / "jobs" / id).append(MetricEvent(step=2, loss=0.5, rhyme_share=0.75))
        studio.wait_for_run(id, lambda run: run["step"] == 2)
        page, curves = (studio.client.get(f"/runs/{id}{part}").raise_for_status() for part in ("", "/curves"))

    keys = json.loads(curves.headers["X-Columns"])
    newest = dict(zip(keys, array("f", curves.content)[-len(keys) :], strict=True))
    assert 'data-chart="rhyme_share"' in page.text
    assert "Lines that rhyme" in page.text
    assert (newest["step"], newest["loss"], newest["rhyme_share"]) == (2, 0.5, 0.75)
