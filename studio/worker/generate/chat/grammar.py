"""A grammar that holds a reply to a JSON schema, or to calls as its chat template writes them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ....data.tokens.codec import any_of
from ....data.tokens.reply_form import NAME, CallSyntax, PairSyntax, ReplyForm
from ....protocol.tool_use import ToolOffer

# A small model that may write any white space often writes nothing else.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
# A string with one of these is written as JSON, so that the library enforces it.
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength"}
# Deeper than this, as in a schema that refers to itself, a value is JSON.
_DEEPEST = 6


class ReplyGrammar:
    """Its `lark` is the grammar. `special` has the ids of the tokens that text cannot spell."""

    def __init__(
        self,
        form: ReplyForm | None,
        special: Mapping[str, int],
        prompt: str,
        schema: dict[str, Any] | None,
        offer: ToolOffer,
    ) -> None:
        self._special, self._any_special = special, re.compile(f"({any_of(special).pattern})")
        self._rules: list[str] = []
        replies = []
        if schema is not None and not offer.required:
            replies.append(f"{self._literal(form.answer_opening if form else '')} {self._json(schema)}")
        if form and offer.callable and form.calls:
            replies.append(self._calls(form.calls, offer))
        start = f"{self._thought(form, prompt) if form else ''} ({' | '.join(replies)})"
        self.lark = "\n".join([f"start: {start}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        parts = filter(None, self._any_special.split(text))
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else _quoted(part) for part in parts
        )

    def _text_until(self, closing: str) -> str:
        if token := self._any_special.search(closing):
            return f"{_ANY_TEXT} {self._literal(closing[token.start() :])}"
        return self._rule(f"{_ANY_TEXT} {_quoted(closing)}", "[lazy]")

    def _json(self, schema: Any) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': SPACING})}")

    def _thought(self, form: ReplyForm, prompt: str) -> str:
        thought = rf"{self._text_until(form.thought_closing)} /\n{{1,2}}/?"
        if form.opens_a_thought(prompt):
            return thought
        opening = self._literal(form.thought_indent + form.thought_opening)
        return f"({opening} {thought})?" if form.may_think(prompt) else ""

    def _calls(self, syntax: CallSyntax, offer: ToolOffer) -> str:
        calls = (one for name, schema in offer.callable.items() for one in self._call(syntax, name, schema))
        call = self._rule(" | ".join(calls))
        if offer.parallel and syntax.between_calls is not None:
            return f"{call} ({self._literal(syntax.between_calls)} {call})*"
        return call

    def _call(self, syntax: CallSyntax, name: str, parameters: dict[str, Any]) -> Iterator[str]:
        head, tail = (self._literal(text.replace(NAME, name)) for text in (syntax.head, syntax.tail))
        # A model that may add arguments of its own often never stops.
        schema = {"type": "object", "additionalProperties": False} | parameters
        if syntax.pairs is None:
            yield f"{head} {self._json(schema)} {tail}"
            return
        if not schema.get("required"):
            yield self._literal(syntax.pairs.bare_call.replace(NAME, name))
        if pairs := self._pairs(syntax.pairs, schema, schema, 0):
            yield f"{head} {pairs} {tail}"

    def _pairs(self, syntax: PairSyntax, schema: dict[str, Any], root: dict[str, Any], depth: int) -> str:
        """At least one of an object's properties, in their order, and all that are required."""
        required = schema.get("required") or []
        properties = dict(schema.get("properties") or {})
        properties |= {key: {} for key in required if key not in properties}
        later, needs_later = "", False
        for key, value in reversed(properties.items()):
            pair = f"{self._literal(key + syntax.after_key)} ({self._value(syntax, value, root, depth)})"
            if later:
                pair += f" ({self._literal(syntax.between)} {later}){'' if needs_later else '?'}"
            later = self._rule(pair if key in required or not later else f"{pair} | {later}")
            needs_later |= key in required
        return later

    def _value(self, syntax: PairSyntax, schema: Any, root: dict[str, Any], depth: int) -> str:
        opening, closing = syntax.quotes
        schema = _referred_to(schema, root)
        kind, after = schema.get("type"), self._literal(syntax.after_value)
        several = [schema | {"type": one} for one in kind] if isinstance(kind, list) else schema.get("anyOf")
        if depth < _DEEPEST and several:
            return " | ".join(self._value(syntax, one, root, depth + 1) for one in several)
        if kind == "boolean" and "const" not in schema and "enum" not in schema:
            return f"""({'"True" | "False"' if syntax.false == "False" else '"true" | "false"'}) {after}"""
        # Python's quotes need escapes, and JSON's strings are Python's too.
        if opening not in ("'", '"'):
            choices = [schema["const"]] if "const" in schema else schema.get("enum")
            if choices and all(isinstance(one, str) for one in choices):
                return " | ".join(
                    self._literal(opening + one + closing + syntax.after_value) for one in choices
                )
            if kind == "string" and not _STRING_LIMITS & schema.keys():
                return f"{self._literal(opening)} {self._text_until(closing + syntax.after_value)}"
            if opening and depth < _DEEPEST and (nested := self._nested(syntax, schema, root, depth + 1)):
                return nested
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{self._json(definitions | schema)} {after}"

    def _nested(self, syntax: PairSyntax, schema: dict[str, Any], root: dict[str, Any], depth: int) -> str:
        """Gemma quotes strings in its own way at every depth."""
        if schema.get("type") == "array":
            item = self._rule(self._value(syntax, schema.get("items"), root, depth))
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
            items = "" if most == 0 else f"({item} {more if most != 1 else ''}){'' if least else '?'}"
            return f'"[" {items} "]"'
        if pairs := self._pairs(syntax, schema, root, depth):
            return f'"{{" {pairs}{"" if schema.get("required") else "?"} "}}"'
        return ""


def _referred_to(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {}
    match str(schema.get("$ref")).split("/"):
        case ["#", holder, name] if isinstance(found := root.get(holder, {}).get(name), dict):
            return found
    return schema


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
