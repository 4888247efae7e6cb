"""A call is read back from whatever a real chat template prints."""

import pytest
from transformers import AutoTokenizer

from tuneloft.data.examples.messages import BadRow
from tuneloft.data.tokens.chat_template import ChatTemplate
from tuneloft.grading.calls import calls_of, read_calls
from tuneloft.recipe.chat_templates import PLAIN, known_templates, template_text

ARGUMENTS = {"city": 'Zürich, "old" {town}: 1', "days": 3, "metric": True, "hours": [6, 18.5]}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}],
}


def test_every_known_template_that_prints_a_call(tiny_model):
    read, tokenizer = {}, AutoTokenizer.from_pretrained(tiny_model)
    for name in (PLAIN, *known_templates()):
        tokenizer.chat_template = template_text(name)
        try:
            [turn] = ChatTemplate(tokenizer).turns([{"role": "user", "content": "Weather?"}, CALLING])
        except BadRow:
            continue
        reply = turn.reply.removesuffix(turn.stop)
        read[name] = read_calls(reply) == calls_of(CALLING) or reply

    assert read == dict.fromkeys(read, True)
    assert {"plain", "qwen2.5", "qwen3", "llama3.1", "gptoss", "deepseekv3", "glm4moe"} <= read.keys()


@pytest.mark.parametrize(
    "text",
    [
        '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}, "id": "abcdefghi"}]',
        '[TOOL_CALLS]add[ARGS]{"a": 1}',
        '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]',
        '<|python_tag|>{"name": "add", "parameters": {"a": 1}}',
        'Let me see.\n<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>',
        """<functioncall> {"name": "add", "arguments": '{"a": 1}'}""",
        "<|tool_call_start|>[add(a=1)]<|tool_call_end|>",
    ],
)
def test_the_forms_of_other_families(text):
    assert [call.model_dump() for call in read_calls(text)] == [{"name": "add", "arguments": {"a": 1}}]


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('{"name": "Ada", "age": 36}', []),
        ('<think><tool_call>{"name": "add"}</tool_call></think>No need.', []),
        ('<tool_call>{"name": "add", "arguments": {}}', None),
        ('<tool_call>{"arguments": {}}</tool_call>', None),
        ("<|tool_call_start|>[add(a=__import__('os').getcwd())]<|tool_call_end|>", None),
        ('<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>', None),
        ("<tool_call>" + "[" * 100_000, None),
        ("<function=" * 20_000, None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_no_call_or_a_broken_one(text, calls):
    assert read_calls(text) == calls
