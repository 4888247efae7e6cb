"""Replies as teachers write them where no server holds them to a schema, and prompts as people list them."""

import json

import pytest
from loopback_model import LoopbackModel
from teaching import Writing, echo, exchanges

from tuneloft.data.importing import import_file
from tuneloft.openai_client import EndpointReply
from tuneloft.worker.teach.interface import text_and_reasoning
from tuneloft.worker.teach.replies import json_in, pairs_in


@pytest.mark.parametrize(
    "reply",
    ['```JSON\n{"n": 1}\n```', 'Here {it} is:\n```json\n{"n": 1}\n```\nMore?', 'The answer is {"n": 1}.'],
)
def test_json_is_found_in_a_fence_or_among_words(reply):
    assert json_in(reply) == {"n": 1}


@pytest.mark.parametrize("reply", ['Either {"n": 1} or {"n": 2}.', "```\n1\n```\nor\n```\n2\n```", "No."])
def test_no_guess_is_made_between_two_values(reply):
    with pytest.raises(ValueError, match="line"):
        json_in(reply)


def test_backslashes_of_latex_and_paths_are_no_escapes():
    answer = r"$\frac{1}{2} \times \beta \neq \(x\)$ in C:\Users"

    assert pairs_in(f'{{"q": "Why?", "a": "{answer}"}}') == [("Why?", answer)]


def test_latex_that_happens_to_be_valid_json_is_kept():
    assert json_in(r'{"a": "\frac{1}{2}\nof it"}') == {"a": "\\frac{1}{2}\nof it"}


def test_json_that_is_escaped_rightly_is_unchanged():
    value = {"text": 'a\\frac "b"\nnext\tthen\r\n\\\\ é ```c```', "raw": "a\rb\fc\bd"}

    assert json_in(json.dumps(value)) == json_in(f"```json\n{json.dumps(value)}\n```") == value


@pytest.mark.parametrize(
    ("last", "kept"),
    [
        ("No.\n\nHope that helps!", "No."),
        ("These:\n\n- a", "These:\n\n- a"),
        ("No.\n\nUnless it is late.\n\nLet me know if you need more.\n", "No.\n\nUnless it is late."),
    ],
)
def test_rules_and_farewells_are_no_part_of_an_answer(last, kept):
    reply = f"Q: A?\nA: Yes.\n\n---\n\nQ: B?\nA: {last}"

    assert [answer for _, answer in pairs_in(reply)] == ["Yes.", kept]


@pytest.mark.parametrize("reply", ["<thinking>2 + 2</thinking>\n4", "[THINK]2 + 2[/THINK]4"])
def test_reasoning_may_have_other_tags(reply):
    assert text_and_reasoning(1, EndpointReply(text=reply)) == ("4", "2 + 2")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("My card is lost\nI moved\n", {1: "My card is lost", 2: "I moved"}),
        ("Dear shop,\nit broke.\n\nI moved\n", {1: "Dear shop,\nit broke.", 4: "I moved"}),
    ],
)
def test_a_text_file_has_a_prompt_in_each_line_or_each_paragraph(tmp_path, text, rows):
    job = Writing(tmp_path, [{"prompt": "Unused"}])
    (file := tmp_path / "prompts.txt").write_text(text)
    job.table = tmp_path / "lines"
    import_file(file, job.table)
    with LoopbackModel(echo) as server:
        job.run(server)

    assert exchanges(job.rows) == [(prompt, f"A{prompt}") for prompt in rows.values()]
    assert [row["source_row"] for row in job.rows] == list(rows)
