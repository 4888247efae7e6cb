"""A recipe's rewards or graders as a form. A draft holds them as JSON, each value as it was typed."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any, Literal

from pydantic import ValidationError

from ...errors import InputError
from ...grading.catalog import BUILT_INS, STARTER_CODE, STARTER_NAME, Noun, check_rewards
from ...grading.judge import what_is_sent
from ...recipe.parsing import explain
from ...recipe.reward import Reward

Entry = dict[str, str]
# The recipe's key, which is also the step's name.
Kind = Literal["rewards", "graders"]
NOUNS: dict[Kind, Noun] = {"rewards": "reward", "graders": "grader"}

OWN_FIELDS = ("name", "weight", "time_limit", "code", "pass_mark")
JUDGE_FIELDS = ("name", "weight", "time_limit", "rubric", "url", "model", "pass_mark")
TITLES = {
    "name": "Name",
    "weight": "Weight",
    "time_limit": "Time limit",
    "code": "Code",
    "pattern": "Pattern",
    "pass_mark": "Pass mark",
    "rubric": "Rubric",
    "url": "Address",
    "model": "Model",
}


def entries_in(values: Mapping[str, str], kind: Kind = "rewards") -> list[Entry]:
    entries: list[Entry] = json.loads(values.get(kind) or "[]")
    return entries


def from_post(posted: Mapping[str, str]) -> list[Entry]:
    entries = [
        {
            "name": name,
            "weight": posted.get(f"weight-{name}", ""),
            "pattern": posted.get(f"pattern-{name}", ""),
            "pass_mark": posted.get(f"pass_mark-{name}", ""),
        }
        for name in BUILT_INS
        if f"use-{name}" in posted
    ]
    for own in filter(None, (re.fullmatch(r"(own-\d+)-(code|rubric)", key) for key in posted)):
        fields = OWN_FIELDS if own[2] == "code" else JUDGE_FIELDS
        entries.append({field: posted.get(f"{own[1]}-{field}", "") for field in fields})
    return entries


def by_key(entries: list[Entry]) -> dict[str, Entry]:
    """By the name of their place in the form: a built-in's own, or `own-0` and so on."""
    numbers = count()
    return {
        f"own-{next(numbers)}" if {"code", "rubric"} & entry.keys() else entry["name"]: entry
        for entry in entries
    }


def starter(entries: list[Entry], kind: Kind = "rewards", judge: bool = False) -> Entry:
    taken, stem = {entry["name"] for entry in entries}, "quality" if judge else f"my_{NOUNS[kind]}"
    names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
    name = next(name for name in names if name not in taken)
    if judge:
        return {"name": name, "rubric": ""}
    return {"name": name, "code": STARTER_CODE.replace(STARTER_NAME, name)}


def settings_of(entry: Entry) -> dict[str, Any]:
    """Spaces count in code and in a pattern."""
    optional = {
        field: entry.get(field, "").strip() for field in ("weight", "time_limit", "pass_mark", "url", "model")
    }
    optional["pattern"] = entry.get("pattern", "")
    given = {field: text for field, text in optional.items() if text}
    return {"name": entry["name"].strip(), "code": entry.get("code"), "rubric": entry.get("rubric"), **given}


def hosts_in(entries: list[Entry]) -> dict[str, str]:
    """By a judge's key, who will get the text. Empty until its address can be read."""
    hosts = {}
    for key, entry in by_key(entries).items():
        if "rubric" in entry:
            try:
                judge = {"name": entry["name"].strip(), "url": entry.get("url", ""), "model": "any"}
                [hosts[key]] = what_is_sent([Reward.model_validate(judge)])
            except (InputError, ValidationError):
                hosts[key] = ""
    return hosts


def problems_in(entries: list[Entry], kind: Kind = "rewards") -> dict[str, str]:
    """By key. What is wrong with the list as a whole is under `rewards`."""
    problems, rewards = {}, []
    for key, entry in by_key(entries).items():
        try:
            rewards.append(Reward.model_validate(settings_of(entry)))
            check_rewards([rewards[-1].model_copy(update={"weight": 1})], True, NOUNS[kind])
        except ValidationError as error:
            field, problem = explain(error.errors()[0])
            problems[key] = f"{TITLES[field]}: {problem}"
        except InputError as error:
            problems[key] = str(error)
    if not entries and kind == "rewards":
        return {"rewards": "Tick at least one reward, or write your own."}
    try:
        if not problems:
            check_rewards(rewards, True, NOUNS[kind])
    except InputError as error:
        problems["rewards"] = str(error)
    return problems
