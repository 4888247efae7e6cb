"""What a chat template shows the model before each reply, and what the model must then write.

No marker strings are assumed. A reply is whatever the template adds after the prompt that inference would
use, so each turn is rendered on its own: many templates show the last turn differently from earlier ones.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from ..examples.messages import BadRow, Message, is_answer, split_reasoning
from ..images.marks import images_of, split_at_images
from ..images.sight import sight_of
from ..records import to_json
from .calls import CallForm, find_call_form
from .codec import any_of
from .pieces import (
    MARKED_TOOLS,
    Outline,
    Part,
    marked_conversation,
    missing,
    outline_of,
    pieces_of,
    tool_pieces,
)

# Where a saved tokenizer's config lists the special tokens that a recipe added for its rows to use.
ROW_TOKENS = "tuneloft_row_tokens"
# Plain letters, which survive trimming and JSON escaping.
_MARK = "ZqxMarkxqZ"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}
_USUAL_STOPS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|end|>"}
# Without one of these, an answer would be trained on another conversation than the row's.
_ESSENTIAL: dict[Part, str] = {
    "call": "The chat template leaves a tool call out.",
    "system": "The chat template leaves the system prompt out.",
    "tool": "The chat template leaves a tool's result out.",
    "user": "The chat template leaves a user turn out.",
    "assistant": "The chat template leaves an answer out.",
}


class ControlToken(BadRow):
    """The row's text would be read as part of the template."""


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str
    # Ends with `stop`.
    reply: str
    stop: str
    dropped_reasoning: bool
    # What is new in the row since the turn before, and is not in the prompt or the reply as it was given.
    left_out: frozenset[Part] = frozenset()
    # Tokens that an encoder has counted and taken out of a very long prompt or reply.
    omitted: int = 0


