"""What a recipe's `chat_template` may be: a known name, a .jinja file, or a template's own text."""

import difflib
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..files import typed_path
from .schema import Recipe, RecipeError

MAX_TEMPLATE_BYTES = 1_000_000
PLAIN = "plain"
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


@cache
def known_templates() -> dict[str, Path]:
    """Those that TRL installs, by name. Its `_training` copies only add masks, which are not needed here."""
    # Importing TRL would import torch.
    trl = find_spec("trl")
    files = (Path(trl.origin).parent / "chat_templates").glob("*.jinja") if trl and trl.origin else ()
    return {
        re.sub(r"(?<=\d)_(?=\d)", ".", file.stem): file
        for file in sorted(files)
        if not file.stem.endswith("_training")
    }


def is_template_text(setting: str) -> bool:
    return "{{" in setting or "{%" in setting


def template_file(setting: str | None) -> Path | None:
    if setting and not is_template_text(setting) and setting.strip().lower().endswith((".jinja", ".j2")):
        return typed_path(setting.strip())
    return None


def template_text(setting: str) -> str:
    if is_template_text(setting):
        return setting
    if file := template_file(setting):
        return _read(file)
    names = {_folded(name): name for name in (PLAIN, *known_templates())}
    if (name := names.get(_folded(setting))) is None:
        near = difflib.get_close_matches(_folded(setting), names, n=1)
        guess = f"Did you mean {names[near[0]]}? " if near else ""
        raise _mistake(
            f"No template is called {setting.strip()[:80]}. {guess}Give a .jinja file, or one of: "
            f"{', '.join(names.values())}."
        )
    return PLAIN_TEMPLATE if name == PLAIN else _read(known_templates()[name])


def pin_template(recipe: Recipe) -> Recipe:
    """A file's text takes the place of its path, so that the run no longer needs the file."""
    if not recipe.chat_template:
        return recipe
    text = template_text(recipe.chat_template)
    return (
        recipe.model_copy(update={"chat_template": text}) if template_file(recipe.chat_template) else recipe
    )


def _read(file: Path) -> str:
    try:
        if not file.is_file():
            raise _mistake(f"There is no file {file}. Check the path.")
        if file.stat().st_size > MAX_TEMPLATE_BYTES:
            raise _mistake(f"{file} is over 1 MB, too large for a chat template. Check the path.")
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _mistake(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise _mistake(f"{file} is not UTF-8 text. Save it as that.") from None
    if not is_template_text(text):
        raise _mistake(f"{file} holds no Jinja template. Give one that prints `messages`, in UTF-8.")
    return text


def _folded(name: str) -> str:
    return re.sub(r"[\s._-]", "", name.lower())


def _mistake(problem: str) -> RecipeError:
    return RecipeError({"chat_template": problem})
