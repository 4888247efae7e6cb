"""Tool calls, read from a model's text in the forms that chat templates print them, and compared.

transformers' `parse_response` knows only templates that match one of TRL's to the letter, and needs a
tokenizer, which a reward or an outside model's answer does not have.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ..data.table import is_too_deep
from ..protocol.verdict import Call
from .answers import without_reasoning
from .json_values import same_value, wrong_keys

_NAME = r"([\w.\-]{1,200})"
# A text with one of these tries to call, whether or not the call can be read.
_OPENING = re.compile(
    r"<tool_calls?>|<\|tool_call(?:_start)?\|?>|\[TOOL_CALLS\]|<\|python_tag\|>|<function(?:_?call>|=)"
    r"|<｜tool▁call▁begin｜>|<atem:function_calls>|\bto=functions\.|(?m:^Call: (?=\{))"
)
# The name, and then the arguments as JSON: gpt-oss, Mistral, DeepSeek in two ways, and Llama.
_NAME_THEN_JSON = re.compile(
    rf"to=functions\.{_NAME}[^{{]{{0,80}}<\|message\|>"
    rf"|\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"
    rf"|<｜tool▁sep｜>{_NAME}\s+```json|<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>(?=\{{)"
    rf"|<function={_NAME}>(?=\{{)"
)
# A string in JSON's quotes is passed over.
_BARE_KEY = re.compile(r'"(?:[^"\\]|\\.)*+"|([{,])\s*([^{}\[\],:"]+):')
_DECODER = json.JSONDecoder()


def tries_to_call(text: str) -> bool:
    return bool(_OPENING.search(without_reasoning(text)))


def call_start(text: str) -> int | None:
    return found.start() if (found := _OPENING.search(text)) else None


def read_calls(text: str) -> list[Call] | None:
    """Empty if it makes no call. None if it makes one that cannot be read."""
    text = without_reasoning(text)
    for reader in (_named_json, _tagged, _gemma, _python, _objects):
        try:
            calls = [Call(name=name, arguments=arguments) for name, arguments in reader(text)]
            # Fails for half of a surrogate pair, which could not be stored.
            calls_as_text(calls).encode()
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
        if calls:
            return None if is_too_deep([call.arguments for call in calls]) else calls
    return None if _OPENING.search(text) else []


def calls_of(message: dict[str, Any]) -> list[Call]:
    """Of an assistant's message in OpenAI's form."""
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return [Call(name=one["name"], arguments=_arguments(one.get("arguments"))) for one in functions]


def calls_as_text(calls: Sequence[Call]) -> str:
    """In a form that `read_calls` reads."""
    lines = (json.dumps(call.model_dump(), ensure_ascii=False) for call in calls)
    return "\n".join(f"<tool_call>\n{line}\n</tool_call>" for line in lines)


def turn_as_text(turn: dict[str, Any]) -> str:
    """An assistant's turn as rewards and graders read it: its text, then its calls."""
    text: str = turn["content"]
    return f"{text}\n{calls_as_text(calls)}".strip() if (calls := calls_of(turn)) else text


def same_calls(given: Sequence[Call], due: Sequence[Call]) -> bool:
    """Calls of one turn run side by side, so their order does not matter."""
    return len(given) == len(due) and not _unmatched(given, due)


def same_names(given: Sequence[Call], due: Sequence[Call]) -> bool:
    return sorted(call.name for call in given) == sorted(call.name for call in due)


def wrong_arguments(given: Sequence[Call], due: Sequence[Call]) -> list[str]:
    """For calls with the same names."""
    sides = (sorted(_unmatched(*pair), key=lambda call: call.name) for pair in ((given, due), (due, given)))
    pairs = zip(*sides, strict=True)
    return list(
        dict.fromkeys(key for one, other in pairs for key in wrong_keys(one.arguments, other.arguments))
    )


def call_match(answer: str, reference: str) -> float | None:
    """None if the reference's own call cannot be read."""
    given, due = read_calls(answer), read_calls(reference)
    return None if due is None else float(given is not None and same_calls(given, due))


def _unmatched(calls: Sequence[Call], others: Sequence[Call]) -> list[Call]:
    left = list(calls)
    for other in others:
        for place, call in enumerate(left):
            if call.name == other.name and same_value(call.arguments, other.arguments):
                del left[place]
                break
    return left


