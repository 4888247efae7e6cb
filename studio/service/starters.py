"""What to ask a run's model: prompts that it never trained on, and its own templates, filled in."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..data.examples.mapping import Template
from ..data.examples.messages import Message, is_answer
from ..data.images.store import IMAGES, ImageStore
from ..data.records import Records
from ..errors import InputError
from ..recipe import Recipe
from ..store.database import Store
from ..store.json_columns import readable
from .runs import get_run

SHOWN = 6
# They are spread over this many rows, since a file is often sorted by its label.
LOOKED_AT = 600
# Of a text, as characters: the model goes on from there.
OPENING = 200
_FIELD = re.compile(r"""\{(\s*\w[^{}\n"']*)\}""")


class HeldOutExample(BaseModel):
    # Up to the first answer.
    messages: list[Message]
    tools: list[Any] = []
    # The data's own answer, where it has a good one.
    expected: Message | None = None


class Starters(BaseModel):
    prompts: list[HeldOutExample]
    # Of the first row that offers any.
    tools: list[Any]
    # What the system and prompt templates name. Empty where a plain message says as much.
    fields: list[str]


class FilledPrompt(BaseModel):
    system: str | None
    prompt: str | None


def starters_of(store: Store, id_or_name: str) -> Starters:
    run = get_run(store, id_or_name)
    starters = map(_starter, islice(_held_out(store.folder(run).data), LOOKED_AT))
    found = list({json.dumps(one.messages): one for one in starters if one.messages}.values())
    return Starters(
        prompts=found[:: max(1, len(found) // SHOWN)][:SHOWN],
        tools=next((one.tools for one in found if one.tools), []),
        fields=_fields(readable(run.recipe)),
    )


def starter_image(store: Store, id_or_name: str, image: str) -> bytes:
    """As it was given, so that the model sees what the verdict's did."""
    return ImageStore(store.folder(get_run(store, id_or_name)).data / IMAGES).path(image).read_bytes()


def fill_prompt(store: Store, id_or_name: str, values: Mapping[str, str]) -> FilledPrompt:
    recipe = readable(get_run(store, id_or_name).recipe)
    templates = _templates(recipe)
    known = _columns(templates)
    if unknown := values.keys() - set(known):
        raise InputError(
            f"The run's templates have no field {min(unknown)[:80]}. They have: {', '.join(known)}."
        )
    filled = {part: template.fill(dict(values)) for part, template in templates.items()}
    return FilledPrompt(system=filled.get("system"), prompt=filled.get("prompt"))


def _templates(recipe: Recipe) -> dict[str, Template]:
    """Each name in braces is taken for a column, since the dataset may be gone."""
    sources = {"system": recipe.system, "prompt": recipe.prompt}
    return {part: Template(part, text, _FIELD.findall(text)) for part, text in sources.items() if text}


def _fields(recipe: Recipe) -> list[str]:
    templates = _templates(recipe)
    is_bare = not recipe.prompt or _FIELD.fullmatch(recipe.prompt.strip())
    has_system_fields = "system" in templates and templates["system"].columns
    return _columns(templates) if has_system_fields or not is_bare else []


def _columns(templates: dict[str, Template]) -> list[str]:
    return list(dict.fromkeys(name for template in templates.values() for name in template.columns))


def _held_out(data: Path) -> Iterator[dict[str, Any]]:
    """Nothing before the run is prepared, or once its folder has been freed."""
    with suppress(FileNotFoundError, ValueError):
        yield from (example for _, example in Records(data / "held_out" / "requests"))
        with (data / "held_out.jsonl").open("rb") as lines:
            yield from map(json.loads, lines)


def _starter(example: dict[str, Any]) -> HeldOutExample:
    if text := example.get("text"):
        return HeldOutExample(
            messages=[{"role": "user", "content": text[: min(OPENING, len(text) // 2 + 1)]}]
        )
    messages = example.get("messages") or [*example.get("prompt", ()), *example.get("chosen", ())]
    end = next((place for place, one in enumerate(messages) if place and is_answer(one)), len(messages))
    expected = messages[end] if end < len(messages) and example.get("label", True) else None
    if answer := example.get("answer"):
        expected = {"role": "assistant", "content": answer}
    return HeldOutExample(messages=messages[:end], tools=example.get("tools") or [], expected=expected)
