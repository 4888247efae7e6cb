"""`data show --model`: a file as a model would read it."""

import json

import pytest

TOOL = {"name": "tide", "description": "Next high tide.", "parameters": {"type": "object", "properties": {}}}
TURNS = [
    {"role": "user", "content": "Tide?"},
    {"role": "assistant", "content": "Where?"},
    {"role": "user", "content": "Hull."},
    {"role": "assistant", "content": "At two."},
]
OPENING = "<|im_start|>system\nBe brief.<|im_end|>\n"


@pytest.fixture
def file(tmp_path):
    rows = [{"messages": TURNS[:2]}, {"messages": TURNS[:1]}, {"messages": TURNS, "tools": [TOOL]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "rows.jsonl"


def test_the_document_has_each_sequence_and_each_finding(tuneloft, file, smol):
    status, out, _ = tuneloft("data", "show", file, "--model", smol, "--system", "Be brief.", "--json")

    document = json.loads(out)
    assert (status, list(document)) == (0, ["examples", "skipped", "notes", "rendered", "findings"])
    assert (len(document["examples"]), [skip["row"] for skip in document["skipped"]]) == (2, [2])
    first, second = document["rendered"]
    text = OPENING + "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\nWhere?<|im_end|>"
    assert first == {"row": 1, "text": text, "trained": "Where?<|im_end|>"}
    assert (second["row"], second["trained"]) == (3, "Where?<|im_end|>At two.<|im_end|>")
    assert [(list(finding), finding["rows"]) for finding in document["findings"]] == [
        (["text", "rows"], [2]),
        (["text", "rows"], [3]),
    ]
    assert "`chat_template: qwen2.5`" in document["findings"][1]["text"]


def test_the_plain_output_follows_the_options(tuneloft, file, smol):
    options = ("--model", smol, "--chat-template", "qwen2.5", "--train-on", "last_answer")
    status, out, _ = tuneloft("data", "show", file, *options)

    shown = out.partition("Row 3, decoded from its tokens")[2]
    assert status == 0
    assert "Next high tide." in shown
    assert "  trained: At two.<|im_end|>\n" in shown
    assert "- Row 2: Rows with nothing to learn. The answer is missing." in shown
    assert "Row 3:" not in shown


def test_mistakes_are_named(tuneloft, file, smol):
    status, out, err = tuneloft("data", "show", file, "--model", smol, "--chat-template", "qwen2.6", "--json")
    assert (status, out) == (2, "")
    assert "Did you mean qwen" in err
    assert "--max-length needs a model" in tuneloft("data", "show", file, "--max-length", "64")[2]
