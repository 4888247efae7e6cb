"""A recipe's rewards as a form. A draft holds them as JSON, each value as it was typed."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from pydantic import ValidationError

from ...errors import InputError
from ...grading.catalog import BUILT_INS, STARTER_CODE, STARTER_NAME, check_rewards
from ...recipe.reward import Reward
from ...recipe.schema import explain

Entry = dict[str, str]

OWN_FIELDS = ("name", "weight", "time_limit", "code")
TITLES = {
    "name": "Function",
    "weight": "Weight",
    "time_limit": "Time limit",
    "code": "Code",
    "pattern": "Pattern",
}


def entries_in(values: Mapping[str, str]) -> list[Entry]:
    entries: list[Entry] = json.loads(values.get("rewards") or "[]")
    return entries


def from_post(posted: Mapping[str, str]) -> list[Entry]:
    entries = [
        {
            "name": name,
            "weight": posted.get(f"weight-{name}", ""),
            "pattern": posted.get(f"pattern-{name}", ""),
        }
        for name in BUILT_INS
        if f"use-{name}" in posted
    ]
    own = [key.removesuffix("-code") for key in posted if re.fullmatch(r"own-\d+-code", key)]
    return entries + [{field: posted.get(f"{key}-{field}", "") for field in OWN_FIELDS} for key in own]


def by_key(entries: list[Entry]) -> dict[str, Entry]:
    """By the name of their place in the form: a built-in's own, or `own-0` and so on."""
    numbers = count()
    return {f"own-{next(numbers)}" if "code" in entry else entry["name"]: entry for entry in entries}


def starter(entries: list[Entry]) -> Entry:
    taken = {entry["name"] for entry in entries}
    names = (f"{STARTER_NAME}_{number}" if number > 1 else STARTER_NAME for number in count(1))
    name = next(name for name in names if name not in taken)
    return {"name": name, "code": STARTER_CODE.replace(STARTER_NAME, name)}


def settings_of(entry: Entry) -> dict[str, Any]:
    """Spaces count in code and in a pattern."""
    optional = {field: entry.get(field, "").strip() for field in ("weight", "time_limit")}
    optional["pattern"] = entry.get("pattern", "")
    given = {field: text for field, text in optional.items() if text}
    return {"name": entry["name"].strip(), "code": entry.get("code"), **given}


def problems_in(entries: list[Entry]) -> dict[str, str]:
    """By key. What is wrong with the list as a whole is under `rewards`."""
    problems, rewards = {}, []
    for key, entry in by_key(entries).items():
        try:
            rewards.append(Reward.model_validate(settings_of(entry)))
            check_rewards([rewards[-1].model_copy(update={"weight": 1})], has_answers=True)
        except ValidationError as error:
            field, problem = explain(error.errors()[0])
            problems[key] = f"{TITLES[field]}: {problem}"
        except InputError as error:
            problems[key] = str(error)
    if not entries:
        return {"rewards": "Tick at least one reward, or write your own."}
    try:
        if not problems:
            check_rewards(rewards, has_answers=True)
    except InputError as error:
        problems["rewards"] = str(error)
    return problems