def _arguments(value: Any) -> Any:
    return _value(value) if isinstance(value, str) and value else value or {}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        # Some templates print these as Python does.
        return {"True": True, "False": False, "None": None}.get(text, text)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))


def _blocks(text: str, opening: str, closing: str) -> Iterator[str]:
    for rest in text.split(opening)[1:]:
        block, closed, _ = rest.partition(closing)
        if not closed:
            raise ValueError("The call is not closed.")
        yield block


def _named_json(text: str) -> Iterator[tuple[str, Any]]:
    for found in _NAME_THEN_JSON.finditer(text):
        yield next(filter(None, found.groups())), _json_at(text, found.end())[0]


def _tagged(text: str) -> Iterator[tuple[str, Any]]:
    """Qwen3.5, Muse and GLM give each argument tags of its own."""
    for block in _blocks(text, '<atem:invoke name="', "</atem:invoke>"):
        parameters = (
            one.partition('">') for one in _blocks(block, '<atem:parameter name="', "</atem:parameter>")
        )
        yield block.partition('">')[0], {key: _value(value) for key, _, value in parameters}
    for block in _blocks(text, "<function=", "</function>"):
        parameters = (one.partition(">") for one in _blocks(block, "<parameter=", "</parameter>"))
        yield block.partition(">")[0], {key: _value(value.strip("\n")) for key, _, value in parameters}
    if re.search(rf"<tool_call>{_NAME}\s*(?:<arg_key>|</tool_call>)", text):
        for block in _blocks(text, "<tool_call>", "</tool_call>"):
            keys, values = (_blocks(block, f"<arg_{part}>", f"</arg_{part}>") for part in ("key", "value"))
            yield block.partition("<")[0].strip(), dict(zip(keys, map(_value, values), strict=True))


def _gemma(text: str) -> Iterator[tuple[str, Any]]:
    """Keys are bare, and strings stand between tokens."""
    for block in _blocks(text, "<|tool_call>call:", "<tool_call|>"):
        name, brace, rest = block.partition("{")
        pieces = (
            json.dumps(piece) if place % 2 else _BARE_KEY.sub(_quote_key, piece)
            for place, piece in enumerate((brace + rest).split('<|"|>'))
        )
        yield name, json.loads("".join(pieces))


def _quote_key(found: re.Match[str]) -> str:
    return f'{found[1]}"{found[2]}":' if found[1] else found[0]


class _JsonWords(ast.NodeTransformer):
    """LFM2's template prints what is nested as JSON, in which true and null are names to Python."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _python(text: str) -> Iterator[tuple[str, Any]]:
    """LFM2 writes a list of Python calls. It is parsed, and never run."""
    for block in _blocks(text, "<|tool_call_start|>", "<|tool_call_end|>"):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(block.strip(), mode="eval").body
        for call in tree.elts if isinstance(tree, ast.List) else [tree]:
            if isinstance(call, ast.Call) and not call.args:
                arguments = {
                    one.arg: ast.literal_eval(_JsonWords().visit(one.value)) for one in call.keywords
                }
                yield ast.unparse(call.func), json.loads(json.dumps(arguments))


def _objects(text: str) -> Iterator[tuple[str, Any]]:
    """Objects with a name and arguments: after a mark as in Qwen and Granite, or bare as in Llama."""
    if "<functioncall>" in text:
        # Glaive's rows have the arguments between apostrophes.
        text = text.replace('"arguments": \'{', '"arguments": {').replace("}'}", "}}")
    opening, end = _OPENING.search(text), 0
    if not opening:
        whole = _value(text)
        objects = whole if isinstance(whole, list) else [whole]
        if all(isinstance(one, dict) and "name" in one and _has_arguments(one) for one in objects):
            yield from map(_call_in, objects)
    while opening:
        value, end = _json_at(text, opening.end())
        if opening[0] == "<tool_call>" and not text[end:].lstrip().startswith("</tool_call>"):
            raise ValueError("The call is not closed.")
        yield from map(_call_in, value if isinstance(value, list) else [value])
        opening = _OPENING.search(text, end)


def _has_arguments(call: dict[str, Any]) -> bool:
    return "arguments" in call or "parameters" in call


def _call_in(value: Any) -> tuple[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("The call has no name.")
    return value["name"], _arguments(value.get("arguments", value.get("parameters")))
