"""An Ollama Modelfile. Ollama cannot run a Jinja template, so the training template is restated in Go's."""

import json
import re
from dataclasses import dataclass, replace
from string import Template
from typing import Any

from jinja2 import TemplateError

from ...data.examples.messages import Message
from ...protocol.chat import fixed_text
from ...protocol.manifest import Manifest
from .ollama_tools import SYSTEM, ToolFrame, find_tool_frame

# Plain letters, which survive trimming and escaping.
_MARK = "ZqxMarkxqZ"
DEFAULT_CONTEXT = 4096
_GO_TEMPLATE = Template("""\
$if_tools if .System }}{{ $before_system }}{{ .System }}{{ $after_system }}
{{- else }}{{ $opening }}
{{- end }}{{ $$last := "" }}
{{- range .Messages }}
$if_calls if eq .Role "user" }}{{ .Content }}
{{- else if eq .Role "assistant" }}{{ $before_answer }}{{ .Content }}{{ $after_answer }}
{{- end }}{{ $$last = .Role }}
{{- end }}{{ $asking }}""")


@dataclass(frozen=True)
class Frame:
    """The text that a chat template puts around the messages."""

    opening: str
    # These two take the place of `opening` when there is a system message.
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    asking: str
    tools: ToolFrame | None = None

    def render(self, messages: list[Message]) -> str:
        """What `go_template` prints without tools."""
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        text = self.before_system + system + self.after_system if system else self.opening
        for message in messages:
            if message["role"] == "user":
                text += message["content"]
            elif message["role"] == "assistant":
                text += self.before_answer + message["content"] + self.after_answer
        return text + self.asking

    def go_template(self) -> str:
        # As string literals, no text can end the template or be read as part of it.
        texts = {name: text for name, text in vars(self).items() if isinstance(text, str)}
        literals = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
        if_tools = if_calls = "{{-"
        if self.tools:
            if_tools = "{{- if .Tools }}" + self.tools.go_opening() + "\n{{- else"
            if_calls = self.tools.go_messages()
        return _GO_TEMPLATE.substitute(literals, if_tools=if_tools, if_calls=if_calls)


def chat(*roles: str, text: str = _MARK) -> list[Message]:
    return [{"role": role, "content": text} for role in roles]


def prompt_for(tokenizer: Any, messages: list[Message]) -> str | None:
    """None where the template refuses such a conversation, as some do a system message."""
    try:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    except TemplateError:
        return None


def find_frame(tokenizer: Any, automatic_start: str) -> Frame | None:
    """Read off what the template prints. Ollama adds `automatic_start`, the BOS token, by itself."""

    def around(*roles: str) -> list[str] | None:
        texts = (prompt_for(tokenizer, chat(*roles)) or "").removeprefix(automatic_start).split(_MARK)
        return texts if len(texts) == len(roles) + 1 else None

    if not (single := around("user")):
        return None
    opening, asking = single
    # Without a place for a system message, it leads the first question.
    before_system, after_system, _ = around("system", "user") or (opening, "\n\n", "")
    _, before_answer, after_answer, _ = around("user", "assistant", "user") or ("", asking, opening, "")
    tools = find_tool_frame(tokenizer, automatic_start, asking)
    return Frame(opening, before_system, after_system, before_answer, after_answer, asking, tools)


def fits_a_system_line(text: str) -> bool:
    """Ollama drops what is not printable, and takes three quotes at the end of a line for the text's end."""
    return re.sub(r"[\t\r\n]", "", text).isprintable() and not re.search(r'"""\s*[\r\n]', text)


def modelfile(file_name: str, frame: Frame | None, manifest: Manifest, tokenizer: Any) -> str:
    system = fixed_text(manifest.recipe.system)
    if frame and system:
        # In the template too, since a SYSTEM line cannot hold every text.
        frame = replace(frame, opening=frame.before_system + system + frame.after_system)
        if tools := frame.tools:
            frame = replace(
                frame, tools=replace(tools, without_system=tools.with_system.replace(SYSTEM, system))
            )
    lines = [f"FROM ./{file_name}", f'TEMPLATE """{frame.go_template() if frame else "{{ .Prompt }}"}"""']
    # From 0.30, Ollama passes our template over for the GGUF's own where that has tools.
    if frame and system and fits_a_system_line(system):
        lines.append(f'SYSTEM """{system}"""')
    for stop in tokenizer.convert_ids_to_tokens(manifest.stop_token_ids):
        # A Modelfile has no escapes. The first of these is the GGUF's own end of text too.
        if not re.search(r'["\r\n]', stop):
            lines.append(f'PARAMETER stop "{stop}"')
    # Ollama's default penalises words from the prompt, which training never did.
    lines.append("PARAMETER repeat_penalty 1")
    if manifest.recipe.max_length > DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {manifest.recipe.max_length}")
    return "\n".join(lines) + "\n"
