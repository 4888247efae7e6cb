"""Parts a reply into reasoning, text and tool calls while it is being written."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from ....data.json_schemas import JsonSchema
from ....data.tokens.reply_form import ReplyForm
from ....grading.calls import call_start, read_calls
from ....protocol.chat import Chunk, ToolCall
from ....protocol.tool_use import ToolOffer
from ....protocol.verdict import Call
from ....recipe import RecipeError
from .streamed_text import undecided_from

# A tag that has begun, and may turn out to open a call in another family's form.
_OPEN_TAG = re.compile(r"<[^\s<>]{0,30}$|\[[A-Z_]{0,12}$")


class ReplyReader:
    """Calls are held back until the reply has ended, since only a whole one can be read."""

    def __init__(self, form: ReplyForm, prompt: str, offer: ToolOffer) -> None:
        self._form, self._offer, self._held = form, offer, ""
        self._place: Literal["start", "thought", "answer", "text", "calls"] = (
            "thought" if form.opens_a_thought(prompt) else "start"
        )
        self._syntax = form.calls if offer.callable else None
        # White space around a thought is the template's, and not the answer's.
        self._trims = self._place == "thought"
        self.called = False

    def add(self, piece: str, is_last: bool = False) -> Iterator[Chunk | ToolCall]:
        self._held += piece
        if self._place == "start":
            self._look_for_a_thought(is_last)
        if self._place == "thought":
            yield from self._thought(is_last)
        if self._place == "answer":
            self._look_at_the_start(is_last)
        if self._place == "text":
            yield from self._text(is_last)
        if self._place == "calls" and is_last:
            yield from self._calls()

    def _look_for_a_thought(self, is_last: bool) -> None:
        text, opening = self._held.lstrip(), self._form.thought_opening
        if text.startswith(opening):
            self._held, self._place, self._trims = text.removeprefix(opening), "thought", True
        elif is_last or not opening.startswith(text):
            self._place = "answer"

    def _thought(self, is_last: bool) -> Iterator[Chunk]:
        closing = self._form.thought_closing
        thought, closed, rest = (self._held.lstrip() if self._trims else self._held).partition(closing)
        sure = (thought if closed or is_last else thought[: undecided_from(thought, [closing])]).rstrip()
        if sure:
            self._trims = False
            yield Chunk(kind="reasoning", text=sure)
        self._held = thought[len(sure) :]
        if closed:
            self._held, self._place, self._trims = rest, "answer", True

    def _look_at_the_start(self, is_last: bool) -> None:
        text, opening = self._held.lstrip(), self._form.answer_opening.strip()
        if opening and text.startswith(opening):
            self._held, self._place = text.removeprefix(opening), "text"
        elif is_last or not opening.startswith(text):
            is_bare_call = self._syntax and not self._syntax.opening and text.startswith(("{", "<"))
            is_call = self._offer.callable and (opening or is_bare_call or self._offer.required)
            self._held, self._place = text if self._trims else self._held, "calls" if is_call else "text"

    def _text(self, is_last: bool) -> Iterator[Chunk]:
        text, end = self._held, len(self._held)
        if self._offer.callable:
            own = [self._syntax.opening] if self._syntax and self._syntax.opening else []
            starts = [call_start(text), *(text.index(mark) for mark in own if mark in text)]
            if found := [start for start in starts if start is not None]:
                end, self._place = len(text[: min(found)].rstrip()), "calls"
            elif not is_last:
                tag = _OPEN_TAG.search(text)
                end = len(text[: min(undecided_from(text, own), tag.start() if tag else end)].rstrip())
        if end:
            yield Chunk(kind="text", text=text[:end])
        self._held = text[end:]

    def _calls(self) -> Iterator[Chunk | ToolCall]:
        text, offer = self._held, self._offer
        calls, unread = _whole_calls(text), ""
        opening = self._syntax.opening if self._syntax else ""
        if calls is None and opening and (last := text.rfind(opening)) > 0:
            # Those before one that was cut off are still of use.
            calls, unread = _whole_calls(text[:last]) or None, text[last:]
        if calls is None or unread:
            yield _note("The model began a tool call that cannot be read, so it is given as text.")
        if rest := unread if calls else text:
            yield Chunk(kind="text", text=rest)
        calls = calls or []
        if len(calls) > 1 and not offer.parallel:
            yield _note(
                f"The model made {len(calls)} calls where one was asked for. Only the first is given."
            )
            calls = calls[:1]
        for call in calls:
            parameters = offer.callable.get(call.name)
            arguments = self._with_strings_as_written(call.arguments, parameters or {})
            if parameters is None:
                yield _note(f"The model called {call.name}, which is not among the tools that it may call.")
            elif problem := _misfit(arguments, parameters):
                yield _note(f"The arguments for {call.name} do not fit its parameters: {problem}.")
            self.called = True
            yield ToolCall(name=call.name, arguments=arguments)

    def _with_strings_as_written(
        self, arguments: dict[str, Any], parameters: dict[str, Any]
    ) -> dict[str, Any]:
        """Where strings have no quotes, only the schema tells the postcode 10115 from a number."""
        pairs = self._syntax and self._syntax.pairs
        properties = parameters.get("properties")
        if not pairs or pairs.quotes[0] or not isinstance(properties, dict):
            return arguments
        typed = dict(arguments)
        for key, value in arguments.items():
            if not isinstance(value, str) and _takes_only_text(properties.get(key)):
                pattern = f"{re.escape(key + pairs.after_key)}(.*?){re.escape(pairs.after_value)}"
                written = (
                    text for text in re.findall(pattern, self._held, re.DOTALL) if _spells(text, value)
                )
                typed[key] = next(written, json.dumps(value, ensure_ascii=False))
        return typed


def _whole_calls(text: str) -> list[Call] | None:
    calls = read_calls(text)
    return calls if all(isinstance(call.arguments, dict) for call in calls or ()) else None


def _takes_only_text(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string"


def _spells(text: str, value: Any) -> bool:
    with suppress(ValueError):
        return bool(text == repr(value) or json.loads(text) == value)
    return False


def _misfit(arguments: dict[str, Any], parameters: dict[str, Any]) -> str | None:
    try:
        return JsonSchema(parameters).problem_with(arguments)
    except RecipeError:
        return None  # No schema, so nothing to fit.


def _note(text: str) -> Chunk:
    return Chunk(kind="note", text=text)
