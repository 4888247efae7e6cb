"""How Anthropic, Bedrock, Gemini, OpenAI and LLaMA-Factory spell the parts of a turn, and a tool."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..table import cell_text, fold

Part = dict[str, Any]

_GROUPS = ("functionDeclarations", "function_declarations", "tools")
_MEDIA = re.compile(r"(input|output)?(image|audio|video|file|document|inlinedata)(url|data|assetpointer)?")


@dataclass
class Parts:
    """A turn's parts, sorted by what they are. Calls and results are in OpenAI's spelling."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Part] = field(default_factory=list)
    has_media: bool = False
    # What the parts call themselves that are none of these.
    unknown: list[str] = field(default_factory=list)


def first_of(values: dict[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def _text(found: Parts, part: Part) -> None:
    text = cell_text(first_of(part, "text", "value", "content", "refusal"))
    (found.reasoning if part.get("thought") else found.texts).append(text)


def _reasoning(found: Parts, part: Part) -> None:
    given = first_of(part, "thinking", "reasoning", "reasoningText", "text", "value")
    found.reasoning.append(cell_text(given.get("text") if isinstance(given, dict) else given))


def _call(found: Parts, part: Part) -> None:
    found.calls.append(part.get("value") or part | {"id": first_of(part, "call_id", "id", "toolUseId")})


def _result(found: Parts, part: Part) -> None:
    content = first_of(part, "content", "response", "output", "value")
    call = first_of(part, "tool_use_id", "toolUseId", "tool_call_id", "call_id", "id")
    found.results.append({"role": "tool", "content": content, "name": part.get("name"), "tool_call_id": call})


# By a part's `type`, or else by its key, without case or underscores.
_READERS: dict[str, Callable[[Parts, Part], None]] = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "refusal"), _text),
    **dict.fromkeys(("reasoning", "thinking", "reasoningcontent"), _reasoning),
    **dict.fromkeys(("tooluse", "toolcall", "functioncall"), _call),
    **dict.fromkeys(("toolresult", "functionresponse", "functioncalloutput"), _result),
    "cachepoint": lambda found, part: None,
}


def read_parts(parts: list[Any]) -> Parts:
    found = Parts()
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            found.unknown.append(type(part).__name__)
            continue
        kind = cell_text(first_of(part, "type", "content_type"))
        names = {_plain(name): name for name in ([kind] if kind else part) if kind or part[name] is not None}
        if name := next((name for name in names if name in _READERS), None):
            inner = None if kind else part[names[name]]
            _READERS[name](found, inner if isinstance(inner, dict) else part)
        elif any(map(_MEDIA.fullmatch, names)):
            found.has_media = True
        else:
            found.unknown.append(next(iter(names.values()), "")[:40])
    return found


def is_text_part(part: Any) -> bool:
    """Bedrock's has no type, and a tool's own data may have a `text` among its keys."""
    return isinstance(part, dict) and (part.get("type") == "text" or part.keys() == {"text"})


def functions_in(tools: list[Any]) -> Iterator[Any]:
    """Each tool by itself, though some come in groups."""
    for tool in tools:
        if not isinstance(tool, dict) or "function" in tool:
            yield tool
        elif isinstance(group := first_of(tool, *_GROUPS), list):
            yield from functions_in(group)
        else:
            yield _with_parameters(tool)


def _with_parameters(tool: Part) -> Part:
    spec = tool["toolSpec"] if isinstance(tool.get("toolSpec"), dict) else tool
    function = {
        "parameters" if key in ("input_schema", "inputSchema") else key: item for key, item in spec.items()
    }
    schema = function.get("parameters")
    if isinstance(schema, dict) and schema and all(isinstance(item, dict) for item in schema.values()):
        if spec is not tool and "json" in schema:
            function["parameters"] = schema["json"]
        elif "properties" not in schema:
            # xLAM lists the arguments alone, where templates look for a JSON schema.
            function["parameters"] = {"type": "object", "properties": schema}
    return function


def _plain(name: str) -> str:
    return fold(name[:40]).replace("_", "")
