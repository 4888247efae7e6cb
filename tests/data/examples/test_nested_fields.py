import json

import pytest

from tuneloft.errors import InputError

ROW = {"asked": {"text": "Why?"}, "reply": {"text": "Because.", "tags": ["a", "b"]}}


def answers(document):
    return [example["messages"][-1]["content"] for example in document["examples"]]


@pytest.mark.parametrize("as_text", [False, True], ids=["objects", "JSON in cells"])
@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("{reply.text}", "Because."),
        ("{Reply.Text} {reply.tags.0}{reply.tags[-1]}", "Because. ab"),
        ('{"said": "{reply.text}", "tags": {reply.tags}}', '{"said": "Because.", "tags": ["a", "b"]}'),
    ],
)
def test_a_template_reaches_into_a_cell(read, as_text, template, answer):
    row = {name: json.dumps(value) for name, value in ROW.items()} if as_text else ROW
    assert answers(read(row, row, prompt="{asked.text}", answer=template)) == [answer] * 2


def test_a_column_with_a_dot_in_its_name_comes_first(read):
    assert answers(read(ROW | {"reply.text": "Own."}, prompt="{asked.text}", answer="{reply.text}")) == [
        "Own."
    ]


def test_a_field_that_no_row_has_is_a_mistake(read):
    with pytest.raises(InputError, match=r'names \{reply.txt\}, but no row has that field.*"text"'):
        read(ROW, ROW, prompt="{asked.text}", answer="{reply.txt}")


def test_missing_and_unused_fields_are_told(read):
    document = read(ROW, ROW | {"reply": {"score": 3}}, prompt="{asked.text}", answer="So: {reply.text}")
    assert answers(document) == ["So: Because."]
    assert [skip["row"] for skip in document["skipped"]] == [2]
    assert document["notes"] == ["The field {reply.tags} is not used (row 1)."]
    document = read(ROW, ROW | {"asked": {}}, prompt="{reply} {asked.text}", answer="{reply.text}")
    assert document["notes"] == ["{asked.text} is missing, and is left empty (row 2)."]
