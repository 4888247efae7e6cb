"""The tools in a Modelfile, for templates that write tools and calls as JSON: Ollama reads no other form."""

import json
import re
from dataclasses import dataclass
from string import Template
from typing import Any

from ...data.examples.messages import BadRow, Message
from ...data.tokens.chat_template import ChatTemplate
from ...data.tokens.pieces import MARKED_TOOLS
from ...data.tokens.reply_form import NAME, ReplyForm

SYSTEM, _TOOLS = "ZqSystem", "ZqTools"
_USER, _RESULT = "ZqUser", "ZqResult"
_ARGUMENTS = {"ZqKey": "ZqValue"}
# What can stand in a Go template, and in a Modelfile, as it is.
_PLAIN_TAG = re.compile(r"[\w<>|\[\]:]*")
_OPENING = Template("{{ if .System }}$with_system{{ else }}$without{{ end }}")
# Ollama takes the first text under `if .ToolCalls` for the tag, and a quoted one is no text to it.
_MESSAGES = Template("""\
{{- if .ToolCalls }}{{ if false }}$tag{{ end }}$before_calls{{ with .Content }}{{ . }}{{ "\\n" }}{{ end }}
{{- range $$place, $$_ := .ToolCalls }}{{ if $$place }}$between_calls{{ end }}
{{- "" }}$before_name{{ .Function.Name }}$before_arguments$arguments$after_call
{{- end }}$before_results
{{- else if eq .Role "tool" }}{{ if eq $$last "tool" }}$before_next_result{{ end }}{{ .Content }}$after_result
{{- else""")


@dataclass(frozen=True)
class ToolFrame:
    """The text that a chat template puts around tools, calls and results."""

    # Up to the first question, with marks for the system message and the tools.
    with_system: str
    without_system: str
    between_tools: str
    # Of the tools' JSON. None for one line.
    indent: int | None
    before_calls: str
    # Around a call's name and arguments.
    call: tuple[str, str, str]
    # By which Ollama knows a call in an answer.
    tag: str
    between_calls: str
    before_results: str
    after_result: str
    before_next_result: str

    def go_opening(self) -> str:
        texts = {"with_system": self._go(self.with_system), "without": self._go(self.without_system)}
        return _OPENING.substitute(texts)

    def go_messages(self) -> str:
        """The branches for a turn that calls, and for a result."""
        before_name, before_arguments, after_call = self.call
        texts = {name: text for name, text in vars(self).items() if isinstance(text, str)}
        texts |= {"before_name": before_name, "before_arguments": before_arguments + "{"}
        literals = {name: literal(text) for name, text in (texts | {"after_call": "}" + after_call}).items()}
        arguments = _members(".Function.Arguments", "{{ json $value }}", ", ")
        return _MESSAGES.substitute(literals, tag=self.tag, arguments=arguments)

    def _go(self, marked: str) -> str:
        actions = {SYSTEM: "{{ .System }}", _TOOLS: _items(".Tools", self._go_tool(), self.between_tools)}
        return "".join(
            actions.get(part) or literal(part) for part in re.split(f"({SYSTEM}|{_TOOLS})", marked)
        )

    def _go_tool(self) -> str:
        """Spelt out, since Ollama's own JSON has none of the spaces that training's has."""

        def line(depth: int) -> str:
            return "" if self.indent is None else "\n" + " " * self.indent * depth

        def comma(depth: int) -> str:
            return "," + (line(depth) or " ")

        def optional(field: str, key: str, value: str, depth: int) -> str:
            return f"{{{{ with {field} }}}}" + literal(f'{comma(depth)}"{key}": ') + value + "{{ end }}"

        def listed(depth: int) -> str:
            items = _items(".", "{{ json . }}", comma(depth + 1))
            return literal("[" + line(depth + 1)) + items + literal(line(depth) + "]")

        quoted = '{{ printf "%q" . }}'
        parameter = (
            "{{ if .Type }}" + literal(f'{{{line(5)}"type": ') + "{{ json .Type }}"
            + optional(".Description", "description", quoted, 5)
            + optional(".Enum", "enum", listed(5), 5)
            + optional(".Items", "items", "{{ json . }}", 5)
            + optional(".Properties", "properties", "{{ json . }}", 5)
            + optional(".Required", "required", listed(5), 5)
            + literal(line(4) + "}") + "{{ else }}{{ json . }}{{ end }}"
        )  # fmt: skip
        properties = literal(line(4)) + _members(".", parameter, comma(4)) + literal(line(3))
        return (
            literal(f'{{{line(1)}"type": "function"{comma(1)}"function": {{{line(2)}"name": ')
            + "{{ json .Function.Name }}" + optional(".Function.Description", "description", quoted, 2)
            + literal(f'{comma(2)}"parameters": {{{line(3)}"type": "object"{comma(3)}"properties": {{')
            + "{{ with .Function.Parameters.Properties }}" + properties + "{{ end }}" + literal("}")
            + optional(".Function.Parameters.Required", "required", listed(3), 3)
            + optional(".Function.Parameters.Defs", "$defs", "{{ json . }}", 3)
            + literal(f"{line(2)}}}{line(1)}}}{line(0)}}}")
        )  # fmt: skip


