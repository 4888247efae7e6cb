"""Conversations as people store them, turned into the one form that chat templates take."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from .. import limits
from ..records import to_json
from ..table import cell_text, fold, is_too_deep
from .providers import Parts, first_of, functions_in, is_text_part, read_parts

Message = dict[str, Any]
# What was left out of a row, each as the start of a sentence for the user.
Remarks = set[str]

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "ai", "model", "bard", "bing", "chatbot"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
ROLE_KEYS = ("role", "from", "speaker", "sender")
CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each key that says whether a turn is trained, and its value for "no".
_FLAGS = dict.fromkeys(
    ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "train", "training", "trainable", "label"),
    False,
) | {"masked": True}
TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True}
TRUTHS |= {"false": False, "no": False, "0": False, "0.0": False}
# The name of a column, or of a key in a turn, that holds a picture or the like.
MEDIA_NAME = re.compile(r"(image|img|audio|video)s?(_(url|path|file)s?)?")
_NOT_TEXT = "A turn holds an image, a sound or a file, which is not text."


class BadRow(Exception):
    """This row cannot be used. The message is the reason that the user reads."""


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and _role_name(_lower_keys(value)) in _ROLES


def role_of(turn: dict[str, Any]) -> str | None:
    return _ROLES.get(_role_name(_lower_keys(turn)))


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


def unpacked(value: Any) -> Any:
    """The list or object that a cell spells, if it does. Otherwise the cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            return parse_cell(value, "cell")
    return value


def read_messages(value: Any, remarks: Remarks | None = None) -> list[Message]:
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
        if turn.get("type") in ("function_call", "function_call_output") and not _role_name(turn):
            # OpenAI's Responses API lists these among the turns.
            turn = {"role": "tool" if "output" in turn else "tool_call", "content": [turn]}
        is_call = _ROLES.get(_role_name(turn)) == "call"
        for message in _read_turn(turn):
            if is_call and messages and _is_same_answer(messages[-1], message):
                # ShareGPT gives each call a turn of its own, though the model makes them in one.
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            elif message["role"] != "system" or message["content"].strip():
                messages.append(message)
        if remarks is not None:
            left = (key for key, item in turn.items() if not is_blank(item))
            remarks.update(f'The key "{key[:60]}" in a turn is not used' for key in left)
    return messages


def read_turns_or_text(value: Any, role: str, remarks: Remarks | None = None) -> list[Message]:
    """A prompt or an answer, which may be plain text or whole turns."""
    # OpenAI's preference files wrap the prompt's turns in an object.
    parsed = value.get("messages", value) if isinstance(value, dict) and role == "user" else unpacked(value)
    # An answer that is one JSON object with a "role" in it may be just what the model should write.
    if is_conversation(parsed) or is_turn(value):
        return read_messages(parsed, remarks)
    if isinstance(value, list) and any(map(is_text_part, value)):
        return read_messages([{"role": role, "content": value}], remarks)
    return [{"role": role, "content": answer_text(value) if role == "assistant" else cell_text(value)}]


def answer_text(value: Any) -> str:
    """A list is what the model should write, brackets and all."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else cell_text(value)


def read_system(value: Any) -> str:
    """Bedrock and Anthropic hold it as parts, and Gemini as a turn."""
    parsed = unpacked(value)
    parts = first_of(parsed, "parts", "content") if isinstance(parsed, dict) else parsed
    parts = [parts] if isinstance(parts, dict) or (isinstance(parts, str) and is_turn(parsed)) else parts
    if isinstance(parts, list) and (isinstance(parsed, dict) or any(map(is_text_part, parts))):
        return "\n".join(_checked(read_parts(parts)).texts)
    return cell_text(value)


def read_transcript(value: Any) -> list[Message]:
    """A whole conversation as one text, the way Anthropic's preference pairs hold it. Otherwise nothing."""
    if not (isinstance(value, str) and value.lstrip().startswith("Human:")):
        return []
    _, *pieces = re.split(r"(?:^\s*|\n\n)(Human|Assistant): ?", value)
    return read_messages([{"role": r, "content": c} for r, c in zip(pieces[::2], pieces[1::2], strict=True)])


def read_open_transcript(value: Any) -> list[Message]:
    """A transcript that ends where the answer is to start. Otherwise nothing."""
    if not (isinstance(value, str) and value.rstrip().endswith("Assistant:")):
        return []
    return read_transcript(value.rstrip().removesuffix("Assistant:").rstrip())


def read_tools(value: Any) -> list[Any]:
    tools = [] if is_blank(value) else parse_cell(value, "list of tools") or []
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list):
        raise BadRow("The tools are not a list.")
    wrapped = []
    for tool in functions_in([parse_cell(tool, "tool") for tool in tools]):
        if not isinstance(tool, dict):
            raise BadRow("A tool is not a JSON object with a name and parameters.")
        function = {key: item for key, item in tool.items() if key != "type"}
        wrapped.append(tool if "function" in tool else {"type": "function", "function": function})
    return wrapped


def check_conversation(messages: list[Message]) -> None:
    if not any(is_answer(message) for message in messages[1:]):
        if messages and messages[-1].get("weight") == 0:
            raise BadRow("Every answer is marked as not to be trained.")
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


