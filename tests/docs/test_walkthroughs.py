"""The walk-throughs can be followed: their files are read as they say, and their controls exist."""

import re
from functools import cache
from itertools import pairwise

import pytest
from manual import ROOT, tokens

from tuneloft.data.examples.mapper import Example
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import read_file
from tuneloft.data.samples import SAMPLES
from tuneloft.grading.catalog import BUILT_INS, check_recipe
from tuneloft.protocol.verdict import MEASURES
from tuneloft.recipe import parse_recipe
from tuneloft.recipe.yaml_files import read_yaml
from tuneloft.server.pages.goals import GOALS
from tuneloft.server.pages.recipe_form import LABELS, form_fields
from tuneloft.tasks import TASKS

PAGE = ROOT / "docs/walkthroughs.md"
GUIDES = "walkthroughs mending verdict answers comparing suspects preferences rewards generating versions"
# By goal, how many examples its file holds, and what the last one asks and answers.
READ_AS = {
    "Sort into labels": (2, "I was charged twice.", "Billing"),
    "Answer like my examples": (2, "Do you ship abroad?", "Of course! To all of Europe."),
    "Call tools": (2, "How warm is Lima today?", [{"name": "weather", "arguments": {"city": "Lima"}}]),
    "Learn from documents": (1, "# Descaling the kettle", "Fill the kettle with equal parts of water"),
    "Reason with rewards": (2, "A pen costs 4. What do 6 cost?", "24"),
}


def blocks_by_goal():
    found = {}
    for token, following in pairwise(tokens(PAGE)):
        if token.type == "heading_open" and token.tag == "h2":
            blocks = found[following.content] = []
        elif following.type == "fence":
            blocks.append(following.content)
    return found


def asked_and_answered(example):
    if "text" in example:
        heading, _, body = example["text"].partition("\n\n")
        return heading, body.partition(" and ")[0]
    *_, last = messages = example["messages"]
    if "answer" in example:
        return last["content"], example["answer"]
    calls = [call["function"] for call in last.get("tool_calls", ())]
    return messages[-2]["content"], calls or last["content"]


def test_every_goal_has_a_walkthrough():
    found = blocks_by_goal()

    assert list(found) == [goal.title for goal in GOALS]
    assert [goal for goal, blocks in found.items() if blocks] == list(READ_AS)


@pytest.mark.parametrize("goal", READ_AS)
def test_a_walkthroughs_recipe_reads_its_file(goal, tmp_path):
    rows, settings = blocks_by_goal()[goal]
    recipe = parse_recipe(read_yaml(settings))
    check_recipe(recipe)
    (tmp_path / recipe.dataset).write_text(rows, encoding="utf-8")

    notes = []
    examples = list(read_file(tmp_path / recipe.dataset, Mapping.from_recipe(recipe), notes.append))

    assert notes == [] and all(isinstance(example, Example) for example in examples)
    assert (len(examples), *asked_and_answered(examples[-1].data)) == READ_AS[goal]


@cache
def labels_by_source():
    """Every whole text between tags, quotes or expressions, and the titles that templates are handed."""
    files = [*ROOT.glob("web/templates/**/*.html"), *ROOT.glob("web/static/*.js")]
    titled = [*GOALS, *SAMPLES, *BUILT_INS.values(), *MEASURES.values(), *form_fields().values()]
    titled += [metric for task in TASKS.values() for metric in task.metrics]
    sources = [re.split(r'[<>{}"]', file.read_text(encoding="utf-8")) for file in files]
    sources += [[one.title] for one in titled] + [[label] for label in LABELS.values()]
    return [{piece.strip() for piece in pieces} for pieces in sources]


def is_on_a_page(name):
    # A template fills in numbers, and may choose the last word, as in "Score all".
    name = re.sub(r"^\d+ | (\d+|N)$", "", name)
    start, _, last = name.rpartition(" ")
    return any(name in labels or {start, last.lower()} <= labels for labels in labels_by_source())


def controls_named(page):
    """What is in bold, unless it is a sentence."""
    children = (child for token in tokens(page) for child in token.children or ())
    bold = (text.content for start, text in pairwise(children) if start.type == "strong_open")
    return [name for name in bold if not name.endswith(".")]


def test_a_renamed_control_would_be_noticed():
    assert "Start training" in controls_named(PAGE)
    assert is_on_a_page("Start training")
    assert not is_on_a_page("Start the training")


@pytest.mark.parametrize("name", GUIDES.split())
def test_the_controls_that_a_guide_names_exist(name):
    assert [one for one in controls_named(ROOT / f"docs/{name}.md") if not is_on_a_page(one)] == []
