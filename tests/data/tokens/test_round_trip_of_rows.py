"""Random conversations through every template that TRL installs: the findings list just what is missing."""

import random
import re
from collections import defaultdict
from itertools import count

import pytest
from data_helpers import TRL_TEMPLATES, Prepared, assistant, byte_model, call, system, user

from tuneloft.data.audit.offers import TemplateSearch
from tuneloft.data.audit.report import view_rows
from tuneloft.errors import InputError

ROWS = 20
SPICE = ["", "two words", "line\n\nbreak", 'a "quote"', "it's", "back\\slash", "{braces}", "鶴 é 🍑", "a < b"]
# It fails on a plain question and answer.
FOR_PICTURES = re.compile("llava_next")
HARMLESS = {"split", "duplicate"}


class Conversation:
    """Each text starts and ends with a tag of its own. `tags` has them by the finding for their loss."""

    def __init__(self, chance):
        self._chance, self._numbers, self.tags = chance, count(), defaultdict(list)
        self.row = {"messages": [system(self._text("refused"))] if chance.random() < 0.3 else []}
        calls = chance.random() < 0.5
        if chance.random() < (0.8 if calls else 0.1):
            self.row["tools"] = [self._tool() for _ in range(chance.randint(1, 2))]
        for later in reversed(range(chance.randint(1, 3))):
            self._exchange(calls, is_trained=not later or chance.random() < 0.8)
            if later and chance.random() < 0.1:
                self.row["messages"].append(system(self._text("refused")))
        if chance.random() < 0.1:
            self.row["messages"].append(user(self._text("trailing")))

    def _tag(self, finding):
        self.tags[finding].append(f"w{next(self._numbers)}x")
        return self.tags[finding][-1]

    def _text(self, finding):
        return f"{self._tag(finding)} {self._chance.choice(SPICE)} {self._tag(finding)}"

    def _tool(self):
        kind = "tools_left_out"
        properties = {self._tag(kind): {"type": "string", "description": self._text(kind)}}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self._tag(kind), "description": self._text(kind), "parameters": parameters}
        return {"type": "function", "function": function}

    def _answer(self, content, is_trained, **more):
        answer = assistant(content, **more) | ({} if is_trained else {"weight": 0})
        if self._chance.random() < 0.25:
            thought = self._text("reasoning_dropped" if is_trained else "context_reasoning")
            inline = {"content": f"<think>\n{thought}\n</think>\n\n{content}"}
            answer |= self._chance.choice([{"reasoning_content": thought}, inline])
        return answer

    def _exchange(self, has_calls, is_trained):
        chance, messages = self._chance, self.row["messages"]
        messages.append(user(self._text("refused")))
        if has_calls and chance.random() < 0.7:
            calls, results = [], []
            for _ in range(chance.choice([1, 1, 2])):
                calls.append(call(self._tag("refused"), **{self._tag("refused"): self._text("refused")}))
                results.append({"role": "tool", "content": self._text("refused")})
            if chance.random() < 0.5:
                for made, result in zip(calls, results, strict=True):
                    made["id"] = result["tool_call_id"] = f"call_{next(self._numbers)}"
            aside = self._text("text_left_out") if chance.random() < 0.3 else ""
            messages += [self._answer(aside, is_trained, tool_calls=calls), *results]
        messages.append(self._answer(self._text("refused"), is_trained))

    def missing_from(self, text):
        return {finding for finding, tags in self.tags.items() if any(tag not in text for tag in tags)}


def with_thinking(turn):
    """As gpt-oss takes reasoning."""
    thought, _, text = turn["content"].rpartition("</think>")
    thought = thought or turn.get("reasoning_content")
    return turn | {"thinking": thought, "content": text.strip()} if thought else turn


def loses_a_turn(tokenizer, conversation):
    """Without the studio: whether the template fails on the row, or omits a turn or a call."""
    messages, tools = list(map(with_thinking, conversation.row["messages"])), conversation.row.get("tools")
    ends = [
        end for end, turn in enumerate(messages, 1) if turn["role"] == "assistant" and "weight" not in turn
    ]
    try:
        texts = [tokenizer.apply_chat_template(messages[:end], tools, tokenize=False) for end in ends]
    except Exception:
        return True
    return "refused" in conversation.missing_from("".join(texts))


def check_round_trip(template, scratch, seed, rows=ROWS):
    chance = random.Random(seed)
    conversations = [Conversation(chance) for _ in range(rows)]
    model = byte_model(scratch / "model", template)
    prepared = Prepared(scratch, model, [one.row for one in conversations], max_length=100_000)
    found, texts, trained = prepared.found(), iter(prepared.texts()), iter(prepared.trained_texts())

    for view, conversation in zip(view_rows(prepared.folder, limit=rows), conversations, strict=True):
        listed = {kind for kind, numbers in found.items() if view.row in numbers} - HARMLESS
        if view.use == "skipped":
            assert listed == {"refused"}, view.reason
            assert loses_a_turn(prepared.tokenizer, conversation), (view.reason, conversation.row)
            continue
        text, learnt = ("".join(next(source) for _ in view.sequences) for source in (texts, trained))
        assert listed == conversation.missing_from(text), (conversation.row, text)
        for turn in conversation.row["messages"]:
            for tag in re.findall(r"w\d+x", turn["content"]):
                is_answer = turn["role"] == "assistant" and "weight" not in turn
                assert learnt.count(tag) == (is_answer and tag in text), (tag, conversation.row, learnt)


@pytest.mark.parametrize("file", sorted(TRL_TEMPLATES.glob("*.jinja")), ids=lambda file: file.stem)
def test_what_is_missing_is_in_a_finding_and_nothing_else_is(file, tmp_path, monkeypatch):
    monkeypatch.setattr(
        TemplateSearch, "offer", lambda *_: None
    )  # Tested apart, and as slow as all the rest.
    template = file.read_text(encoding="utf-8")
    if FOR_PICTURES.match(file.stem):
        with pytest.raises(InputError, match="fails on a plain question and answer"):
            check_round_trip(template, tmp_path, file.stem)
    else:
        check_round_trip(template, tmp_path, file.stem)