def as_context(prompt: list[Message]) -> list[Message]:
    """Nobody chose the earlier replies in a prompt, so they are not trained."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that an answer opens with, and the rest. DeepSeek-R1's opening tag is in its prompt."""
    thought, closed, answer = content.partition("</think>")
    if closed and (thought.lstrip().startswith("<think>") or "<think>" not in thought):
        return thought.lstrip().removeprefix("<think>").strip(), answer.lstrip("\n")
    return "", content


def has_reasoning(message: Message) -> bool:
    return is_answer(message) and bool(
        message.get("reasoning_content") or split_reasoning(message["content"])[0]
    )


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _lower_keys(turn: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in turn.items()}


def _role_name(turn: dict[str, Any]) -> str:
    return fold(cell_text(first_of(turn, *ROLE_KEYS))[:40])


def _take(turn: dict[str, Any], *keys: str) -> Any:
    """The first of these that is filled. It leaves the turn, so what stays there is what nothing read."""
    key = next((key for key in keys if not is_blank(turn.get(key))), None)
    return turn.pop(key) if key else first_of(turn, *keys)


def _is_same_answer(earlier: Message, later: Message) -> bool:
    return bool(earlier["role"] == "assistant" and earlier.get("weight") == later.get("weight"))


def _read_turn(turn: dict[str, Any]) -> list[Message]:
    """Some providers put the results of tools in the user's turn, which then gives several."""
    if not (name := _role_name(turn)):
        raise BadRow("A turn has no role.")
    if name not in _ROLES:
        raise BadRow(f'The role "{name}" is unknown. Use system, user, assistant or tool.')
    if any(MEDIA_NAME.fullmatch(key) and not is_blank(item) for key, item in turn.items()):
        raise BadRow(_NOT_TEXT)
    _take(turn, *ROLE_KEYS)
    role, content = _ROLES[name], _take(turn, *CONTENT_KEYS)
    parts = _read_content(content, role)
    message: Message = {"role": "assistant" if role == "call" else role, "content": "\n".join(parts.texts)}
    if role == "tool":
        message |= {key: cell_text(turn.pop(key)) for key in ("name", "tool_call_id") if turn.get(key)}
    if message["role"] == "assistant":
        given = [*parts.calls, _take(turn, "tool_calls", "function_call")]
        if calls := [call for one in given if not is_blank(one) for call in read_tool_calls(one)]:
            message["tool_calls"] = calls
        elif role == "call":
            raise BadRow("A tool call names no function.")
        if not is_blank(reasoning := "\n".join(parts.reasoning) or _take(turn, *_REASONING_KEYS)):
            message["reasoning_content"] = cell_text(reasoning)
    elif parts.calls or parts.reasoning:
        raise BadRow("A turn that is not the assistant's holds a tool call or reasoning.")
    if _is_marked_untrained(turn, message["role"]) and message["role"] == "assistant":
        message["weight"] = 0
    results = [one for result in parts.results for one in _read_turn(result)]
    return results if results and not (parts.texts or parts.calls) else [*results, message]


def _is_marked_untrained(turn: dict[str, Any], role: str) -> bool:
    """A flag that cannot be obeyed, such as a weight of 0.5, stays in the turn."""
    untrained = False
    for key in turn.keys() & _FLAGS.keys():
        truth = TRUTHS.get(cell_text(turn[key]).strip().lower())
        untrained = untrained or truth == _FLAGS[key]
        if truth == _FLAGS[key] or (truth is not None and role == "assistant"):
            del turn[key]
    return untrained


def _read_content(content: Any, role: str) -> Parts:
    parts = read_parts(content) if isinstance(content, list) else Parts(texts=[cell_text(content)])
    if role == "call":
        return parts if parts.calls else Parts(calls=[content])
    if not isinstance(content, list) or parts.results:
        return _checked(parts)
    if role == "tool":
        # Bedrock wraps a result's data.
        data = [one["json"] for one in content if isinstance(one, dict) and one.keys() == {"json"}]
        if data and len(data) == len(content):
            return Parts(texts=list(map(answer_text, data)))
        is_data = not any(map(is_text_part, content))
    else:
        is_data = bool(content) and len(parts.unknown) == len(content)
    return Parts(texts=[answer_text(content)]) if is_data else _checked(parts)


def _checked(parts: Parts) -> Parts:
    if parts.has_media:
        raise BadRow(_NOT_TEXT)
    if parts.unknown:
        raise BadRow(f'A turn holds a part called "{parts.unknown[0]}", which is not known. Remove it.')
    return parts


def read_tool_calls(value: Any) -> list[dict[str, Any]]:
    parsed = parse_cell(value, "tool call")
    calls = []
    for call in parsed if isinstance(parsed, list) else [parsed]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or is_blank(function.get("name")):
            raise BadRow("A tool call names no function.")
        # OpenAI's files hold the arguments as a string, which a template would encode a second time.
        given = first_of(function, "arguments", "parameters", "args", "input")
        arguments = {} if is_blank(given) else parse_cell(given, "tool call's arguments")
        if not isinstance(arguments, dict):
            raise BadRow("A tool call's arguments are not a JSON object.")
        identity = {"id": cell_text(call["id"])} if call.get("id") else {}
        named = {"name": cell_text(function["name"]), "arguments": arguments}
        calls.append({**identity, "type": "function", "function": named})
    return calls
