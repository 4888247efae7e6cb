"""What each real chat template prints is read back while it streams, and is what its grammar asks for."""

import json
import random
from functools import cache
from types import SimpleNamespace

import llguidance.hf
import pytest
from llguidance import LLMatcher
from tiny_models import SMOL
from transformers import AutoTokenizer

from tuneloft.data.json_schemas import JsonSchema
from tuneloft.data.tokens.chat_template import ChatTemplate
from tuneloft.data.tokens.reply_form import ReplyForm
from tuneloft.data.tokens.tokenizer import unknown_markers
from tuneloft.protocol.tool_use import ToolOffer
from tuneloft.recipe.chat_templates import template_text
from tuneloft.worker.generate.chat.grammar import ReplyGrammar
from tuneloft.worker.generate.chat.reading import ReplyReader

# One for each way of writing calls.
CALLING = ["plain", "qwen2.5", "qwen3", "qwen3.5_think", "llama3.1", "gptoss", "deepseekv3", "glm4moe"]
CALLING += ["gemma4", "gemma4_v5", "lfm2.2.5", "muse_glimmer", "nemotron_3_nano"]
THINKING = ["qwen3", "qwen3.5_think", "gptoss", "deepseekv3", "glm4moe", "gemma4_v5", "muse_glimmer"]
# Real tokenizers have these as tokens, though not as special ones.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '<|"|>']
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/Hour"}, "maxItems": 2},
        "metric": {"type": "boolean"},
        "postcode": {"type": "string"},
        "where": {
            "type": "object",
            "properties": {"coast": {"type": "boolean"}},
            "additionalProperties": False,
        },
    },
    "required": ["city", "days"],
    "$defs": {"Hour": {"type": "string", "enum": ["dawn", "dusk"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Asks.", "parameters": parameters}}
    for name, parameters in (("get_weather", WEATHER), ("now", {"type": "object", "properties": {}}))
]
ARGUMENTS = {
    "city": "Zürich <old>, {town}: 1",
    "days": 3,
    "hours": ["dawn", "dusk"],
    "metric": True,
    "postcode": "1.50",
    "where": {"coast": False},
}
QUESTION = [{"role": "user", "content": "Weather?"}]


@cache
def shared_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    markers = unknown_markers("".join(map(template_text, CALLING)), tokenizer.get_vocab())
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.add_tokens(TAGS)
    vocabulary = llguidance.hf.from_tokenizer(tokenizer)
    special = {
        text: id for text, id in tokenizer.get_added_vocab().items() if vocabulary.is_special_token(id)
    }
    return tokenizer, vocabulary, special


def family(name):
    tokenizer = shared_tokenizer()[0]
    tokenizer.chat_template = template_text(name)
    template = ChatTemplate(tokenizer)

    def reply(**message):
        [turn] = template.turns([*QUESTION, {"role": "assistant", "content": "", **message}], TOOLS)
        return turn.reply.removesuffix(turn.stop)

    return SimpleNamespace(
        form=ReplyForm(template), prompt=template.render(QUESTION, TOOLS, True), reply=reply
    )


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read(model, text, offer=None, size=1):
    reader = ReplyReader(model.form, model.prompt, offer or ToolOffer.of(TOOLS, "auto"))
    streamed = [part for at in range(0, len(text), size) for part in reader.add(text[at : at + size])]
    parts = [*streamed, *reader.add("", is_last=True)]
    found = {kind: "".join(p.text for p in parts if p.kind == kind) for kind in ("text", "reasoning", "note")}
    found["calls"] = [(part.name, part.arguments) for part in parts if part.kind == "call"]
    return {kind: value for kind, value in found.items() if value}, streamed


def matcher_for(model, choice="none", schema=None, parallel=True):
    _, vocabulary, special = shared_tokenizer()
    grammar = ReplyGrammar(model.form, special, model.prompt, schema, ToolOffer.of(TOOLS, choice, parallel))
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar.lark), log_level=0)
    assert not matcher.get_error()
    return matcher


def allows(matcher, text):
    ids, matcher = shared_tokenizer()[0].encode(text, add_special_tokens=False), matcher.deep_copy()
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize("name", CALLING)
def test_a_call_is_read_as_its_template_prints_it(name):
    model = family(name)
    text = model.reply(tool_calls=[call("get_weather", ARGUMENTS)])

    for size in (1, 7, len(text)):
        assert read(model, text, size=size)[0] == {"calls": [("get_weather", ARGUMENTS)]}
    found, streamed = read(model, model.reply(content="It is 3 < 4 [mild]."))
    assert found == {"text": "It is 3 < 4 [mild]."} and len(streamed) > 5


@pytest.mark.parametrize("name", THINKING)
def test_reasoning_streams_apart_from_the_answer_and_may_come_before_json(name):
    model = family(name)
    text = model.reply(content='{"days": 3}', reasoning_content="Rain is\nlikely.")
    found, streamed = read(model, text)

    assert found == {"reasoning": "Rain is\nlikely.", "text": '{"days": 3}'}
    assert sum(part.kind == "reasoning" for part in streamed) > 5
    assert allows(matcher_for(model, schema={"type": "object"}), text)
    assert not allows(matcher_for(model, schema={"type": "array"}), text)


