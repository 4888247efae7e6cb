"""A row's conversation, as another model is asked it: a teacher, or an outside model to compare with."""

import json
from collections.abc import Sequence
from itertools import count

from ...data.examples.messages import Message
from ...data.table import cell_text
from ...grading.calls import calls_of


def instructed(messages: Sequence[Message], *instructions: str | None) -> list[Message]:
    """With these before the row's own system prompt: many templates take only one."""
    own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    text = "\n\n".join(filter(None, [*instructions, *own]))
    return [{"role": "system", "content": text}, *messages[len(own) :]] if text else list(messages)


def as_api_messages(turns: Sequence[Message]) -> list[Message]:
    """The API wants arguments as text, and an id that ties each result to its call. Templates do not."""
    messages: list[Message] = []
    numbers, unanswered, ids = count(1), list[str](), dict[str, str]()
    for turn in turns:
        message: Message = {"role": turn["role"], "content": cell_text(turn.get("content"))}
        if calls := calls_of(turn):
            # Mistral's server takes only ids of nine letters and digits.
            unanswered = [f"call{next(numbers):05}" for _ in calls]
            ids = dict(zip((call.get("id") for call in turn["tool_calls"]), unanswered, strict=True))
            functions = (
                {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
                for call in calls
            )
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": function}
                for id, function in zip(unanswered, functions, strict=True)
            ]
        elif turn["role"] == "tool" and unanswered:
            own = ids.get(turn.get("tool_call_id") or "")
            message["tool_call_id"] = own if own in unanswered else unanswered[0]
            unanswered.remove(message["tool_call_id"])
        messages.append(message)
    return messages
