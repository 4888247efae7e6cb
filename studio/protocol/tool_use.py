"""What OpenAI's `tools`, `tool_choice` and `response_format` ask for. A mistake raises ValueError."""

import re
from dataclasses import dataclass
from typing import Any, Self

from ..data.json_schemas import JsonSchema
from ..recipe import RecipeError

MAX_TOOLS = 128
_NAME = re.compile(r"[\w.\-]{1,200}")
_A_TOOL = '{"type": "function", "function": {"name": ...}}'

Tool = dict[str, Any]


def check_tools(tools: list[Tool]) -> None:
    """Their parameters are left alone: apps send loose schemas, which only a required call has to obey."""
    names = list(map(_name_of, tools))
    for place, (name, tool) in enumerate(zip(names, tools, strict=True)):
        if name in names[:place]:
            raise ValueError(f"Two tools are called {name}. Rename one")
        if not isinstance(tool["function"].get("parameters") or {}, dict):
            raise ValueError(f"The parameters of {name} are not a JSON schema. Send an object")


def _name_of(tool: Any) -> str:
    function = tool.get("function") if isinstance(tool, dict) and tool.get("type") == "function" else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"Only functions are supported. Write each as {_A_TOOL}")
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name[:80]!r} cannot be a function's name. Use letters, digits, _ - and . alone")
    return name


@dataclass(frozen=True)
class ToolOffer:
    # What the prompt lists.
    tools: list[Tool]
    # The parameters of those that may be called, by name.
    callable: dict[str, dict[str, Any]]
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: list[Tool], choice: Any, parallel: bool = True) -> Self:
        known = {_name_of(tool): tool["function"].get("parameters") or {} for tool in tools}
        names = list(known)
        match choice:
            case "none":
                return cls([], {})
            case "auto" | "required":
                mode = choice
            case {"type": "function"}:
                names, mode, parallel = [_name_of(choice)], "required", False
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                names = list(map(_name_of, allowed))
            case _:
                raise ValueError(f"Send none, auto, required, or one function as {_A_TOOL}")
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"No tool is called {unknown[0]}. Add it to `tools`")
        if mode == "required" and not names:
            raise ValueError("A call is required, but there is no tool to call. Send `tools`")
        return cls(tools, {name: known[name] for name in names}, mode == "required", parallel)


def schema_of(response_format: dict[str, Any]) -> dict[str, Any] | None:
    """None for free text."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            try:
                JsonSchema(schema)
            except RecipeError as error:
                raise ValueError(error.problems["json_schema"].removesuffix(".")) from None
            return schema
        case {"type": "json_schema"}:
            raise ValueError('The schema is missing. Send it as "json_schema": {"name": ..., "schema": ...}')
    raise ValueError("Its `type` has to be text, json_object or json_schema")
