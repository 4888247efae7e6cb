"""The model's tokenizer, made ready once: what trains is saved, and exports ship that same tokenizer."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..recipe import Recipe
from .chat_template import ChatTemplate
from .messages import BadRow

# Ordinary words and the model's own EOS, all of which a base model has learnt.
PLAIN_TEMPLATE = r"""
{%- if tools %}
    {{- '### Tools:\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + message['role'] | capitalize + ':\n' + (message['content'] or '') }}
    {%- for call in message['tool_calls'] or [] %}
        {%- if message['content'] or not loop.first %}{{ '\n' }}{% endif %}
        {{- 'Call: ' }}{{ call['function'] | tojson }}
    {%- endfor %}
    {%- if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}"""
_THINKING_DEFAULT = "{%- if enable_thinking is not defined %}{%- set enable_thinking = VALUE %}{%- endif %}\n"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass
class Tokenization:
    tokenizer: Any
    # None for plain text.
    template: ChatTemplate | None = None
    thinking: bool | None = None
    new_token_ids: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def set_up_tokenizer(folder: Path, recipe: Recipe, is_chat: bool, has_reasoning: bool) -> Tokenization:
    setup = Tokenization(_load(folder, recipe))
    tokenizer = setup.tokenizer
    _add_tokens(setup, recipe.special_tokens)
    if tokenizer.eos_token is None:
        _add_tokens(setup, ["<|end|>"])
        tokenizer.eos_token = "<|end|>"
        setup.notes.append("The tokenizer has no stop token, so <|end|> was added and is trained.")
    if tokenizer.pad_token is None:
        # Safe, because padding is masked by position and never by its id.
        tokenizer.pad_token = tokenizer.eos_token
    if is_chat:
        try:
            _choose_template(setup, folder)
            _set_thinking(setup, recipe.thinking, has_reasoning)
            _set_stop_token(setup, folder)
            thinking = recipe.thinking if setup.thinking is None else setup.thinking
            setup.template = ChatTemplate(tokenizer, thinking, recipe.special_tokens)
        except BadRow as error:
            raise InputError(
                f"The chat template of {recipe.model} fails on a plain question and answer. {error} "
                "Correct the template, choose another model, or set `task: text`."
            ) from None
    return setup


def added_bos(tokenizer: Any) -> list[int]:
    """The BOS that the tokenizer puts before plain text, if it does."""
    first: list[int] = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _load(folder: Path, recipe: Recipe) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)
    except Exception as error:
        # A damaged tokenizer.json raises a bare Exception.
        raise InputError(
            f"The tokenizer of {recipe.model} cannot be loaded: {error}\n"
            "Check that the model has its tokenizer files, and that they are whole."
        ) from None
    # Without its files, a tokenizer may load with nothing but its special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{recipe.model} has no usable tokenizer.json. Add it, or choose another model.")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _add_tokens(setup: Tokenization, tokens: list[str]) -> None:
    if not tokens:
        return
    setup.tokenizer.add_tokens(tokens, special_tokens=True)
    setup.new_token_ids = sorted({*setup.new_token_ids, *setup.tokenizer.convert_tokens_to_ids(tokens)})


def _choose_template(setup: Tokenization, folder: Path) -> None:
    tokenizer = setup.tokenizer
    # Multimodal checkpoints may keep it with their processor.
    source = tokenizer.chat_template or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(source, dict):
        source = source.get("default") or next(iter(source.values()))
    if not source:
        source = ("{{- bos_token }}" if added_bos(tokenizer) else "") + PLAIN_TEMPLATE
        setup.notes.append(
            "This base model has no chat template, so it was given a plain one. Answers end with "
            f"{tokenizer.eos_token}, a token that it already knows."
        )
    if _TODAY.search(source):
        now = datetime.now()
        source = _TODAY.sub(lambda call: _literal(now.strftime(call[2])), source)
        setup.notes.append(
            f"The chat template prints today's date. It is fixed at {now:%Y-%m-%d}, in exports too, so "
            "that the model meets the prompt it was trained on."
        )
    for value in ("true", "false"):
        source = source.replace(_THINKING_DEFAULT.replace("VALUE", value), "")
    tokenizer.chat_template = source


def _set_thinking(setup: Tokenization, wanted: bool | None, has_reasoning: bool) -> None:
    if not ChatTemplate(setup.tokenizer).has_thinking_switch:
        if wanted is not None:
            setup.notes.append("This model's chat template has no thinking mode to turn on or off.")
        return
    setup.thinking = has_reasoning if wanted is None else wanted
    default = _THINKING_DEFAULT.replace("VALUE", json.dumps(setup.thinking))
    setup.tokenizer.chat_template = default + setup.tokenizer.chat_template
    if wanted is None:
        reason = "on, because the data has reasoning" if has_reasoning else "off: the data has no reasoning"
        setup.notes.append(f"Thinking is {reason}. Exports keep this as their default.")
    elif wanted and not has_reasoning:
        setup.notes.append("Thinking is on, but the data has no reasoning, so the model learns to skip it.")


def _set_stop_token(setup: Tokenization, folder: Path) -> None:
    tokenizer = setup.tokenizer
    template = ChatTemplate(tokenizer)
    if not template.ends_turns:
        setup.notes.append(f"The chat template has no end of turn, so answers end with {template.stop}.")
    if template.stop == tokenizer.eos_token:
        return
    known = _configured_stops(folder) | {tokenizer.eos_token_id, tokenizer.bos_token_id}
    if tokenizer.convert_tokens_to_ids(template.stop) not in known:
        # Qwen's base models ship the chat template, but have never seen its tokens.
        unlearnt = set(tokenizer.convert_tokens_to_ids([*template.used_tokens, template.stop])) - known
        setup.new_token_ids = sorted(unlearnt.union(setup.new_token_ids))
        setup.notes.append(
            f"This model is not set up to stop at {template.stop}, as happens with base models, so the "
            "embeddings of the template's tokens are trained too."
        )
    if "eos_token" in tokenizer.chat_template:
        # The template must go on printing what it printed.
        kept = f"{{%- set eos_token = {_literal(tokenizer.eos_token)} %}}\n"
        tokenizer.chat_template = kept + tokenizer.chat_template
    tokenizer.eos_token = template.stop


def _configured_stops(folder: Path) -> set[int]:
    config = _read_json(folder / "config.json")
    sections = (_read_json(folder / "generation_config.json"), config, config.get("text_config") or {})
    values = (section["eos_token_id"] for section in sections if "eos_token_id" in section)
    return {stop for value in values for stop in (value if isinstance(value, list) else [value])}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it, or download it again.") from None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