class ChatTemplate:
    def __init__(self, tokenizer: Any, thinking: bool | None = None, allowed: Sequence[str] = ()) -> None:
        """`allowed` are special tokens that rows may spell out."""
        self._tokenizer, self.sight = tokenizer, sight_of(tokenizer)
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
        # Some templates of models that see print nothing of a turn that is not a list of parts.
        self._takes_only_parts = False
        if (
            _MARK not in (exchange := self.render([_QUESTION, _ANSWER]))
            and "image" in tokenizer.chat_template
        ):
            self._takes_only_parts = True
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
        self._always_left_out = lru_cache(maxsize=1024)(self._left_out_of_marks)

        special = {text for text, token in added.items() if token.special and text.strip()}
        special |= {tokenizer.bos_token, tokenizer.eos_token} - {None}
        allowed = [*allowed, *tokenizer.init_kwargs.get(ROW_TOKENS, ())]
        self._control = any_of(to_json(text)[1:-1] for text in special - {*allowed, "<think>", "</think>"})
        self._typed_stops = (tokenizer.eos_token, self.stop, *(special & _USUAL_STOPS - {*allowed}))

    @cached_property
    def call_form(self) -> CallForm:
        return find_call_form(lambda messages: self.render(messages, MARKED_TOOLS))

    def render(self, messages: list[Message], tools: Any = None, asking: bool = False, **options: Any) -> str:
        """Each image's mark becomes the tokens that the model's processor would give it."""
        images = images_of(messages) if self.sight else []
        if images or self._takes_only_parts:
            messages = list(map(self._in_parts, messages))
        try:
            text = str(
                self._tokenizer.apply_chat_template(
                    messages, tools=tools, add_generation_prompt=asking, tokenize=False, **options
                )
            )
        except Exception as error:
            # A template is a program, and may fail in any way on a row that it did not expect.
            raise BadRow(f"The chat template refuses it: {str(error)[:200].rstrip('.')}.") from None
        return self.sight.expanded(text, images) if self.sight and images else text

    def _in_parts(self, message: Message) -> Message:
        text = message.get("content") or ""
        pieces = split_at_images(text) if self.sight else [text]
        if not self._takes_only_parts and all(isinstance(piece, str) for piece in pieces):
            return message
        parts = [
            {"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in pieces
        ]
        return message | {"content": parts}

    def request(self, messages: list[Message], tools: Any = None) -> str:
        """A prompt whose answer the model is to write."""
        return self.open_turn(messages, tools).prompt

    def open_turn(self, messages: list[Message], tools: Any = None) -> Turn:
        """The turn after these messages, with no reply yet."""
        return self._checked_turn(self._tidy_all(messages, tools), tools, 0, is_answered=False)

    def turns(self, messages: list[Message], tools: Any = None) -> Iterator[Turn]:
        messages, start = self._tidy_all(messages, tools), 0
        for end, message in enumerate(messages, 1):
            if end > 1 and is_answer(message):
                yield self._checked_turn(messages[:end], tools, start, is_answered=True)
                start = end

    def fit(self, messages: list[Message]) -> list[Message]:
        """The messages as this template takes them."""
        if any("tool_calls" in message for message in messages):
            messages = self.call_form.apply(messages)
        return [self._fit_reasoning(message) for message in messages]

    def _checked_turn(self, messages: list[Message], tools: Any, start: int, is_answered: bool) -> Turn:
        turn = self._turn(messages, tools, start, is_answered)
        always = self._always_left_out(tuple(map(outline_of, messages)), bool(tools), start, is_answered)
        for part, reason in _ESSENTIAL.items():
            if part in always:
                raise BadRow(reason)
        left_out = turn.left_out | always
        return replace(turn, dropped_reasoning="reasoning" in left_out, left_out=left_out) if always else turn

    def _left_out_of_marks(
        self, outlines: tuple[Outline, ...], has_tools: bool, start: int, is_answered: bool
    ) -> frozenset[Part]:
        """What the template leaves out of any conversation with these turns, whatever its words."""
        tools = MARKED_TOOLS if has_tools else None
        try:
            return self._turn(marked_conversation(outlines), tools, start, is_answered).left_out
        except BadRow:
            # It took the row itself, which has been searched.
            return frozenset()

    def _turn(self, messages: list[Message], tools: Any, start: int, is_answered: bool) -> Turn:
        """The messages before `start` were sought in an earlier turn."""
        shown, end = self.fit(messages), len(messages) - is_answered
        prompt, reply, stop = self.render(shown[:end], tools, asking=True), "", self.stop
        context = (piece for message in messages[start:end] for piece in pieces_of(message, is_trained=False))
        left_out = missing(context, prompt)
        if tools and not start:
            left_out |= missing(tool_pieces(tools), prompt)
        if is_answered:
            reply, stop = self._close(self._reply(shown[:end], shown[end], tools, prompt))
            left_out |= missing(pieces_of(messages[end], is_trained=True), reply)
        return Turn(prompt, reply, stop, "reasoning" in left_out, frozenset(left_out))

    def _find_stop(self) -> str | None:
        """The token that follows an answer. Phi-3 prints its EOS later still, where the model never does."""
        pattern = any_of(self._markers_in(self._tail))
        run = re.search(f"(?:{pattern.pattern})+", self._tail)
        tokens: list[str] = pattern.findall(run[0]) if run else []
        eos: str = self._tokenizer.eos_token
        return eos if eos in tokens else next(iter(tokens), None)

    def _markers_in(self, text: str) -> list[str]:
        return [marker for marker in self._markers if marker in text]

    def _tidy_all(self, messages: list[Message], tools: Any) -> list[Message]:
        tidied = [self._tidy(message) if message["role"] == "assistant" else message for message in messages]
        if found := self._control.search(to_json([tidied, tools])):
            raise ControlToken(f"It spells out {found[0]}, which the model reads as a control token.")
        return tidied

    def _tidy(self, answer: Message) -> Message:
        """With its reasoning apart, where the template has a place for that, and with no stop token."""
        content, reasoning = answer["content"], answer.get("reasoning_content", "")
        if self._knows_reasoning and not reasoning:
            reasoning, content = split_reasoning(content)
        # People end answers with stop tokens by hand, as other tools need. The template adds its own here.
        while (ending := content.rstrip()).endswith(self._typed_stops):
            content = ending.removesuffix(max(filter(ending.endswith, self._typed_stops), key=len)).rstrip()
        if not content.strip() and "tool_calls" not in answer:
            raise BadRow("The answer is empty, apart from its reasoning or its stop token.")
        return answer | {"content": content, "reasoning_content": reasoning.strip()}

    def _fit_reasoning(self, message: Message) -> Message:
        if "reasoning_content" not in message:
            return message
        if message["reasoning_content"] and self._keeps_reasoning:
            return _with_reasoning(message, message["reasoning_content"])
        return {key: value for key, value in message.items() if key != "reasoning_content"}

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
        marked = [*history[:-1], {**history[-1], "content": (history[-1]["content"] or "") + _MARK}]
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
        spans = (token.span() for token in any_of(self._markers_in(answered)).finditer(answered))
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
