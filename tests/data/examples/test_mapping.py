"""Layouts, conversations and templates."""

import json
from collections import Counter

import pytest
from data_helpers import CASES, assistant, call, exchange, show, system, table_of, user

from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import preview
from tuneloft.data.samples import SAMPLES, find_sample
from tuneloft.errors import InputError

QUOTE = {"quote": "Be kind.", "Author Name": "Anon", "tags": ["life", "love"], "year": None}


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"Instruction": "Q", "Context": "C", "Response": "A", "category": "x"}, exchange("Q\n\nC", "A")),
        ({"context": "C", "question": "Q", "answer": "A"}, exchange("Q\n\nC", "A")),
        ({"instruction": "Q", "input": None, "output": "A", "text": "Q A"}, exchange("Q", "A")),
        ({" INPUT ": "Q", "Output:": "A"}, exchange("Q", "A")),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, exchange("Q", "A")),
        ({"prompt": "Q", "completion": '{"role": "user"}'}, exchange("Q", '{"role": "user"}')),
        ({"prompt": "Q", "completion": {"city": "Oslo"}}, exchange("Q", '{"city": "Oslo"}')),
        ({"prompt": "Q", "messages": [user("Q"), assistant("A")]}, exchange("Q", "A")),
        (
            {"system": "S", "prompt": "Q", "response": "A"},
            {"messages": [system("S"), user("Q"), assistant("A")]},
        ),
        (
            {"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]]},
            {"messages": [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]},
        ),
        ({"messages": str(user("Q")).join("[\n") + f" {assistant('A')}]"}, exchange("Q", "A")),
        ({"chat": [{"role": "Ｕｓｅｒ", "text": "Q"}, {"role": "AI:", "text": "A"}]}, exchange("Q", "A")),
        ({"id": 4, "url": "x", "Text": "T"}, {"text": "T"}),
    ],
)
def test_recognised_layouts(row, example, read):
    assert read(row)["examples"] == [example]


def test_rows_of_one_file_may_differ_in_spelling_and_layout(read):
    rows = [{"question": "Q", "answer": "A"}, {"Question": "Q", "Answer": "A"}, exchange("Q", "A")]
    assert read(*rows)["examples"] == [exchange("Q", "A")] * 3


@pytest.mark.parametrize(
    "row", [{"text": "Where is my card?", "category": "card"}, {"dialogue": "A", "gist": "B"}]
)
def test_a_label_beside_a_text_is_not_silently_ignored(row, read):
    prompt, answer = row
    with pytest.raises(InputError, match=f'not recognised.*"{{{prompt}}}".*"{{{answer}}}".*task: text'):
        read(row)


def test_openai_calls_have_their_arguments_parsed(read):
    function = {"name": "add", "arguments": '{"a": 1, "b": 0.5}'}
    tools = [{"type": "function", "function": {"name": "add"}}]
    result = {"role": "tool", "content": "1.5", "tool_call_id": "c1"}
    asked = assistant(None, tool_calls=[{"id": "c1", "type": "function", "function": function}])
    parsed = assistant("", tool_calls=[{"id": "c1", **call("add", a=1, b=0.5)}])
    assert read({"messages": [user("Add"), asked, result], "tools": tools})["examples"] == [
        {"messages": [user("Add"), parsed, result], "tools": tools}
    ]


def test_sharegpt_calls_and_tools(read):
    turns = [("human", "Add"), ("function_call", '{"name": "add", "arguments": {"a": 1}}')]
    turns += [("observation", '{"sum": 1}'), ("gpt", "One.")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    (example,) = read(row | {"tools": json.dumps([{"name": "add"}])})["examples"]
    assert example["tools"] == [{"type": "function", "function": {"name": "add"}}]
    assert example["messages"] == [
        user("Add"),
        assistant("", tool_calls=[call("add", a=1)]),
        {"role": "tool", "content": '{"sum": 1}'},
        assistant("One."),
    ]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([user("Q"), {"role": "narrator", "content": "A"}], 'role "narrator" is unknown'),
        ([user([{"type": "image_url", "image_url": {}}]), assistant("A")], "image"),
        (
            [user("Q"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": "{a"}}])],
            "arguments",
        ),
        ([assistant("A")], "No prompt"),
        ([user(" "), assistant("A")], "prompt is empty"),
        ("__import__('os')", "cannot be read"),
        (["Q", "A"], "not a list of turns"),
        (None, "conversation is empty"),
        ([user("Q"), assistant("A")] * 501, "over 1,000 turns"),
    ],
)
def test_an_unusable_conversation_says_why(messages, reason, read):
    (skip,) = read(exchange("Q", "A"), {"messages": messages})["skipped"]
    assert skip["row"] == 2
    assert reason in skip["reason"]


def test_preference_pairs(read):
    turn = {"from": "human", "value": "Q"}
    for row in (
        {"prompt": "Q", "chosen": "Good", "rejected": "Bad"},
        {"conversations": [turn], "chosen": {"from": "gpt", "value": "Good"}, "rejected": assistant("Bad")},
    ):
        document = read(row, row | {"rejected": ""})
        pair = {"prompt": [user("Q")], "chosen": [assistant("Good")], "rejected": [assistant("Bad")]}
        assert document["examples"] == [pair]
        assert document["skipped"] == [{"row": 2, "reason": "The answer is empty."}]
        assert read(row, task="sft")["examples"] == [exchange("Q", "Good")]


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("Quote about: {tags}", "Quote about: life, love"),
        ("{QUOTE} - {author name}{year}", "Be kind. - Anon"),
        ('{"said": {"by": "{Author Name}"}}', '{"said": {"by": "Anon"}}'),
        ('{{"quote": "{quote}"}} {{quote}}', '{"quote": "Be kind."} {quote}'),
        ("{% if x %} $HOME %s \\1 { {quote}", "{% if x %} $HOME %s \\1 { Be kind."),
    ],
)
def test_templates_substitute(template, filled, read):
    assert read(QUOTE, prompt="Say it", answer=template)["examples"] == [exchange("Say it", filled)]


