"""Prompts without answers are not learnt as prose unless that is asked for."""

import pytest
from data_helpers import save, show, table_of

from tuneloft.data.examples.layouts import holds_only_prompts
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import preview
from tuneloft.errors import InputError

ASKED = ["Where is my card?", "Write a poem about rain.", "这是什么？"]
PROMPTS = {
    "lines.txt": "\n".join(ASKED),
    "paragraphs.txt": "\n\n".join(ASKED),
    "named.csv": "id,Question\n" + "".join(f"{number},{text}\n" for number, text in enumerate(ASKED)),
    "text.jsonl": [{"text": text} for text in ASKED],
    "alpaca.jsonl": [{"instruction": text, "input": ""} for text in ASKED],
}


@pytest.mark.parametrize("name", PROMPTS)
def test_prompts_alone_offer_a_teacher_or_grpo(name, tmp_path):
    file = save(tmp_path, name, PROMPTS[name])

    with pytest.raises(InputError, match=r"prompts with no answers.*teacher.*task: grpo"):
        show(file)
    assert preview(table_of(tmp_path, PROMPTS[name], name), Mapping()).proposal is None
    assert [example["messages"][0]["content"] for example in show(file, task="grpo")["examples"]] == ASKED
    assert show(file, task="text")["examples"] == [{"text": text} for text in ASKED]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"messages": [{"role": "user", "content": "Hi"}]}], True),
        ([{"prompt": "A rainy day", "completion": ""}], True),
        ([{"messages": [{"role": "user", "content": "Hi"}], "response": "Hello"}], False),
        ([{"text": "Why? Because."}, {"text": "It rained."}, {"text": "Who knew?"}], False),
        ([{"question": text, "category": "cards"} for text in ASKED], False),
        ([{"text": text, "file": "faq.pdf", "page": "1", "heading": None} for text in ASKED], False),
    ],
)
def test_what_holds_only_prompts(rows, expected, tmp_path):
    assert holds_only_prompts(table_of(tmp_path, rows).page()) is expected