def literal(text: str) -> str:
    """As a string, no text can end the template or be read as part of it."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _items(sequence: str, item: str, comma: str) -> str:
    between = "{{ if $place }}" + literal(comma) + "{{ end }}"
    return "{{ range $place, $_ := " + sequence + " }}" + between + item + "{{ end }}"


def _members(mapping: str, value: str, comma: str) -> str:
    return (
        "{{ $first := true }}{{ range $key, $value := " + mapping + " }}"
        + "{{ if not $first }}" + literal(comma) + "{{ end }}{{ $first = false }}"
        + "{{ json $key }}" + literal(": ") + value + "{{ end }}"
    )  # fmt: skip


def find_tool_frame(tokenizer: Any, automatic_start: str, asking: str) -> ToolFrame | None:
    """None if the template has no tools, or writes them in a way that Ollama cannot."""
    try:
        return _read_off(ChatTemplate(tokenizer), automatic_start, asking)
    except (BadRow, ValueError):  # It prints other parts than are unpacked there.
        return None


def _read_off(template: ChatTemplate, automatic_start: str, asking: str) -> ToolFrame | None:
    syntax, arguments = ReplyForm(template).calls, json.dumps(_ARGUMENTS)
    if not syntax or syntax.pairs or f'{{"name": "{NAME}"' not in syntax.head:
        return None

    def printed(*messages: Message, tools: int = 1) -> str:
        text = template.render(template.fit(list(messages)), MARKED_TOOLS * tools, asking=True)
        return text.removeprefix(automatic_start)

    system, user = {"role": "system", "content": SYSTEM}, {"role": "user", "content": _USER}
    call = {"type": "function", "function": {"name": NAME, "arguments": _ARGUMENTS}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": _RESULT}
    [indent] = [one for one in (None, 4) if json.dumps(MARKED_TOOLS[0], indent=one) in printed(user)]
    tool = json.dumps(MARKED_TOOLS[0], indent=indent)
    _, between_tools, _ = printed(user, tools=2).split(tool)
    with_system, _ = printed(system, user).replace(tool, _TOOLS).split(_USER)
    without_system, _ = printed(user).replace(tool, _TOOLS).split(_USER)
    _, exchange = printed(user, calling, result, result).split(_USER)
    before_calls, results = exchange.split(syntax.head + arguments + syntax.tail)
    before_results, between_results, ending = results.split(_RESULT)
    after_result = ending.removesuffix(asking)
    if not (_TOOLS in with_system and ending.endswith(asking) and between_results.startswith(after_result)):
        return None
    before_name, before_arguments = syntax.head.split(NAME)
    return ToolFrame(
        with_system=with_system,
        without_system=without_system,
        between_tools=between_tools,
        indent=indent,
        before_calls=before_calls,
        call=(before_name, before_arguments, syntax.tail),
        tag=syntax.opening if _PLAIN_TAG.fullmatch(syntax.opening) else "",
        between_calls=syntax.between_calls or "",
        before_results=before_results,
        after_result=after_result,
        before_next_result=between_results.removeprefix(after_result),
    )
