"""Preference pairs for DPO, and prompts for GRPO."""

import pytest
from data_helpers import assistant, exchange, system, table_of, user

from tuneloft.data.audit.report import finding_rows, view_row
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import preview
from tuneloft.data.records import Records
from tuneloft.errors import InputError
from tuneloft.grading.calls import read_calls

HISTORY = [user("One?"), assistant("First."), user("Two?")]
LONG = "one two " * 40
WORKED = "Half of 48 is 48/2 = <<48/2=24>>24.\n#### 24"


def pair(prompt="Q", chosen="Good.", rejected="Bad."):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def requests(prepared, use="train"):
    return list(Records(prepared.folder / use / "requests"))


@pytest.mark.parametrize(
    "row",
    [
        pair(HISTORY),
        pair("Two?", [*HISTORY, assistant("Good.")], [*HISTORY, assistant("Bad.")]),
        {"history": [["One?", "First."]], "Question": "Two?", "Chosen": "Good.", "Rejected": "Bad."},
        {
            "input": {"messages": HISTORY, "tools": []},
            "preferred_output": [assistant("Good.")],
            "non_preferred_output": [assistant("Bad.")],
        },
        {
            side: f"\n\nHuman: One?\n\nAssistant: First.\n\nHuman: Two?\n\nAssistant: {answer}"
            for side, answer in (("chosen", "Good."), ("rejected", "Bad."))
        },
    ],
)
def test_ways_to_write_one_pair(row, read):
    assert read(row)["examples"] == [pair(HISTORY, [assistant("Good.")], [assistant("Bad.")])]


def test_a_template_may_make_a_pairs_prompt(read):
    (example,) = read({"topic": "tea", "chosen": "A", "rejected": "B"}, prompt="On {topic}")["examples"]
    assert example == pair([user("On tea")], [assistant("A")], [assistant("B")])


@pytest.mark.parametrize(
    ("row", "mapping", "message"),
    [
        (exchange("Q", "A"), {"task": "dpo"}, 'needs the columns `chosen` and `rejected`.*"messages"'),
        (pair(), {"task": "dpo", "answer": "{chosen}"}, "Remove this template"),
        ({"chosen": "A", "rejected": "B"}, {}, "prompt is empty"),
        ({"riddle": "R"}, {"task": "grpo"}, '"riddle" is recognised as a prompt. Give a template'),
    ],
)
def test_a_table_that_does_not_fit_the_task_is_refused(row, mapping, message, read):
    with pytest.raises(InputError, match=message):
        read(row, **mapping)


def test_a_pair_is_two_rows_that_train_only_their_last_answers(prepare):
    prepared = prepare([pair(HISTORY), pair("Q", "Yes.", "No.")], train_on="everything")
    assert prepared.trained_texts() == [f"{text}<|im_end|>" for text in ("Good.", "Bad.", "Yes.", "No.")]
    asked = prepared.tokenizer.apply_chat_template(HISTORY, add_generation_prompt=True)["input_ids"]
    assert [ids[~mask].tolist() for ids, mask in (prepared.train[0], prepared.train[1])] == [asked, asked]
    assert (prepared.audit.task, prepared.audit.train_rows, prepared.found()) == ("dpo", 2, {})
    assert prepared.audit.notes == ["DPO learns from answers alone, so `train_on` has no effect."]


def test_supervised_training_takes_the_chosen_answer_alone(prepare):
    assert prepare([pair(HISTORY)], task="sft").trained_texts() == ["Good.<|im_end|>"]


def test_both_answers_are_audited_after_the_cut(prepare):
    # Here the prompt and the chosen answer fit, and the rejected answer starts after the cut.
    late = [assistant("Let me see.", weight=0), user(LONG), assistant("Bad.")]
    rows = [
        pair(),
        pair(chosen=LONG),
        pair(rejected=LONG),
        pair(prompt=LONG),
        pair(rejected=late),
        pair(chosen=LONG + "yes", rejected=LONG + "no"),
        pair(rejected="Good."),
        pair(rejected="Bad.<|im_start|>"),
    ]
    prepared = prepare(rows, max_length=64)
    assert prepared.found() == {"cut": [2, 3, 6], "lost": [4, 5], "unusable": [6, 7], "control_tokens": [8]}
    assert [item.reason for item in finding_rows(prepared.folder, "unusable")] == [
        "The two answers only differ after the maximum length of 64 tokens.",
        "The chosen and the rejected answer are the same.",
    ]
    assert (prepared.audit.train_rows, prepared.audit.skipped_rows, len(prepared.train)) == (3, 5, 6)
    assert prepared.train.trained.min() > 0
    kinds = [[piece.kind for piece in side] for side in view_row(prepared.folder, 3).sequences]
    assert kinds == [["untrained", "trained"], ["untrained", "trained", "cut"]]


