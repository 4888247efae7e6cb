"""The forms in which providers and other trainers keep their examples, and what is proposed for the rest."""

import json

import pytest
from data_helpers import assistant, call, exchange, system, table_of, user

from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import preview

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
ASKED, ANSWERED = user("Tide?"), assistant("Noon.")
HULL = {"port": "Hull"}


def with_a_call(result, identified=True, **more):
    made = {"id": "t1", **call("tide", **HULL)} if identified else call("tide", **HULL)
    told = {"role": "tool", "content": result} | ({"tool_call_id": "t1"} if identified else {}) | more
    return {
        "messages": [system("S"), ASKED, assistant("", tool_calls=[made]), told, ANSWERED],
        "tools": TOOLS,
    }


def node(role, text, *replies, **more):
    return {"role": role, "text": text, "replies": list(replies), **more}


FORMS = {
    "Anthropic": (
        {
            "system": [{"type": "text", "text": "S"}],
            "tools": [{"name": "tide", "input_schema": SCHEMA}],
            "messages": [
                ASKED,
                assistant([{"type": "tool_use", "id": "t1", "name": "tide", "input": HULL}]),
                user(
                    [
                        {
                            "type": "tool_result",
                            "tool_use_id": "t1",
                            "content": [{"type": "text", "text": "12"}],
                        }
                    ]
                ),
                ANSWERED,
            ],
        },
        with_a_call("12"),
    ),
    "Bedrock": (
        {
            "system": [{"text": "S"}],
            "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                user([{"text": "Tide?"}]),
                assistant([{"toolUse": {"toolUseId": "t1", "name": "tide", "input": HULL}}]),
                user([{"toolResult": {"toolUseId": "t1", "content": [{"json": {"at": 12}}]}}]),
                ANSWERED,
            ],
        },
        with_a_call('{"at": 12}'),
    ),
    "Vertex": (
        {
            "system_instruction": {"parts": [{"text": "S"}]},
            "tools": [{"functionDeclarations": [{"name": "tide", "parameters": SCHEMA}]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Tide?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": HULL}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 12}}}]},
                {"role": "model", "parts": [{"text": "Noon."}]},
            ],
        },
        with_a_call('{"at": 12}', identified=False, name="tide"),
    ),
    "LLaMA-Factory v1": (
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                system([{"type": "text", "value": "S"}]),
                ASKED,
                assistant([{"type": "tool_call", "value": json.dumps({"name": "tide", "arguments": HULL})}]),
                {"role": "tool", "content": [{"type": "text", "value": "12"}]},
                ANSWERED,
            ],
        },
        with_a_call("12", identified=False),
    ),
    "OpenAI Responses": (
        {
            "tools": [{"type": "function", "name": "tide", "parameters": SCHEMA}],
            "messages": [
                system("S"),
                user([{"type": "input_text", "text": "Tide?"}]),
                {"type": "function_call", "call_id": "t1", "name": "tide", "arguments": json.dumps(HULL)},
                {"type": "function_call_output", "call_id": "t1", "output": "12"},
                ANSWERED,
            ],
        },
        with_a_call("12"),
    ),
    "thinking blocks": (
        exchange("Q", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A"}]),
        {"messages": [user("Q"), assistant("A", reasoning_content="Hm.")]},
    ),
    "XTuner": (
        {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
        {"messages": [system("S"), user("Q"), assistant("A")]},
    ),
    "Claude's export": (
        {"chat_messages": [{"sender": "human", "text": "Q"}, {"sender": "assistant", "text": "A"}]},
        exchange("Q", "A"),
    ),
    "OpenAssistant": (
        {
            "message_tree_id": "1",
            "tree_state": "ready_for_export",
            "prompt": node(
                "prompter",
                "Q",
                node("assistant", "Spam", rank=0, deleted=True),
                node("assistant", "Worse", rank=2),
                node("assistant", "A", node("prompter", "More?"), rank=1),
            ),
        },
        exchange("Q", "A"),
    ),
    "SQuAD": (
        {"context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}},
        exchange("Q\n\nC", "A"),
    ),
    "turns under any name": ({"trajectory": [user("Q"), assistant("A")]}, exchange("Q", "A")),
    "input and context": (
        {"instruction": "Q", "input": "I", "context": "C", "output": "A"},
        exchange("Q\n\nI\n\nC", "A"),
    ),
    "a solution beside turns": ({"messages": [user("Q")], "solution": "A"}, exchange("Q", "A")),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_known_form_is_read(name, read):
    row, example = FORMS[name]
    assert read(row)["examples"] == [example]


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Q", "response": "Good", "rejected_response": "Bad"},
        {"prompt": "Q", "response_chosen": "Good", "response_rejected": "Bad"},
        {"question": "Q", "preferred_answer": "Good", "dispreferred_answer": "Bad"},
        exchange("Q", "Good") | {"rejected_messages": [user("Q"), assistant("Bad")]},
        {"messages": [user("Q")], "response": "Good", "rejected_response": "Bad"},
    ],
)
def test_pairs_under_other_names(row, read):
    pair = {"prompt": [user("Q")], "chosen": [assistant("Good")], "rejected": [assistant("Bad")]}
    assert read(row)["examples"] == [pair]


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "Q", "solution": "", "answer": "12"},
        {"prompt": [user("Q")], "reward_model": {"style": "rule", "ground_truth": "12"}},
        {"messages": [user("Q")], "solution": "12"},
        exchange("Q", "Three fours make 12.") | {"ground_truth": "12"},
        {"problem": "Q", "solution": "12", "answer": ""},
    ],
)
def test_rewards_get_the_short_answer(row, read):
    (example,) = read(row, task="grpo")["examples"]
    assert (example["messages"], example["answer"]) == ([user("Q")], "12")


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"request": "Q", "tools": "[{}] and a long list", "reply": "A"}, "{request}", "{reply}"),
        ({"ask": "Q", "rejected": "A long bad answer", "kept": "A"}, "{ask}", "{kept}"),
        (
            {"question": "Q", "distractor1": "Wrong", "support": "Why", "correct_answer": "A"},
            "{question}",
            "{correct_answer}",
        ),
        ({"entities": [{"name": "Al"}], "note": "Al came."}, "{note}", "{entities}"),
    ],
)
def test_a_proposal_passes_over_what_is_no_answer(row, prompt, answer, tmp_path):
    assert preview(table_of(tmp_path, [row] * 2), Mapping()).proposal == Mapping(prompt=prompt, answer=answer)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"message_id": "2", "parent_id": "1", "text": "Q", "role": "prompter"}, "single turn"),
        ({"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "b"}, "rival answers"),
        ({"prompt": [user("Q")], "data_source": "sums", "ability": "math"}, "task: grpo"),
        ({"custom_id": "1", "url": "/v1", "body": exchange("Q", "A")}, 'turns in "body"'),
    ],
)
def test_nothing_is_proposed_where_any_guess_would_train_rubbish(row, cause, tmp_path):
    shown = preview(table_of(tmp_path, [row]), Mapping())
    assert (shown.proposal, shown.examples) == (None, [])
    assert cause in shown.error
