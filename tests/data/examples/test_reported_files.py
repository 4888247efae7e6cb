"""Files that were misread, each against its right value. Those about tokens are tested elsewhere."""

import json
from pathlib import Path

import pytest
from data_helpers import assistant, exchange, show, user

from tuneloft.grading.text import correct_number

REPORTED = Path(__file__).parents[1] / "reported"
EXPECTED = json.loads((REPORTED / "expected.json").read_bytes())
SCORED = {"reward_reference.jsonl", "reward_text.jsonl"}
ABOUT_TOKENS = {name for name, case in EXPECTED.items() if {"template", "model"} & case.keys()} - {
    "hermes.jsonl"
}


def answers(document):
    return [example["messages"][-1]["content"] for example in document["examples"]]


def column_dropped(document):
    reply = assistant("No.", reasoning_content="7 times 13 is 91.")
    assert document["examples"][0] == {"messages": [user("Is 91 prime?"), reply]}


def three_columns(document):
    prompt = "Answer from the note.\n\nWhen is the fair?\n\nThe fair is on Friday."
    assert document["examples"] == [exchange(prompt, "Friday.")]


def solution_over_answer(document):
    assert document["examples"][0]["answer"] == "12"


def hermes(document):
    (example,) = document["examples"]
    assert json.dumps(example).count("Next high tide.") == 1
    assert example["messages"][3] == {"role": "tool", "content": '{"time": "14:05"}'}
    assert "lists the tools itself" in document["notes"][0]


def stray_quote(document):
    assert "lines that look like rows, in row 2." in document["notes"][0]


def formats(document):
    shown = ["$1,234.50", "1,234.50", "12.50 €", "9:30", "36:00", "1/2", "(555) 123-4567", "02134-0001", "3"]
    assert answers(document) == shown
    assert [skip["reason"].split()[-4] for skip in document["skipped"]] == ["#N/A.", "#REF!."]


def merged(document):
    first, *others = (example["messages"][0] for example in document["examples"])
    assert (first["role"], others) == ("system", [first] * 2)


def nul_tail(document):
    assert answers(document) == ["a"] * 20
    assert [(skip["row"], "zero bytes" in skip["reason"]) for skip in document["skipped"]] == [(21, True)]


# Where the right value is given in words.
CHECKS = [column_dropped, three_columns, solution_over_answer, hermes, stray_quote, formats, merged, nul_tail]


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - SCORED - ABOUT_TOKENS))
def test_a_reported_file_gives_its_right_value(name):
    case = EXPECTED[name]
    document = show(REPORTED / name, task=case.get("args", [None])[-1])

    if "examples" in case:
        assert document["examples"] == case["examples"]
        assert len(document["skipped"]) == case.get("skipped_rows", 0)
    else:
        next(check for check in CHECKS if check.__name__ == Path(name).stem)(document)


def test_reported_answers_get_their_scores():
    rows = [
        json.loads(line) for name in sorted(SCORED) for line in (REPORTED / name).read_bytes().splitlines()
    ]

    assert [correct_number([row["try"]], row["answer"])[0] for row in rows] == [row["score"] for row in rows]
