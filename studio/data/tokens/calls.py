"""Tool calls in the form that a chat template wants them."""

import hashlib
import json
import re
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from ..examples.messages import BadRow, Message
from .pieces import Outline, marked_conversation, missing, pieces_of

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class CallForm(NamedTuple):
    # DeepSeek-R1 only prints the calls of a turn whose content is null.
    null_content: bool = False
    # DeepSeek joins the arguments to its own text.
    text_arguments: bool = False
    # Mistral wants nine letters or digits, on each call and on its result.
    short_ids: bool = False

    def apply(self, messages: list[Message]) -> list[Message]:
        if self.short_ids:
            messages = _with_short_ids(messages)
        return [self._with_calls(message) if "tool_calls" in message else message for message in messages]

    def _with_calls(self, message: Message) -> Message:
        if self.null_content and not message["content"].strip():
            message = message | {"content": None}
        if self.text_arguments:
            message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        return message


def find_call_form(render: Callable[[list[Message]], str]) -> CallForm:
    """The form nearest to the rows' own in which a template prints a call."""
    question = Outline("user", True, False, 0, False)
    asked, called, result = marked_conversation(
        [question, Outline("assistant", False, False, 1, False), question._replace(role="tool")]
    )
    [call] = called["tool_calls"]
    # Files have calls with no ids, and with ids as OpenAI writes them.
    long_id = "call_0123456789"
    with_ids = [asked, called | {"tool_calls": [call | {"id": long_id}]}, result | {"tool_call_id": long_id}]

    def prints(form: CallForm, messages: list[Message]) -> bool:
        try:
            text = render(form.apply(messages))
        except BadRow:
            return False
        is_python = str(call["function"]["arguments"]) in text
        return not (is_python or missing(pieces_of(called, is_trained=False), text))

    forms = (CallForm(*choices) for choices in product((False, True), repeat=3))
    fitting = (form for form in forms if prints(form, [asked, called, result]) and prints(form, with_ids))
    return next(fitting, CallForm())


def _with_text_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """A result gets the id of the call that it names, or else of the first that has no result yet."""
    renamed = []
    unanswered: list[tuple[str | None, str]] = []
    for position, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            ids = [_short_id(call.get("id"), position, index, call) for index, call in enumerate(calls)]
            unanswered += [(call.get("id"), id) for call, id in zip(calls, ids, strict=True)]
            message = message | {"tool_calls": [c | {"id": id} for c, id in zip(calls, ids, strict=True)]}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            place = next((place for place, (id, _) in enumerate(unanswered) if id == given), 0)
            id = unanswered.pop(place)[1] if unanswered else _short_id(given, position)
            message = message | {"tool_call_id": id}
        else:
            unanswered = []
        renamed.append(message)
    return renamed


def _short_id(given: str | None, *identity: object) -> str:
    if given and _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:9]
