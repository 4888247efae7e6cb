"""What a chat template shows the model before each reply, and what the model must then write.

No marker strings are assumed. A reply is whatever the template adds after the prompt that inference would
use, so each turn is rendered on its own: many templates show the last turn differently from earlier ones.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from .messages import BadRow, Message, is_answer, split_reasoning
from .table import texts_in

# Plain letters, which survive trimming and JSON escaping.
_MARK = "ZqxMarkxqZ"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}


class ControlToken(BadRow):
    """The row's text would be read as part of the template."""


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str
    # Ends with `stop`.
    reply: str
    stop: str
    dropped_reasoning: bool


class ChatTemplate:
    def __init__(self, tokenizer: Any, thinking: bool | None = None, allowed: Sequence[str] = ()) -> None:
        """`allowed` are special tokens that rows may spell out."""
        self._tokenizer = tokenizer
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
        exchange = self.render([_QUESTION, _ANSWER])
        # The added tokens that this template can print. A tokenizer may have thousands more in reserve.
        source = f"{tokenizer.chat_template}{exchange}{tokenizer.eos_token}"
        self._markers = [text for text in added if text.strip() and text in source]
        if _MARK not in exchange:
            raise BadRow("The template leaves the answer out.")
        self._tail = exchange.rpartition(_MARK)[2]
        own_stop = self._find_stop()
        self.ends_turns = own_stop is not None
        self.stop: str = own_stop or tokenizer.eos_token
        self.used_tokens = [text for text in self._markers if added[text].special and text in exchange]

        on, off = (self.render([_QUESTION], asking=True, enable_thinking=value) for value in (True, False))
        self.has_thinking_switch = on != off
        thought = self.render([_QUESTION, _with_reasoning({**_ANSWER, "content": "Hi"}, _MARK)])
        self._knows_reasoning = _MARK in thought or on.rstrip().endswith("<think>")
        self._keeps_reasoning = thinking is not False
        self._hides_system = self._hides({"role": "system", "content": _MARK})

        control = {text for text in self._markers if added[text].special}
        control |= {tokenizer.bos_token, tokenizer.eos_token} - {None}
        self._control = _any_of(control - {*allowed, "<think>", "</think>"})

    def render(self, messages: list[Message], tools: Any = None, asking: bool = False, **options: Any) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=tools, add_generation_prompt=asking, tokenize=False, **options
                )
            )
        except Exception as error:
            # A template is a program, and may fail in any way on a row that it did not expect.
            raise BadRow(f"The chat template refuses it: {str(error)[:200].rstrip('.')}.") from None

    def request(self, messages: list[Message], tools: Any = None) -> str:
        """A prompt whose answer the model is to write."""
        return self.render([message for message, _ in self._fit_all(messages, tools)], tools, asking=True)

    def turns(self, messages: list[Message], tools: Any = None) -> Iterator[Turn]:
        fitted = self._fit_all(messages, tools)
        shown = [message for message, _ in fitted]
        for position, (message, reasoning) in enumerate(fitted):
            if position and is_answer(message):
                prompt = self.render(shown[:position], tools, asking=True)
                reply, stop = self._close(self._reply(shown[:position], message, tools, prompt))
                for call in message.get("tool_calls", ()):
                    if reply.count(call["function"]["name"]) < _times_called(message, call):
                        raise BadRow(
                            "The chat template leaves a tool call out. Choose a model that has them."
                        )
                yield Turn(prompt, reply, stop, reasoning not in reply)

    def _find_stop(self) -> str | None:
        """The token that follows an answer. Phi-3 prints its EOS later still, where the model never does."""
        pattern = _any_of(self._markers_in(self._tail))
        run = re.search(f"(?:{pattern.pattern})+", self._tail)
        tokens: list[str] = pattern.findall(run[0]) if run else []
        eos: str = self._tokenizer.eos_token
        return eos if eos in tokens else next(iter(tokens), None)

    def _markers_in(self, text: str) -> list[str]:
        return [marker for marker in self._markers if marker in text]

    def _hides(self, system: Message) -> bool:
        try:
            return _MARK not in self.render([system, _QUESTION], asking=True)
        except BadRow:
            # It refuses aloud, and each row will say so in the template's own words.
            return False

    def _fit_all(self, messages: list[Message], tools: Any) -> list[tuple[Message, str]]:
        if self._hides_system and messages[0]["role"] == "system":
            raise BadRow("The chat template leaves the system prompt out. Move it into the prompt.")
        fitted = [self._fit(message) for message in messages]
        for text in texts_in([[message for message, _ in fitted], tools]):
            if found := self._control.search(text):
                raise ControlToken(f"It spells out {found[0]}, which the model reads as a control token.")
        return fitted

    def _fit(self, message: Message) -> tuple[Message, str]:
        """The message as this template takes it, and the reasoning that the row gave for it."""
        if message["role"] != "assistant":
            return message, ""
        content, reasoning = message["content"], message.get("reasoning_content", "")
        if self._knows_reasoning and not reasoning:
            reasoning, content = split_reasoning(content)
        # People end answers with the stop token by hand, as other tools need. The template adds it here.
        for token in (self._tokenizer.eos_token, self.stop):
            if content.rstrip().endswith(token):
                content = content.rstrip().removesuffix(token)
        if not content.strip() and "tool_calls" not in message:
            raise BadRow("The answer is empty, apart from its reasoning or its stop token.")
        fitted = {key: value for key, value in message.items() if key != "reasoning_content"}
        fitted["content"] = content
        reasoning = reasoning.strip()
        return _with_reasoning(
            fitted, reasoning
        ) if reasoning and self._keeps_reasoning else fitted, reasoning

    def _reply(self, history: list[Message], message: Message, tools: Any, prompt: str) -> str:
        whole = self.render([*history, message], tools)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        if self._keeps_reasoning and "thinking" not in message:
            # The prompt may open a thought, which the template only closes if there is one (Gemma 4).
            whole = self.render([*history, _with_reasoning(message, _MARK)], tools)
            if whole.startswith(prompt):
                return whole[len(prompt) :].replace(_MARK, "", 1)
        # The two differ in the history (gpt-oss drops old analysis) or in a prefill that only the prompt has.
        # Line them up where the history ends. The reply starts where they part.
        marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + _MARK}]
        renderings = (
            self.render(marked, tools, asking=True),
            self.render([*marked, message], tools),
            self.render([*marked, {**_ANSWER, "content": "?"}], tools),
        )
        if not all(_MARK in text for text in renderings):
            raise BadRow(f"The chat template leaves a {history[-1]['role']} turn out.")
        asked, answered, other = (text.partition(_MARK)[2] for text in renderings)
        start = len(commonprefix([asked, answered, other]))  # noqa: RUF071 (these are not paths)
        # Two different special tokens may begin alike.
        spans = (token.span() for token in _any_of(self._markers_in(answered)).finditer(answered))
        start = next((begin for begin, end in spans if begin < start < end), start)
        if asked[start:].strip() == "<think>" and "</think>" not in answered[start:]:
            # DeepSeek-R1 opens a thought, but never prints one.
            return f"{message.get('thinking', '')}\n</think>\n\n{answered[start:]}"
        return answered[start:]

    def _close(self, reply: str) -> tuple[str, str]:
        """The reply up to the token that ends it. What the template prints after that is not the model's."""
        if not self.ends_turns:
            return reply.removesuffix(self._tail) + self.stop, self.stop
        trailer = self._tail.partition(self.stop)[2]
        reply = reply.removesuffix(trailer).rstrip()
        if reply.endswith(self.stop):
            return reply, self.stop
        if stop := max((text for text in self._markers if reply.endswith(text)), key=len, default=None):
            return reply, stop
        raise BadRow("The chat template gives this answer no stop token.")


def _with_reasoning(message: Message, reasoning: str) -> Message:
    return {**message, "reasoning_content": reasoning, "thinking": reasoning}


def _times_called(message: Message, call: Message) -> int:
    return sum(other["function"]["name"] == call["function"]["name"] for other in message["tool_calls"])


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
