"""A generation's settings as a form. A draft holds each value as it was typed, and never a key."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ...grading import judge
from ...grading.catalog import BUILT_INS, STARTER_NAME
from ...openai_client import KEY_VARIABLE, Endpoint
from ...recipe import RecipeError
from ...recipe.generation import (
    FOR_ANSWERS,
    FOR_QUESTIONS,
    GenerationSettings,
    parse_generation,
)
from ...recipe.parsing import explain
from ...service import credentials
from ...store.database import Store
from ...store.tables import Generation

Values = Mapping[str, str]

# The settings that have a field of their own name.
PLAIN = tuple(
    name for name in GenerationSettings.model_fields if name not in ("source", "teacher", "graders")
)
# By where the teacher is: the field that names it, and what to say if that is blank.
TEACHERS = {
    "address": ("served_model", "Give the model's name, as the server lists it."),
    "local": ("local_model", "Give a Hub id, or the path of a model's folder."),
    "run": ("run", "Choose a finished run."),
}
GRADER_FIELDS = ("pattern", "function", "code", "rubric", "judge_url", "judge_model")
GRADER_TICKS = tuple(f"use-{name}" for name in BUILT_INS)
FIELDS = (
    *PLAIN,
    *("teacher", "url", *(field for field, _ in TEACHERS.values())),
    *GRADER_FIELDS,
    *GRADER_TICKS,
)


@dataclass(frozen=True)
class Recipient:
    """An address that is sent text."""

    role: str
    endpoint: Endpoint
    # The form's field for its key.
    key_field: str

    def key_in_use(self, store: Store) -> str | None:
        """Either "saved", or the environment variable that holds it."""
        if credentials.has_endpoint_key(store, self.endpoint.url):
            return "saved"
        variable = KEY_VARIABLE if self.role == "teacher" else judge.KEY_VARIABLE
        return variable if os.environ.get(variable) else None


def typed_in(posted: Values) -> dict[str, str]:
    """A box that is not ticked is not sent, so the whole form is replaced."""
    return {name: posted[name] for name in FIELDS if posted.get(name)}


def recipients(values: Values) -> list[Recipient]:
    urls = {("teacher", "key"): _teacher_url(values)}
    if values.get("make") == "answers" and values.get("rubric", "").strip():
        urls["judge", "judge_key"] = _judge_url(values)
    found = []
    for (role, key_field), url in urls.items():
        with suppress(ValueError):
            found.append(Recipient(role, Endpoint(url=url, model=role), key_field))
    return found


def hosts_in(values: Values) -> str:
    return " ".join(recipient.endpoint.host for recipient in recipients(values))


def _teacher_url(values: Values) -> str:
    return values.get("url", "").strip() if values.get("teacher") == "address" else ""


def _judge_url(values: Values) -> str:
    return values.get("judge_url", "").strip() or _teacher_url(values)


def to_settings(values: Values, source: str) -> GenerationSettings:
    """Raises a `RecipeError`. What was typed for the other thing to make is kept, and not used."""
    if values.get("teacher") not in TEACHERS:
        raise RecipeError({"teacher": "Choose where the teacher is."})
    field, when_blank = TEACHERS[values["teacher"]]
    model, url = values.get(field, "").strip(), _teacher_url(values)
    problems = {} if model else {field: when_blank}
    if values["teacher"] == "address":
        try:
            Endpoint(url=url, model="any")
        except ValidationError as error:
            problems["url"] = explain(error.errors()[0])[1]
    unused = FOR_QUESTIONS if values.get("make") == "answers" else FOR_ANSWERS
    given: dict[str, Any] = {name: values.get(name) for name in PLAIN} | {"graders": _graders(values, model)}
    given = {name: value for name, value in given.items() if name not in unused}
    try:
        settings = parse_generation(given | {"source": source, "teacher": {"url": url, "model": model}})
    except RecipeError as error:
        others = {name: text for name, text in error.problems.items() if name != "teacher" or not problems}
        raise RecipeError(problems | others) from None
    if problems:
        raise RecipeError(problems)
    return settings


def _graders(values: Values, teachers_model: str) -> list[dict[str, Any]]:
    graders: list[dict[str, Any]] = [
        {"name": name, "pattern": values.get("pattern") if about.needs_pattern else None}
        for name, about in BUILT_INS.items()
        if f"use-{name}" in values
    ]
    if values.get("code", "").strip():
        graders.append({"name": values.get("function", "").strip() or STARTER_NAME, "code": values["code"]})
    if rubric := values.get("rubric", "").strip():
        model = values.get("judge_model", "").strip() or (teachers_model if _teacher_url(values) else None)
        graders.append({"name": "judge", "rubric": rubric, "url": _judge_url(values) or None, "model": model})
    return graders


def values_of(job: Generation) -> dict[str, str] | None:
    """None if a job from a file or the API has graders that this form cannot hold."""
    settings, teacher = job.settings, job.settings.teacher
    where = "address" if teacher.url else "run" if job.teacher_run_id else "local"
    changed = settings.model_dump(include=set(PLAIN), exclude_defaults=True)
    values = {name: one if isinstance(one, str) else json.dumps(one) for name, one in changed.items()}
    values |= {"teacher": where, "url": teacher.url or "", TEACHERS[where][0]: teacher.model}
    for grader in settings.graders:
        if grader.rubric:
            values |= {
                "rubric": grader.rubric,
                "judge_url": grader.url or "",
                "judge_model": grader.model or "",
            }
        elif grader.code:
            values |= {"function": grader.name, "code": grader.code}
        else:
            values |= {f"use-{grader.name}": "on"} | ({"pattern": grader.pattern} if grader.pattern else {})
    held = to_settings(values, settings.source).graders
    return values if set(held) == set(settings.graders) else None