def test_a_column_is_found_however_its_accents_are_stored(read):
    assert read({"cafe\u0301": "A"}, prompt="Q", answer="{caf\u00e9}")["examples"] == [exchange("Q", "A")]


def test_a_cell_is_never_read_as_a_template(read):
    assert read({"a": "{b}", "b": "{a}"}, prompt="{a}", answer="{b}")["examples"] == [exchange("{b}", "{a}")]


@pytest.mark.parametrize("field", ["{qoute}", "{quote.__class__}", "{quote[0]}", "{quote!r}", "{quote:>9}"])
def test_anything_but_a_column_is_refused_with_the_near_miss(field, read):
    with pytest.raises(InputError, match=r"no such column. Did you mean \{quote\}"):
        read(QUOTE, prompt="Say it", answer=field)


def test_an_answer_template_over_blank_cells_is_no_answer(read):
    document = read(QUOTE, QUOTE | {"quote": " "}, prompt="{tags}", answer="Well: {quote}")
    assert document["skipped"] == [{"row": 2, "reason": "The answer is empty."}]


def test_one_template_changes_one_part_of_a_layout(read):
    (example,) = read(
        {"question": "Q", "answer": "A", "topic": "T"}, system="On {topic}", answer="{answer}!"
    )["examples"]
    assert example["messages"] == [system("On T"), user("Q"), assistant("A!")]
    with pytest.raises(InputError, match="answer template is missing"):
        read(QUOTE, prompt="{quote}")


def test_plain_text_from_any_table(read):
    assert read(QUOTE, task="text", prompt="“{quote}”")["examples"] == [{"text": "“Be kind.”"}]
    assert read({"id": 123456789012, "body": "A story.", "by": "Al"}, task="text")["examples"] == [
        {"text": "A story."}
    ]
    with pytest.raises(InputError, match=r"3 rows: The answer is empty.*task: text"):
        show(CASES / "qa_all_answers_blank.csv")
    assert show(CASES / "qa_all_answers_blank.csv", task="text")["examples"][0] == {
        "text": "What is a fjord?"
    }


def test_the_preview_proposes_templates_and_reports_mistakes(tmp_path):
    rows = [
        {"id": i, "informal": "gonna go", "formal": "going to go" * (i > 0), "set": "a"} for i in range(9)
    ]
    table = table_of(tmp_path, rows)
    first = preview(table, Mapping())
    assert not first.recognised
    assert first.proposal == Mapping(prompt="{informal}", answer="{formal}")
    second = preview(table, first.proposal, limit=2)
    assert [example.row for example in second.examples] == [2, 3]
    assert (second.error, second.task, second.skipped[0].row) == (None, "sft", 1)
    wrong = preview(table, Mapping(prompt="{informal}", answer="{fromal}"))
    assert wrong.error_field == "answer"
    assert "{formal}" in wrong.error


def test_the_sample_is_balanced_and_has_no_repeats():
    document = show(find_sample(SAMPLES[0].address).path)
    prompts, answers = zip(
        *([turn["content"] for turn in row["messages"]] for row in document["examples"]), strict=True
    )
    assert document["skipped"] == []
    assert len(set(prompts)) == 300
    assert list(Counter(answers).values()) == [60] * 5
    assert find_sample("rows.csv") is None
    with pytest.raises(InputError, match="sample:support-tickets"):
        find_sample("sample:../other")
