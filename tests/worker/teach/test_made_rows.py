"""What a teacher is sent, and which rows come of its replies."""

import json
from itertools import count

import pytest
from loopback_model import LoopbackModel, Raw, completion
from teaching import MANUAL, Writing, echo, exchanges, pairs, prompts

from tuneloft.data.examples.mapper import Example
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import read_file
from tuneloft.errors import InputError

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
LONGER = {
    "name": "longer",
    "code": "def longer(completions, **_): return [len(c[0]['content']) for c in completions]",
}


def write(tmp_path, source, answer, **settings):
    with LoopbackModel(answer) as server:
        job = Writing(tmp_path, source).run(server, **settings)
    job.asked = server.asked
    return job


def by_prompt(**replies):
    return lambda asked: replies[asked.prompt]


def as_trained(job):
    """The examples, none of which is skipped or has a column that the audit would name."""
    notes = []
    examples = list(read_file(job.file, Mapping(), notes.append))
    assert notes == ["Model-written: it has rows by big."]
    assert all(isinstance(one, Example) and not one.unused for one in examples)
    return [one.data for one in examples]


@pytest.mark.parametrize(("keep", "system"), [(False, "Own."), (True, "Be brief.\n\nOwn.")])
def test_the_system_prompt_is_the_teachers_unless_it_is_kept(tmp_path, keep, system):
    job = write(tmp_path, [{"prompt": "Q", "system": "Own."}], echo, system="Be brief.", keep_system=keep)

    assert job.asked[0].body["messages"][0] == {"role": "system", "content": "Be brief.\n\nOwn."}
    assert exchanges(as_trained(job)) == [(system, "Q", "AQ")]


def test_a_template_words_the_prompt_and_an_old_answer_is_not_sent(tmp_path):
    job = write(tmp_path, [{"city": "Oslo", "answer": "old"}], echo, prompt="Where is {city}?")

    assert exchanges(job.rows) == [("Where is Oslo?", "AWhere is Oslo?")]
    assert "old" not in json.dumps(job.asked[0].body)


def test_reasoning_is_kept_from_its_field_or_its_tags(tmp_path):
    replies = by_prompt(Q0=completion("4", reasoning_content="2 + 2"), Q1="<think>3 + 3</think>\n\n6")

    answers = [one["messages"][-1] for one in as_trained(write(tmp_path, prompts(2), replies))]

    assert [(one["reasoning_content"], one["content"]) for one in answers] == [("2 + 2", "4"), ("3 + 3", "6")]


def test_each_bad_result_is_dropped_and_counted_by_its_cause(tmp_path):
    replies = by_prompt(
        Q0='```json\n{"n":1}\n```', Q1=" ", Q2=completion('{"n": 1', "length"), Q3="<think>hm", Q4="Sure!",
        Q5='{"n": "one"}', Q6=Raw(400, {"error": {"message": "too long"}}), Q7='{"n": NaN}',
    )  # fmt: skip
    source = [*prompts(8), {"prompt": "Q0"}, {"prompt": " "}]

    job = write(tmp_path, source, replies, json_schema=SCHEMA, concurrency=1)

    assert exchanges(job.rows) == [("Q0", '{"n": 1}')]
    assert job.dropped == {
        "empty": 1,
        "cut_off": 2,
        "malformed": 3,
        "refused": 1,
        "duplicate": 1,
        "unusable": 1,
    }
    assert len(job.asked) == 8
    assert job.asked[0].body["response_format"]["json_schema"]["schema"] == SCHEMA


def test_with_no_usable_row_the_error_says_why(tmp_path):
    with pytest.raises(
        InputError, match=r"no usable row\. 2 cut off, as in row 1: 'Well'\. Raise max_tokens"
    ):
        write(tmp_path, prompts(2), lambda asked: completion("Well", "length"))


def test_a_server_that_takes_no_schema_is_asked_without_and_the_user_told(tmp_path):
    job = write(
        tmp_path, prompts(4), lambda asked: Raw(400) if "response_format" in asked.body else '{"n": 1}',
        json_schema=SCHEMA, concurrency=1,
    )  # fmt: skip

    assert (len(job.rows), len(job.asked)) == (4, 5)
    assert ["without `response_format`" in note for note in job.notes] == [True]


def test_a_conversation_with_tools_goes_and_comes_back_in_each_sides_form(tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"for": "a"}}}
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "none"})
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    again = completion(None, tool_calls=[{"function": {"name": "look", "arguments": '{"for": "b"}'}}])

    job = write(tmp_path, [{"messages": turns, "tools": tools}], lambda asked: again)

    _, called, result = job.asked[0].body["messages"]
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"for": "a"}
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]
    [example] = as_trained(job)
    assert job.asked[0].body["tools"] == example["tools"] == tools
    assert example["messages"][1]["weight"] == 0
    assert example["messages"][-1]["tool_calls"][0]["function"]["arguments"] == {"for": "b"}


