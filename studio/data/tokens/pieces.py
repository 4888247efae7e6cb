"""A conversation as the pieces of text that must reach the model, and the search for them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from ..examples.messages import Message, split_reasoning
from ..images.marks import split_at_images

# An `aside` is the text beside a call. `context_reasoning` is that of a turn which is not trained.
Part = Literal[
    "system", "user", "tool", "assistant", "aside", "call", "reasoning", "context_reasoning", "tools"
]
Piece = tuple[Part, Any]
_ESCAPE = re.compile(r"""\\([nrt\\'"])""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


def pieces_of(message: Message, is_trained: bool) -> Iterator[Piece]:
    if message["role"] != "assistant":
        pieces = (
            split_at_images(message["content"]) if "<image " in message["content"] else [message["content"]]
        )
        yield from ((message["role"], piece) for piece in pieces if isinstance(piece, str))
        return
    thought, text = split_reasoning(message["content"])
    for reasoning in (thought, message.get("reasoning_content", "")):
        yield "reasoning" if is_trained else "context_reasoning", reasoning
    yield "aside" if "tool_calls" in message else "assistant", text
    for call in message.get("tool_calls", ()):
        yield "call", call["function"]["name"]
        yield from (("call", leaf) for leaf in _leaves(call["function"]["arguments"]))


def tool_pieces(schema: Any) -> Iterator[Piece]:
    """Names, descriptions and choices. Each template has its own words for types, so those are not sought."""
    if isinstance(schema, list):
        for item in schema:
            yield from tool_pieces(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                yield from (("tools", name) for name in value)
                yield from tool_pieces(list(value.values()))
            elif key in ("name", "description") and isinstance(value, str):
                # A template may print each line as a comment.
                yield from (("tools", line) for line in value.splitlines())
            elif key == "enum":
                yield from (("tools", leaf) for leaf in _leaves(value))
            else:
                yield from tool_pieces(value)


def missing(pieces: Iterable[Piece], text: str) -> set[Part]:
    return {part for part, value in pieces if not is_in(value, text)}


def is_in(value: Any, text: str) -> bool:
    """A template may trim a text, and quote it as JSON or Python does, or with backslashes of its own."""
    if not isinstance(value, str):
        return json.dumps(value) in text or str(value) in text
    value = value.strip()
    return (
        value in text
        or json.dumps(value, ensure_ascii=False)[1:-1] in text
        or json.dumps(value)[1:-1] in text
        or repr(value)[1:-1] in text
        or ("\\" in text and value in _ESCAPE.sub(lambda escape: _ESCAPED.get(escape[1], escape[1]), text))
    )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


class Outline(NamedTuple):
    """All that a turn is, apart from its words."""

    role: str
    has_text: bool
    has_reasoning: bool
    calls: int
    has_ids: bool


def outline_of(message: Message) -> Outline:
    calls = message.get("tool_calls", ())
    return Outline(
        message["role"],
        not calls or bool(split_reasoning(message["content"])[1].strip()),
        bool(message.get("reasoning_content")),
        len(calls),
        "tool_call_id" in message or any("id" in call for call in calls),
    )


def marked_conversation(outlines: Iterable[Outline]) -> list[Message]:
    """Turns whose every piece is a word of its own.

    A row's text may occur by chance, as when a tool's result "Hull" is also in the question. These cannot.
    """
    messages: list[Message] = []
    unanswered: list[str] = []
    for position, outline in enumerate(outlines):
        message: Message = {"role": outline.role, "content": f"Zq{position}Text" * outline.has_text}
        if outline.has_reasoning:
            message["reasoning_content"] = f"Zq{position}Thought"
        if outline.calls:
            unanswered = [f"z{position:04}q{index:03}" for index in range(outline.calls)]
            message["tool_calls"] = [_marked_call(id, outline.has_ids) for id in unanswered]
        if outline.role == "tool":
            id = unanswered.pop(0) if unanswered else "z00000000"
            message |= {"tool_call_id": id} if outline.has_ids else {}
        messages.append(message)
    return messages


def _marked_call(id: str, has_id: bool) -> dict[str, Any]:
    function = {"name": f"{id}Name", "arguments": {f"{id}Key": f"{id}Value"}}
    return {"type": "function", "function": function} | ({"id": id} if has_id else {})


_MARKED_PARAMETERS = {
    "type": "object",
    "properties": {"ZqParameter": {"type": "string", "description": "ZqMeaning"}},
    "required": ["ZqParameter"],
}
MARKED_TOOLS = [
    {
        "type": "function",
        "function": {"name": "ZqTool", "description": "ZqPurpose", "parameters": _MARKED_PARAMETERS},
    }
]
