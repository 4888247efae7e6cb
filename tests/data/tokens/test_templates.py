"""Masks against real chat templates: each reply is trained after the very tokens that inference gives it."""

import datetime
import re
from importlib.metadata import distribution

import numpy as np
import pytest
from data_helpers import Prepared, assistant, call, exchange, load_tokenizer, save_tokenizer, system, user

from tuneloft.data.audit.report import finding_rows

# How the larger Gemma 4 models ask for an answer without thinking.
EMPTY_THOUGHT = "{%- if add_generation_prompt and not enable_thinking and messages[-1].role == 'user' %}"
EMPTY_THOUGHT += "{{ '<|channel>thought\\n<channel|>' }}{% endif %}"
JSON_CALL = '<tool_call>\n{"name": "set_timer", "arguments": {"minutes": 10}}\n</tool_call><|im_end|>'
LLAMA_CALL = '{"name": "set_timer", "parameters": {"minutes": 10}}<|eot_id|>'
GEMMA_CALL = "<|tool_call>call:set_timer{minutes:10}<tool_call|><|tool_response>"
OSS_CALL = ' to=functions.set_timer<|channel|>commentary json<|message|>{"minutes": 10}<|call|>'
# What is trained for an answer, and for a tool call (None where the template has no calls).
FAMILIES = {
    "llama3": ("%s<|eot_id|>", None),
    "llama3_2": ("%s<|eot_id|>", LLAMA_CALL),
    "qwen2_5": ("%s<|im_end|>", JSON_CALL),
    "qwen3": ("%s<|im_end|>", JSON_CALL),
    "gemma3": ("%s<end_of_turn>", None),
    "gemma4": ("%s<turn|>", GEMMA_CALL),
    "gemma4_v5+prefill": ("%s<turn|>", GEMMA_CALL),
    "phi3": ("%s<|end|>", None),
    "gptoss": ("<|channel|>final<|message|>%s<|return|>", OSS_CALL),
}
MINUTES = {"type": "object", "properties": {"minutes": {"type": "integer", "description": "How long"}}}
TIMER = {
    "type": "function",
    "function": {"name": "set_timer", "description": "Start it", "parameters": MINUTES},
}
PLAIN = exchange("Name a fruit.", "A plum 🍑")
LONG = {
    "messages": [
        system("Be brief."),
        *exchange("Name a bird.", "The heron.")["messages"],
        *exchange("Another?\nassistant\n", "The curlew.")["messages"],
        *exchange("یکی دیگر؟", "鶴です。")["messages"],
    ]
}
CALLS = {
    "messages": [
        user("Time ten minutes."),
        assistant("", tool_calls=[call("set_timer", minutes=10)]),
        {"role": "tool", "content": "started"},
        assistant("It is running."),
        *exchange("Thanks.", "Any time.")["messages"],
    ],
    "tools": [TIMER],
}
REASONED = {
    "messages": [
        user("Two and two?"),
        assistant("Four.", reasoning_content="Add them."),
        user("Doubled?"),
        assistant("<think>\nTwice four.\n</think>\n\nEight."),
    ]
}


@pytest.fixture(scope="module")
def family(smol, tmp_path_factory):
    """SmolLM2's vocabulary with a family's template and special tokens. Like Llama's, it adds a BOS."""
    folders = {}

    def make(name):
        if name not in folders:
            file = distribution("trl").locate_file(f"trl/chat_templates/{name.partition('+')[0]}.jinja")
            template = file.read_text(encoding="utf-8") + (EMPTY_THOUGHT if "+" in name else "")
            tokens = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>", template)
            folder = tmp_path_factory.mktemp("model")
            folders[name] = save_tokenizer(folder, smol, template, tokens, tokens, "<bos>", adds_bos=True)
        return folders[name]

    return make


def trained_turns(prepared):
    """For each run of trained tokens: the ids before it, and its text."""
    for ids, mask in prepared.train:
        for start, end in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2):
            yield ids[:start].tolist(), prepared.tokenizer.decode(ids[start:end])


