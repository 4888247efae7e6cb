"""A new layout is a row in a table and a small converter, and every task that can read it does."""

import pytest
from data_helpers import assistant, exchange, save, show, user

from tuneloft.data.examples import layouts
from tuneloft.data.examples.layouts import Converter

ROW = {"Riddle": "What has keys?", "solutions": ["A piano", "A map"]}


class RiddleConverter(Converter):
    def turns(self):
        return [user(self.parts["riddle"]), assistant(self.parts["solutions"][0])]


@pytest.mark.parametrize(
    ("task", "example"),
    [
        (None, exchange("What has keys?", "A piano")),
        ("text", {"text": "What has keys?\n\nA piano"}),
        ("grpo", {"messages": [user("What has keys?")], "answer": "A piano", "columns": ROW}),
    ],
)
def test_a_new_layout_is_read(tmp_path, monkeypatch, task, example):
    columns = {"riddle": ("riddle",), "solutions": ("solutions",)}
    riddles = layouts.KnownLayout("Riddles", "pair", RiddleConverter, columns)
    monkeypatch.setattr(layouts, "LAYOUTS", [*layouts.LAYOUTS, riddles])

    document = show(save(tmp_path, "rows.jsonl", [ROW]), task=task)

    assert document == {"examples": [example], "skipped": [], "notes": []}
