"""A mark that says "do not learn this" is obeyed, and whatever is left out is named."""

import json

import pytest
from data_helpers import assistant, exchange, table_of, user

from tuneloft.data.examples.mapper import Mapper
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import preview

QA = {"question": "Q", "answer": "A"}
TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
LAST_ONLY = {"messages": [user("Q1"), assistant("A1", weight=0), user("Q2"), assistant("A2")]}


@pytest.mark.parametrize("task", [None, "sft", "text", "grpo"])
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "FALSE"),
        ("label", 1, 0),
        ("kto_tag", True, False),
        ("feedback", "👍", "👎"),
    ],
)
def test_a_row_marked_bad_is_skipped_and_the_file_is_named_for_what_it_is(column, good, bad, task, read):
    document = read(QA | {column: good}, QA | {column: bad}, task=task)
    assert len(document["examples"]) == 1
    assert [skip["row"] for skip in document["skipped"]] == [2]
    (note,) = document["notes"]
    assert "KTO" in note and "row 2" in note


def test_a_mark_is_obeyed_under_templates_too(read):
    rows = [{"q": "Q", "a": "A", "label": label} for label in (True, False)]
    assert len(read(*rows, prompt="{q}", answer="{a}")["skipped"]) == 1


@pytest.mark.parametrize(
    "mapping", [{"prompt": "{text}", "answer": "{label}"}, {"task": "text"}, {"task": "grpo"}]
)
def test_a_label_that_judges_no_answer_is_no_mark(mapping, read):
    assert read({"text": "T", "label": False}, {"text": "U", "label": True}, **mapping)["skipped"] == []


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": False}, {"loss_weight": 0.0}, {"weight": "0"}, {"masked": True}]
)
def test_a_marked_turn_is_context(mark, read):
    document = read({"messages": [TURNS[0], TURNS[1] | mark, *TURNS[2:]]})
    assert (document["examples"], document["notes"]) == ([LAST_ONLY], [])


def test_a_row_with_every_answer_marked_says_so(read):
    document = read(exchange("Q", "A"), {"messages": [user("Q"), assistant("A", loss=False)]})
    assert document["skipped"] == [{"row": 2, "reason": "Every answer is marked as not to be trained."}]


@pytest.mark.parametrize(
    "row", [{"messages": TURNS}, {"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]]}]
)
def test_only_the_last_answer_is_trained_on_request(row, read):
    assert read(row, train_on="last_answer")["examples"] == [LAST_ONLY]


@pytest.mark.parametrize("column", ["images", "audios", "video", "image_url"])
def test_a_row_with_media_beside_it_is_skipped(column, read):
    (skip,) = read(QA | {column: []}, QA | {column: ["a.bin"]})["skipped"]
    assert (skip["row"], f'"{column}"' in skip["reason"]) == (2, True)


@pytest.mark.parametrize(
    ("row", "mapping", "note"),
    [
        (QA | {"choices": ["A", "B"]}, {}, 'The column "choices" is not used.'),
        (QA | {"solution": "Long"}, {}, 'The column "answer" is not used.'),
        (exchange("Q", "A") | {"solution": "S", "id": 1}, {}, 'The columns "solution", "id" are not used.'),
        (QA | {"context": "C"}, {"prompt": "{question}?"}, 'The column "context" is not used.'),
        (QA | {"reasoning": "R"}, {"answer": "{answer}!"}, 'The column "reasoning" is not used.'),
        (QA | {"tools": [{"name": "f"}]}, {"task": "text"}, 'The column "tools" is not used.'),
        (
            QA | {"level": 1},
            {"task": "grpo"},
            'The column "level" is not used, except by rewards of your own.',
        ),
        (
            {"prompt": "Q", "chosen": "A", "rejected": "B"},
            {"task": "sft"},
            "The rejected answer is not used by this task (row 1).",
        ),
        (
            {"messages": [user("Q"), assistant("A", weight=0.5)]},
            {},
            'The key "weight" in a turn is not used (row 1).',
        ),
        (
            {"q": "Q", "a": ["x", "y"]},
            {"prompt": "{q}", "answer": "{a}"},
            "The answer template joins a list with commas, and does not keep it as JSON (row 1).",
        ),
        (QA | {"answer": "#REF!"}, {}, 'The cell in "answer" shows the error #REF! (row 1).'),
    ],
)
def test_what_is_left_out_is_named(row, mapping, note, read):
    assert read(row, **mapping)["notes"] == [note]


def test_a_column_that_only_some_rows_use_is_named_with_the_others(tmp_path):
    rows = [exchange("Q", "A") | {"prompt": prompt} for prompt in ("Q", "Other", "Another")]
    mapper = Mapper(table_of(tmp_path, rows), Mapping())
    for _ in range(2):
        assert [example.unused for example in mapper] == [(), ("prompt",), ("prompt",)]
        assert mapper.notes() == ['The column "prompt" is not used in 2 rows, from row 2 on.']


def test_the_preview_has_the_notes(tmp_path):
    shown = preview(table_of(tmp_path, [QA | {"topic": "T"}] * 9), Mapping(), limit=2)
    assert (len(shown.examples), shown.notes) == (2, ['The column "topic" is not used.'])


@pytest.mark.parametrize(
    ("cell", "text", "value"),
    [
        ('Al "Z" \\ é\nB', 'Al "Z" \\ é\nB', 'Al "Z" \\ é\nB'),
        ("True", "True", True),
        (False, "false", False),
        ("", "", None),
        (None, "", None),
        ("0.50", "0.50", 0.5),
        ("007", "007", "007"),
        ("NaN", "NaN", "NaN"),
        (["a", "b"], "a, b", ["a", "b"]),
        ("['a']", "['a']", ["a"]),
    ],
)
def test_a_template_that_is_json_gets_json_values(cell, text, value, read):
    template = '{"q": "{q}", "text": "<{x}>", "value": {x}}'
    (example,) = read({"q": "Q", "x": cell}, prompt="{q}", answer=template)["examples"]
    assert json.loads(example["messages"][1]["content"]) == {"q": "Q", "text": f"<{text}>", "value": value}


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ('{q}\n```json\n{"q": "{q}"}\n```', 'a"b\n```json\n{"q": "a\\"b"}\n```'),
        ('{"tags": [{tags}]}', '{"tags": ["x", "y"]}'),
        ('{"none": {none}}', '{"none": []}'),
        ("[{q}]", '[a"b]'),
        ('Say "{q}"', 'Say "a"b"'),
    ],
)
def test_only_the_json_in_a_template_is_escaped(template, filled, read):
    row = {"q": 'a"b', "tags": ["x", "y"], "none": []}
    assert read(row, prompt="Q", answer=template)["examples"] == [exchange("Q", filled)]


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_a_prompt_template_over_blank_cells_is_no_prompt(task, read):
    rows = [{"Message": text, "Team": "A"} for text in ("Hi", " ")]
    document = read(*rows, prompt="Classify: {Message}", answer="{Team}", task=task)
    assert document["skipped"] == [{"row": 2, "reason": "The prompt is empty."}]