def inference_prompts(tokenizer, rows, **options):
    return [
        tokenizer.apply_chat_template(
            row["messages"][:position], row.get("tools"), add_generation_prompt=True, **options
        )["input_ids"]
        for row in rows
        for position, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_reply_is_trained_after_its_inference_prompt(name, family, tmp_path):
    answer, tool_call = FAMILIES[name]
    prepared = Prepared(tmp_path, family(name), [PLAIN, LONG, CALLS])
    rows = [PLAIN, LONG, CALLS] if tool_call else [PLAIN, LONG]
    replies = [m for row in rows for m in row["messages"] if m["role"] == "assistant"]

    prompts, texts = map(list, zip(*trained_turns(prepared), strict=True))
    assert texts == [answer % reply["content"] if reply["content"] else tool_call for reply in replies]
    assert prompts == inference_prompts(prepared.tokenizer, rows)
    original = load_tokenizer(family(name))
    assert prompts == inference_prompts(original, rows, enable_thinking=False)

    has_bos = "bos_token" in original.chat_template
    assert {prompt.count(original.bos_token_id) for prompt in prompts} == {int(has_bos)}
    assert prepared.tokenizer.eos_token == prepared.audit.stop_token == answer.partition("%s")[2]
    assert {ids[-1] for ids, _ in prepared.train} <= set(prepared.audit.stop_token_ids)
    assert prepared.audit.new_token_ids == []
    whole = [t.apply_chat_template(PLAIN["messages"], tokenize=False) for t in (prepared.tokenizer, original)]
    assert whole[0] == whole[1]
    if not tool_call:
        (refused,) = finding_rows(prepared.folder, "refused")
        assert (refused.row, prepared.audit.skipped_rows) == (3, 1)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\n%s\n</think>\n\n%s<|im_end|>"),
        ("gemma4_v5+prefill", "<|channel>thought\n%s\n<channel|>%s<turn|>"),
        ("deepseek_r1_distill", "%s\n</think>\n\n%s<｜end▁of▁sentence｜>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>%s<|return|>",
        ),
    ],
)
def test_earlier_turns_keep_their_reasoning_but_later_prompts_do_not(name, reply, family, tmp_path):
    prepared = Prepared(tmp_path, family(name), [REASONED])
    prompts, texts = map(list, zip(*trained_turns(prepared), strict=True))
    assert texts == [reply % ("Add them.", "Four."), reply % ("Twice four.", "Eight.")]
    assert prompts == inference_prompts(prepared.tokenizer, [REASONED])
    assert "Add them" not in prepared.texts()[1]
    assert prepared.found() == {"split": [1]}


def test_thinking_is_the_saved_default_and_can_change_in_a_later_run(family, tmp_path):
    def asked(prepared, **options):
        ask = prepared.tokenizer.apply_chat_template
        return ask([user("Hi")], add_generation_prompt=True, tokenize=False, **options)

    off = Prepared(tmp_path, family("qwen3"), [REASONED], thinking=False)
    assert off.trained_texts() == ["Four.<|im_end|>", "Eight.<|im_end|>"]
    assert asked(off).endswith("assistant\n<think>\n\n</think>\n\n")
    assert asked(off, enable_thinking=True).endswith("assistant\n")
    assert (off.audit.thinking, off.audit.findings[0].fix) == (False, {"thinking": True})

    on = Prepared(tmp_path, off.folder / "tokenizer", [REASONED], thinking=True)
    assert asked(on) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert on.audit.thinking is True


def test_a_thought_that_the_prompt_opens_is_closed_before_the_answer(family, tmp_path):
    prepared = Prepared(tmp_path, family("gemma4_v5+prefill"), [CALLS], thinking=True)
    prompt, text = list(trained_turns(prepared))[1]
    assert prepared.tokenizer.decode(prompt).endswith("<|channel>thought\n")
    assert text == "\n<channel|>It is running.<turn|>"


def test_a_history_that_the_reply_would_rewrite(family, tmp_path):
    # gpt-oss shows the analysis before a call only until a final answer follows it.
    asking = assistant("", tool_calls=[call("set_timer", minutes=10)], reasoning_content="Use the timer.")
    messages = [CALLS["messages"][0], asking, *CALLS["messages"][2:4]]
    twice = [user("Two timers."), assistant("", tool_calls=[call("set_timer", minutes=n) for n in (1, 2)])]
    prepared = Prepared(tmp_path, family("gptoss"), [CALLS | {"messages": messages}, {"messages": twice}])
    prompt, text = list(trained_turns(prepared))[1]
    assert "Use the timer." in prepared.tokenizer.decode(prompt)
    assert text == "<|channel|>final<|message|>It is running.<|return|>"
    assert prepared.found() == {"refused": [2]}


def test_the_date_in_a_template_is_fixed(family, tmp_path):
    prepared = Prepared(tmp_path, family("gptoss"), [PLAIN])
    another_day = prepared.tokenizer.apply_chat_template(
        PLAIN["messages"], tokenize=False, strftime_now=datetime.date(2001, 2, 3).strftime
    )
    assert another_day == prepared.texts()[0]
    assert "today's date" in prepared.audit.notes[0]


def test_a_sentencepiece_tokenizer_whose_special_tokens_swallow_spaces(tmp_path):
    from tokenizers import AddedToken, SentencePieceBPETokenizer

    backend = SentencePieceBPETokenizer()
    backend.train_from_iterator([str(LONG) + "\n"] * 3, show_progress=False, special_tokens=["<unk>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    template = distribution("trl").locate_file("trl/chat_templates/phi3.jinja").read_text(encoding="utf-8")
    tokens = [AddedToken(f"<|{name}|>", rstrip=True) for name in ("system", "user", "assistant", "end")]
    model = save_tokenizer(tmp_path / "model", tmp_path, template, tokens, ["<|end|>"])
    prepared = Prepared(tmp_path, model, [LONG])
    prompts, texts = map(list, zip(*trained_turns(prepared), strict=True))
    assert texts == ["The heron.<|end|>", "The curlew.<|end|>", "鶴です。<|end|>"]
    assert prompts == inference_prompts(prepared.tokenizer, [LONG])
    assert len(prepared.train) == 1