@pytest.mark.parametrize("name", CALLING)
def test_the_grammar_takes_the_templates_own_call_and_no_other(name):
    model = family(name)
    required, named = matcher_for(model, "required"), matcher_for(model, call("now", None))

    def written(name, arguments):
        # LFM2's models write strings in the double quotes that the grammar asks for.
        return model.reply(tool_calls=[call(name, arguments)]).replace("'", '"')

    assert allows(required, written("get_weather", ARGUMENTS))
    assert allows(required, written("get_weather", {"city": "Bern", "days": 1, "postcode": "3000"}))
    assert allows(required, written("now", {})) and allows(named, written("now", {}))
    for wrong in ({"city": "Bern"}, {"city": "Bern", "days": 10}, {"city": "Bern", "days": 1, "other": 1}):
        assert not allows(required, written("get_weather", wrong))
    assert not allows(named, written("get_weather", ARGUMENTS))
    assert not allows(required, model.reply(content="Sunny."))


@pytest.mark.parametrize("name", CALLING)
def test_whatever_the_grammar_lets_through_is_a_call_that_fits(name):
    model, tokenizer = family(name), shared_tokenizer()[0]
    start, chance = matcher_for(model, "required", parallel=False), random.Random(0)
    # Single characters and tags, of which those that end a value are drawn more often.
    pieces = [tokenizer.encode(character)[0] for character in map(chr, (10, *range(32, 127)))]
    pieces += tokenizer.get_added_vocab().values()
    endings = [tokenizer.encode(text) for text in ('"', '<|"|>', "\n</parameter>", "</arg_value>")]
    endings += [tokenizer.encode(text) for text in ("</atem:parameter>", model.form.thought_closing)]

    for _ in range(4):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_accepting():
            ending = chance.choice(endings)
            if chance.random() < 0.5 and matcher.validate_tokens(ending) == len(ending):
                drawn = ending
            else:
                allowed = matcher.compute_logit_bias()
                drawn = [chance.choice([id for id in pieces if allowed[id]] or [allowed.index(max(allowed))])]
            assert matcher.consume_tokens(drawn)
            ids += drawn
        found, _ = read(model, text := tokenizer.decode(ids), ToolOffer.of(TOOLS, "required"), size=5)
        assert found.keys() - {"reasoning"} == {"calls"}, text
        [(called, arguments)] = found["calls"]
        assert (
            JsonSchema(WEATHER if called == "get_weather" else {"const": {}}).problem_with(arguments) is None
        )


def test_text_before_a_call_streams_and_several_calls_are_kept_or_told():
    model = family("qwen2.5")
    text = model.reply(content="Let me look.", tool_calls=[call("now", {}), call("get_weather", ARGUMENTS)])
    single, _ = read(model, text, ToolOffer.of(TOOLS, "auto", parallel=False))

    assert read(model, text)[0] == {
        "text": "Let me look.",
        "calls": [("now", {}), ("get_weather", ARGUMENTS)],
    }
    assert single["calls"] == [("now", {})] and "Only the first" in single["note"]
    assert read(model, text, ToolOffer.of(TOOLS, "none"))[0] == {"text": text}
    cut_off, _ = read(model, text[:-20])
    assert cut_off["calls"] == [("now", {})] and "get_weather" in cut_off["text"] and cut_off["note"]
    calls = text.removeprefix("Let me look.\n")
    assert allows(matcher_for(model, "required"), calls)
    assert not allows(matcher_for(model, "required", parallel=False), calls)


@pytest.mark.parametrize(
    ("written", "note", "is_call"),
    [
        ('{"name": "now", "arguments": {', "cannot be read", False),
        (json.dumps({"name": "now", "arguments": [1]}), "cannot be read", False),
        (json.dumps({"name": "other", "arguments": {}}), "not among the tools", True),
        (json.dumps({"name": "get_weather", "arguments": {"city": "Bern"}}), '"days" is a required', True),
    ],
)
def test_a_wrong_call_is_told_and_nothing_is_lost(written, note, is_call):
    text = f"<tool_call>\n{written}\n</tool_call>"
    found, _ = read(family("qwen2.5"), text)

    assert note in found["note"]
    assert ("calls" in found, found.get("text")) == (is_call, None if is_call else text)


def test_gpt_oss_names_its_channel_first_when_it_writes_a_call_itself():
    text = (
        "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary to=functions.now "
    )

    assert read(family("gptoss"), text + "<|constrain|>json<|message|>{}")[0] == {
        "reasoning": "Ask.",
        "calls": [("now", {})],
    }


def test_a_template_without_tools_or_reasoning_still_shows_a_thought():
    model = family("gemma3")

    assert (model.form.calls, model.form.lists_tools) == (None, False)
    assert read(model, "<think>Hm.</think>\n\nYes. ")[0] == {"reasoning": "Hm.", "text": "Yes. "}
    assert read(model, "<think>Cut o")[0] == {"reasoning": "Cut o"}
    assert read(model, " <b>Yes")[0] == {"text": " <b>Yes"}
    assert not allows(matcher_for(model, schema={"type": "object"}), "<think>Hm.</think>{}")