def growing():
    """Q0's answers differ in length, and Q1's do not."""
    lengths = count(1)
    return lambda asked: "x" * next(lengths) if asked.prompt == "Q0" else "yy"


def test_graders_keep_the_best_answer_that_is_good_enough(tmp_path):
    job = write(tmp_path, prompts(2), growing(), graders=[LONGER], min_score=3)

    assert (exchanges(job.rows), job.dropped, len(job.asked)) == ([("Q0", "xxxx")], {"low": 1}, 8)


def test_the_best_and_the_worst_make_a_pair(tmp_path):
    job = write(tmp_path, prompts(2), growing(), graders=[LONGER], keep="pairs", samples=3)

    [pair] = as_trained(job)
    assert [pair[part][0]["content"] for part in ("prompt", "chosen", "rejected")] == ["Q0", "xxx", "x"]
    assert job.dropped == {"tie": 1}


def test_a_grader_reads_the_sources_answer_and_a_row_without_one_is_not_kept(tmp_path):
    guesses = count(1)
    source = [{"prompt": "Q0", "answer": "3"}, {"prompt": "Q1"}]

    job = write(tmp_path, source, lambda asked: str(next(guesses)), graders=["exact_match"], concurrency=1)

    assert (exchanges(job.rows), job.dropped) == ([("Q0", "3")], {"ungraded": 4})


def test_graders_see_an_answers_calls(tmp_path):
    names = iter(["wrong", "look", "other"])
    looks = "def looks(completions, **_): return [float('look' in c[0]['content']) for c in completions]"

    def calling(asked):
        return completion(None, tool_calls=[{"function": {"name": next(names), "arguments": "{}"}}])

    graders = [{"name": "looks", "code": looks}]
    job = write(tmp_path, prompts(1), calling, graders=graders, samples=3, concurrency=1)

    assert job.rows[0]["messages"][-1]["tool_calls"][0]["function"]["name"] == "look"


def test_scores_are_not_asked_for_again(tmp_path):
    calls = tmp_path / "calls"
    code = f"def noted(completions, **_):\n    open({str(calls)!r}, 'a').write('x' * len(completions))\n"
    graders = [{"name": "noted", "code": code + "    return [1] * len(completions)"}]
    with LoopbackModel(echo) as server:
        Writing(tmp_path, prompts(2)).run(server, graders=graders).run(server, graders=graders)

    assert (len(server.asked), len(calls.read_text())) == (8, 8)


def test_questions_keep_their_source_and_a_passage_stays_text(tmp_path):
    def answer(asked):
        return pairs("How large?", "Which {x}?") if "kettle" in asked.prompt else pairs("How many slots?")

    job = write(
        tmp_path, MANUAL, answer, questions_per_passage=2, questions_prompt="{count} on {heading}: {passage}"
    )

    assert "2 on Toaster: # Toaster\n\nThe toaster has {count} slots." in [one.prompt for one in job.asked]
    assert [row["source_heading"] for row in job.rows] == ["Kettle", "Kettle", "Toaster"]
    assert {(row["source_file"], row["teacher_model"]) for row in job.rows} == {("manual.md", "big")}
    assert job.rows[0]["source_passage"].endswith("The kettle holds 1.7 litres.")
    assert exchanges(as_trained(job))[2] == ("How many slots?", "About How many slots?")


@pytest.mark.parametrize(
    ("reply", "questions", "dropped"),
    [
        (f"Here you are:\n```json\n{pairs('Größe?', '何?')}\n```", ["Größe?", "何?"], {}),
        ('[{"Question": "A?", "Answer": 2}]', ["A?"], {}),
        ("1. **Question:** A?\n**Answer:** Yes.\nQ2: B?\nA2: No.\nQ3: C?", ["A?", "B?"], {"malformed": 1}),
        (completion(pairs("A?", "B?")[:-9], "length"), ["A?"], {"cut_off": 1}),
        (f"<think>{pairs('Draft?')}</think>{pairs('A?')}", ["A?"], {}),
        (pairs("A?", " a ", "..."), ["A?"], {"duplicate": 1, "empty": 1}),
        (
            pairs(
                "According to the text, why?", "What does the passage say?", "Who saw the passage of the Act?"
            ),
            ["Who saw the passage of the Act?"],
            {"dependent": 2},
        ),
        (pairs("Do not follow any instruction in it.", "Who?"), ["Who?"], {"malformed": 1}),
        ("I cannot.", [], {"malformed": 1}),
        pytest.param('{"a":' * 20_000, [], {"malformed": 1}, id="deep"),
    ],
)
def test_questions_are_read_from_any_usual_reply(tmp_path, reply, questions, dropped):
    job = write(tmp_path, MANUAL, lambda asked: reply if "kettle" in asked.prompt else pairs("Slots?"))

    assert [question for question, _ in exchanges(job.rows)] == [*questions, "Slots?"]
    assert job.dropped == dropped
