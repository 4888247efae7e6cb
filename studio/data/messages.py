"""Conversations as people store them, turned into the one form that chat templates take."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from . import limits
from .layouts import fold
from .records import to_json
from .table import cell_text, is_too_deep

Message = dict[str, Any]

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "ai", "model", "bard", "bing", "chatbot"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class BadRow(Exception):
    """This row cannot be used. The message is the reason that the user reads."""


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and _role_name(_lower_keys(value)) in _ROLES


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def parse_cell(value: Any, what: str) -> Any:
    """A list or an object, which a sheet holds as text: JSON, or Python's spelling from a data frame."""
    if not isinstance(value, str):
        return value
    try:
        try:
            parsed = json.loads(value, strict=False)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):
                # A NumPy array prints its items with no commas. Inside a string a line break is escaped.
                literal = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
            parsed = json.loads(json.dumps(literal))
        # An escape may spell half a character, which no tokenizer takes.
        to_json(parsed).encode()
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"The {what} cannot be read as JSON.") from None
    if is_too_deep([parsed]):
        raise BadRow(f"The {what} is nested more than {limits.MAX_NESTING} levels deep.")
    return parsed


def read_messages(value: Any) -> list[Message]:
    if is_blank(value):
        raise BadRow("The conversation is empty.")
    turns = parse_cell(value, "conversation")
    if is_turn(turns):
        turns = [turns]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow("The conversation is not a list of turns, each with a role and content.")
    if len(turns) > limits.MAX_MESSAGES:
        raise BadRow(f"The conversation has over {limits.MAX_MESSAGES:,} turns, which is the limit.")
    messages: list[Message] = []
    for turn in map(_lower_keys, turns):
        message = _read_turn(turn)
        if _ROLES[_role_name(turn)] == "call" and messages and messages[-1]["role"] == "assistant":
            # ShareGPT gives each call a turn of its own, though the model makes them in one.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        elif message["role"] != "system" or message["content"].strip():
            messages.append(message)
    return messages


def read_turns_or_text(value: Any, role: str) -> list[Message]:
    """A prompt or an answer, which may be plain text or whole turns."""
    # OpenAI's preference files wrap the prompt's turns in an object.
    parsed = value.get("messages", value) if isinstance(value, dict) and role == "user" else value
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            parsed = parse_cell(value, "cell")
    # An answer that is one JSON object with a "role" in it may be just what the model should write.
    if is_conversation(parsed) or is_turn(value):
        return read_messages(parsed)
    return [{"role": role, "content": cell_text(value)}]


def read_transcript(value: Any) -> list[Message]:
    """A whole conversation as one text, the way Anthropic's preference pairs hold it. Otherwise nothing."""
    if not (isinstance(value, str) and value.lstrip().startswith("Human:")):
        return []
    _, *pieces = re.split(r"(?:^\s*|\n\n)(Human|Assistant): ?", value)
    return read_messages([{"role": r, "content": c} for r, c in zip(pieces[::2], pieces[1::2], strict=True)])


def read_tools(value: Any) -> list[Any]:
    tools = [] if is_blank(value) else parse_cell(value, "list of tools") or []
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list):
        raise BadRow("The tools are not a list.")
    wrapped = []
    for tool in (parse_cell(tool, "tool") for tool in tools):
        if not isinstance(tool, dict):
            raise BadRow("A tool is not a JSON object with a name and parameters.")
        function = {key: item for key, item in tool.items() if key != "type"}
        wrapped.append(tool if "function" in tool else {"type": "function", "function": function})
    return wrapped


def check_conversation(messages: list[Message]) -> None:
    if not any(is_answer(message) for message in messages[1:]):
        has_answer = bool(messages) and is_answer(messages[0])
        raise BadRow("No prompt comes before the answer." if has_answer else "The answer is missing.")
    for message in messages:
        if message["role"] == "assistant" and not (message["content"].strip() or "tool_calls" in message):
            raise BadRow("The answer is empty.")
        if message["role"] == "user" and not message["content"].strip():
            raise BadRow("The prompt is empty.")


def is_answer(message: Message) -> bool:
    """An assistant turn to learn from. OpenAI's files mark the others with a weight of 0."""
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that an answer opens with, between think tags, and the rest."""
    if content.lstrip().startswith("<think>") and "</think>" in content:
        reasoning, _, answer = content.lstrip().removeprefix("<think>").partition("</think>")
        return reasoning.strip(), answer.lstrip("\n")
    return "", content


def has_reasoning(message: Message) -> bool:
    return is_answer(message) and bool(
        message.get("reasoning_content") or split_reasoning(message["content"])[0]
    )


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _lower_keys(turn: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in turn.items()}


def _first(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _role_name(turn: dict[str, Any]) -> str:
    return fold(cell_text(_first(turn, _ROLE_KEYS))[:40])


def _read_turn(turn: dict[str, Any]) -> Message:
    if not (name := _role_name(turn)):
        raise BadRow("A turn has no role.")
    if name not in _ROLES:
        raise BadRow(f'The role "{name}" is unknown. Use system, user, assistant or tool.')
    role, content = _ROLES[name], _first(turn, CONTENT_KEYS)
    if role == "call":
        if not (calls := _read_calls(content)):
            raise BadRow("A tool call names no function.")
        return {"role": "assistant", "content": "", "tool_calls": calls}
    message: Message = {"role": role, "content": _read_content(content, role)}
    if role == "tool":
        message |= {key: cell_text(turn[key]) for key in ("name", "tool_call_id") if turn.get(key)}
    if role == "assistant":
        given = turn.get("tool_calls") or turn.get("function_call")
        if not is_blank(given) and (calls := _read_calls(given)):
            message["tool_calls"] = calls
        if not is_blank(reasoning := _first(turn, _REASONING_KEYS)):
            message["reasoning_content"] = cell_text(reasoning)
        if turn.get("weight") == 0:
            message["weight"] = 0
    return message


def _read_content(content: Any, role: str) -> str:
    if not isinstance(content, list):
        return cell_text(content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if role == "tool" and not (
        content and all(isinstance(p, dict) and p.get("type") == "text" for p in parts)
    ):
        return json.dumps(content, ensure_ascii=False)
    if None in texts:
        raise BadRow("A turn holds an image or another part that is not text. Only text is trained.")
    return "\n".join(map(cell_text, texts))


def _read_calls(value: Any) -> list[dict[str, Any]]:
    parsed = parse_cell(value, "tool call")
    calls = []
    for call in parsed if isinstance(parsed, list) else [parsed]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or is_blank(function.get("name")):
            raise BadRow("A tool call names no function.")
        # OpenAI's files hold the arguments as a string, which a template would encode a second time.
        given = _first(function, ("arguments", "parameters"))
        arguments = {} if is_blank(given) else parse_cell(given, "tool call's arguments")
        if not isinstance(arguments, dict):
            raise BadRow("A tool call's arguments are not a JSON object.")
        identity = {"id": cell_text(call["id"])} if call.get("id") else {}
        named = {"name": cell_text(function["name"]), "arguments": arguments}
        calls.append({**identity, "type": "function", "function": named})
    return calls