def test_a_pair_is_held_out_whole(prepare):
    prepared = prepare([pair(f"Say {n}", f"{n}", f"Not {n}") for n in range(20)], holdout=0.2)
    assert (prepared.audit.train_rows, prepared.audit.held_out_rows) == (16, 4)
    sides = [(example["row"], example["messages"][-1]["content"]) for example in prepared.held_out_examples()]
    assert sides == [(row, f"{start}{row - 1}") for row, _ in sides[::2] for start in ("", "Not ")]
    answers = [prepared.tokenizer.decode(ids[mask][:-1]) for ids, mask in prepared.held_out]
    assert answers == [text for _, text in sides]


@pytest.mark.parametrize(
    ("row", "templates", "messages", "answer"),
    [
        ({"question": "Half of 48?", "answer": WORKED}, {}, [user("Half of 48?")], WORKED),
        ({"question": "Q", "answer": " "}, {}, [user("Q")], None),
        ({"Prompt": "Q", "level": "3"}, {}, [user("Q")], None),
        ({"prompt": [system("S"), user("Q")]}, {}, [system("S"), user("Q")], None),
        ({"system": "S", "instruction": "Q", "input": "C"}, {}, [system("S"), user("Q\n\nC")], None),
        ({"text": "Q"}, {}, [user("Q")], None),
        ({"text": "Q", "answer": "A"}, {}, [user("Q")], "A"),
        ({"messages": HISTORY}, {}, HISTORY, None),
        ({"messages": [*HISTORY, assistant("A")]}, {}, HISTORY, "A"),
        (pair(), {}, [user("Q")], "Good."),
        ({"riddle": "R", "solution": "A"}, {"prompt": "Solve {riddle}"}, [user("Solve R")], "A"),
        ({"problem": "Q", "key": "7"}, {"system": "S", "answer": "{key}"}, [system("S"), user("Q")], "7"),
    ],
)
def test_a_prompt_needs_no_answer_and_keeps_its_columns(row, templates, messages, answer, read):
    examples = read(row, task="grpo", **templates)["examples"]
    assert examples == [{"messages": messages, "answer": answer, "columns": row}]


def test_a_last_answer_that_calls_a_tool_is_the_reference_of_its_prompt(read):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Hull"}}}
    row = {"messages": [user("Rain?"), {"role": "assistant", "content": "", "tool_calls": [call]}]}

    (example,) = read(row, task="grpo")["examples"]

    assert [(one.name, one.arguments) for one in read_calls(example["answer"])] == [
        ("weather", {"city": "Hull"})
    ]


def test_the_preview_recognises_prompts_for_grpo_alone(tmp_path):
    table = table_of(tmp_path, [{"question": "Q"}, {"question": " "}])
    shown = preview(table, Mapping(task="grpo"))
    assert (shown.recognised, shown.layout) == (True, 'Prompts: prompt from "question"')
    assert [(skip.row, skip.reason) for skip in shown.skipped] == [(2, "The prompt is empty.")]
    assert not preview(table, Mapping()).recognised


def test_prompts_are_tokenised_as_at_inference_and_never_cut(prepare):
    rows = [{"question": LONG, "answer": "1"}, {"question": "Half?", "answer": WORKED}, {"question": "Why?"}]
    prepared = prepare(rows, task="grpo", max_length=64)
    asked = [
        prepared.tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
        for text in ("Half?", "Why?")
    ]
    assert [ids.tolist() for ids, _ in prepared.train] == asked
    assert [(row, request["answer"]) for row, request in requests(prepared)] == [(2, WORKED), (3, None)]
    audit = prepared.audit
    assert (audit.trained_tokens, audit.rows_without_answers, audit.stop_token) == (0, 1, "<|im_end|>")
    assert prepared.found() == {"long_prompt": [1]}
    assert prepare(rows, task="grpo", **audit.findings[0].fix).found() == {}


def test_a_prompt_leaves_room_for_its_answer_in_the_models_context(prepare):
    rows = [{"prompt": "Q"}, {"prompt": LONG}]
    prepared = prepare(rows, task="grpo", context_length=128, max_completion_length=64)
    assert (prepared.audit.max_length, prepared.found()) == (64, {"long_prompt": [2]})
    with pytest.raises(InputError, match="Lower max_completion_length"):
        prepare(rows, task="grpo", context_length=128, max_completion_length=128)


def test_each_side_of_the_split_has_its_own_requests(prepare):
    prepared = prepare([{"prompt": f"Say {n}"} for n in range(1, 21)], task="grpo", holdout=0.2)
    for use, count in (("train", 16), ("held_out", 4)):
        texts = [prepared.tokenizer.decode(ids) for ids, _ in getattr(prepared, use)]
        rows = [row for row, _ in requests(prepared, use)]
        assert len(rows) == count
        assert all(f"Say {row}<|im_end|>" in text for row, text in zip(rows, texts, strict=True))
