"""How a chat template writes reasoning, an answer and tool calls, read off replies made of marks."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..examples.messages import BadRow, Message
from .chat_template import ChatTemplate, Turn
from .pieces import MARKED_TOOLS

THINK, END_THINK = "<think>", "</think>"
# Stands for the function's name in a `CallSyntax`.
NAME = "ZqName"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER, _THOUGHT = "ZqAnswer", "ZqThought"
_TEXTS = {"ZqKeyA": "ZqValueA", "ZqKeyB": "ZqValueB"}
_NUMBERS = {"ZqKeyA": 7001, "ZqKeyB": 7002}
_TAG = re.compile(r"\s*(?:<[^<>]+>|\[[A-Z_]+\])")


@dataclass(frozen=True)
class PairSyntax:
    """Arguments as keys and values with the template's own text around them, where they are not JSON."""

    after_key: str
    # Ends every value, where strings have no quotes.
    after_value: str
    between: str
    quotes: tuple[str, str]
    # As Python spells it, or as JSON does.
    false: str
    # A whole call that has no arguments.
    bare_call: str


@dataclass(frozen=True)
class CallSyntax:
    # Before and after the arguments.
    head: str
    tail: str
    # None where the arguments are a JSON object.
    pairs: PairSyntax | None
    # None unless several calls are whole ones in a row.
    between_calls: str | None
    stop: str

    @property
    def opening(self) -> str:
        """What tells a call from text. Llama has nothing before its JSON."""
        before = self.head.partition(NAME)[0]
        return (tag[0] if (tag := _TAG.match(before)) else before.partition("{")[0]).strip()


class ReplyForm:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.thought_opening, self.thought_closing = THINK, END_THINK
        # In gpt-oss and its like, what sends text to the user and not to a tool.
        self.answer_opening = ""
        # Gemma 4 prints a thought only before a call.
        calling = _calling(_TEXTS)
        thoughts = (
            self._reply(one | {"reasoning_content": _THOUGHT}) for one in ({"content": _ANSWER}, calling)
        )
        before, thought, after = next((one for one in thoughts if _THOUGHT in one), "").partition(_THOUGHT)
        self.prints_thoughts = bool(thought)
        # The white space that it prints before the opening.
        self.thought_indent = before.removesuffix(before.lstrip()) if before.strip() else ""
        if thought and END_THINK not in after and before.strip():
            self.thought_opening = before.strip()
            if _ANSWER in after:
                self.answer_opening = self._reply({"content": _ANSWER}).partition(_ANSWER)[0]
                closing = after.partition(_ANSWER)[0].removesuffix(self.answer_opening)
            else:
                closing = after.removesuffix(self._reply(calling))
            self.thought_closing = closing.strip() or END_THINK

    def opens_a_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.thought_opening)

    def may_think(self, prompt: str) -> bool:
        """A template turns thinking off by closing the thought in the prompt."""
        is_closed = not self.answer_opening and prompt.rstrip().endswith(self.thought_closing)
        return self.prints_thoughts and not is_closed

    @cached_property
    def lists_tools(self) -> bool:
        try:
            return "ZqTool" in self._template.render([_QUESTION], MARKED_TOOLS, asking=True)
        except BadRow:
            return False

    @cached_property
    def calls(self) -> CallSyntax | None:
        """None if the template prints none."""
        if (turn := self._turn(_calling(_TEXTS))) is None:
            return None
        one, two = self._calls(_TEXTS), self._calls(_TEXTS, _TEXTS)
        repeated = re.fullmatch(rf"{re.escape(one)}(\s*){re.escape(one)}", two)
        between = repeated[1] if repeated else None
        for separators in ((", ", ": "), (",", ":")):
            head, found, tail = one.partition(json.dumps(_TEXTS, separators=separators))
            if found:
                return CallSyntax(head, tail, None, between, turn.stop)
        texts, numbers = _around(one, _TEXTS), _around(self._calls(_NUMBERS), _NUMBERS)
        if not (texts and numbers):
            return None
        head, after_key, between_pairs, _, tail = numbers
        quotes = texts[1].removeprefix(after_key), texts[2].removesuffix(between_pairs)
        after_value = tag[0] if not quotes[0] and (tag := _TAG.match(between_pairs)) else ""
        false = "False" if "False" in self._calls({"ZqKeyA": False}) else "false"
        pairs = PairSyntax(
            after_key, after_value, between_pairs.removeprefix(after_value), quotes, false, self._calls({})
        )
        return CallSyntax(head, tail.removeprefix(after_value), pairs, between, turn.stop)

    def _calls(self, *arguments: dict[str, Any]) -> str:
        return self._reply(_calling(*arguments)).rpartition(self.thought_closing)[2].lstrip("\n")

    def _reply(self, message: Message) -> str:
        turn = self._turn(message)
        return turn.reply.removesuffix(turn.stop) if turn else ""

    def _turn(self, message: Message) -> Turn | None:
        tools = MARKED_TOOLS if "tool_calls" in message else None
        try:
            return next(self._template.turns([_QUESTION, {"role": "assistant", **message}], tools))
        except BadRow:
            return None


def _calling(*arguments: dict[str, Any]) -> Message:
    calls = [{"type": "function", "function": {"name": NAME, "arguments": one}} for one in arguments]
    return {"content": "", "tool_calls": calls}


def _around(text: str, arguments: dict[str, Any]) -> list[str] | None:
    """The five texts around two keys and their values."""
    parts = re.split("|".join(str(mark) for pair in arguments.items() for mark in pair), text)
    return parts if len(parts) == 5 else None
