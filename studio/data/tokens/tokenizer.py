"""The model's tokenizer, made ready once: what trains is saved, and exports ship that same tokenizer."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...protocol.manifest import FILE_NAME
from ...recipe import Recipe
from ...recipe.chat_templates import PLAIN_TEMPLATE, template_text
from ..examples.messages import BadRow
from ..images.sight import give_sight
from .chat_template import ROW_TOKENS, ChatTemplate
from .loading import load_tokenizer

# How templates spell the tokens around a turn. Tags such as <tool_call> do as well as ordinary text.
_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</s>")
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


def set_up_tokenizer(
    folder: Path, recipe: Recipe, is_chat: bool, has_reasoning: bool, seeing: tuple[Path, Path] | None = None
) -> Tokenization:
    """For data with images, `seeing` is the model's folder, and the one to save its processor in."""
    tokenizer = load_tokenizer(folder, recipe)
    if seeing:
        give_sight(tokenizer, seeing[0], recipe.max_image_size, seeing[1])
    return fit_tokenizer(tokenizer, folder, recipe, is_chat, has_reasoning)


def fit_tokenizer(
    tokenizer: Any, folder: Path, recipe: Recipe, is_chat: bool, has_reasoning: bool
) -> Tokenization:
    """Give the folder's tokenizer the recipe's tokens, template and stop token."""
    setup = Tokenization(tokenizer)
    _add_tokens(setup, recipe.special_tokens)
    earlier = _earlier_recipe(folder).get("special_tokens", ())
    if row_tokens := {*recipe.special_tokens, *earlier, *tokenizer.init_kwargs.get(ROW_TOKENS, ())}:
        tokenizer.init_kwargs[ROW_TOKENS] = sorted(row_tokens)
    if tokenizer.eos_token is None:
        _add_tokens(setup, ["<|end|>"])
        tokenizer.eos_token = "<|end|>"
        setup.notes.append("The tokenizer has no stop token, so <|end|> was added and is trained.")
    if tokenizer.pad_token is None:
        # Safe, because padding is masked by position and never by its id.
        tokenizer.pad_token = tokenizer.eos_token
    if is_chat:
        try:
            if recipe.chat_template:
                _replace_template(setup, template_text(recipe.chat_template))
            _choose_template(setup, folder)
            _set_thinking(setup, recipe.thinking, has_reasoning)
            _set_stop_token(setup, folder)
            thinking = recipe.thinking if setup.thinking is None else setup.thinking
            setup.template = ChatTemplate(tokenizer, thinking, recipe.special_tokens)
        except BadRow as error:
            whose = "in `chat_template`" if recipe.chat_template else f"of {recipe.model}"
            raise InputError(
                f"The chat template {whose} fails on a plain question and answer. {error} "
                "Correct it, set `chat_template` to another such as `qwen2.5`, or set `task: text`."
            ) from None
    elif recipe.chat_template:
        setup.notes.append("Plain text is trained as it is, so `chat_template` has no effect.")
    return setup


def replacement_template(recipe: Recipe, folder: Path) -> str | None:
    """The text of the recipe's template, unless the folder is the result of a run that was given the same."""
    if not recipe.chat_template or recipe.chat_template == _earlier_recipe(folder).get("chat_template"):
        return None
    return template_text(recipe.chat_template)


def _earlier_recipe(folder: Path) -> dict[str, Any]:
    return dict(_read_json(folder / FILE_NAME).get("recipe", {}))


def added_bos(tokenizer: Any) -> list[int]:
    """The BOS that the tokenizer puts before plain text, if it does."""
    first: list[int] = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def unknown_markers(template: str, known: Container[str]) -> list[str]:
    return [marker for marker in dict.fromkeys(_MARKER.findall(template)) if marker not in known]


def _add_tokens(setup: Tokenization, tokens: list[str]) -> None:
    if not tokens:
        return
    setup.tokenizer.add_tokens(tokens, special_tokens=True)
    setup.new_token_ids = sorted({*setup.new_token_ids, *setup.tokenizer.convert_tokens_to_ids(tokens)})


def _replace_template(setup: Tokenization, source: str) -> None:
    tokenizer = setup.tokenizer
    tokenizer.chat_template = source
    if markers := unknown_markers(source, tokenizer.get_vocab()):
        _add_tokens(setup, markers)
        setup.notes.append(
            f"The model does not know this chat template's {', '.join(markers)}, so they are added and their "
            "embeddings are trained."
        )
    question = [{"role": "user", "content": "Hello"}]
    if added_bos(tokenizer) and not ChatTemplate(tokenizer).render(question).startswith(tokenizer.bos_token):
        # A model that has always seen a BOS first does badly without one.
        tokenizer.chat_template = "{{- bos_token }}" + source


def _as_one(named: dict[str, str]) -> str:
    """transformers takes the template called `tool_use` for a conversation with tools."""
    usual = named.get("default") or next(iter(named.values()))
    if "tool_use" not in named:
        return usual
    with_tools, without = (text.removesuffix("\n") for text in (named["tool_use"], usual))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


def _choose_template(setup: Tokenization, folder: Path) -> None:
    tokenizer = setup.tokenizer
    # Multimodal checkpoints may keep it with their processor.
    source = tokenizer.chat_template or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(source, dict):
        source = _as_one(source)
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
        if unlearnt.difference(setup.new_token_ids):
            setup.notes.append(
                f"This model is not set up to stop at {template.stop}, as happens with base models, so the "
                "embeddings of the template's tokens are trained too."
            )
        setup.new_token_ids = sorted(unlearnt.union(setup.new_token_ids))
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
