"""What people fine-tune for. Each goal shows the data that it takes, and what there is to try it with."""

import re
from dataclasses import dataclass

from ...data.samples import SAMPLES, Sample, find_sample
from ...hardware.device import Device
from ...models.search import QUICK_ON_A_CPU, roughly_fits
from ...recipe.presets import PRESETS, Preset


@dataclass(frozen=True)
class Goal:
    key: str
    title: str
    icon: str
    about: str
    # The name of a file that would do, and how it begins.
    file: str
    lines: str


GOALS = (
    Goal(
        "labels",
        "Sort into labels",
        "tags",
        "Give each text with its label. The result is scored by accuracy, with a table of what it confuses.",
        "tickets.csv",
        "text,label\nWhere is my parcel?,Shipping\nI was charged twice.,Billing",
    ),
    Goal(
        "json",
        "Extract JSON",
        "braces",
        "Give each text with the JSON to pull out of it. The result is scored field by field.",
        "bookings.jsonl",
        '{"prompt": "Two of us on Friday. Ada",\n "response": {"name": "Ada", "day": "Friday", "guests": 2}}',
    ),
    Goal(
        "examples",
        "Answer like my examples",
        "message-square-quote",
        "Give questions with their answers, or whole conversations. The model learns their tone and form.",
        "chats.jsonl",
        '{"messages": [\n  {"role": "user", "content": "Can I return a gift?"},\n'
        '  {"role": "assistant", "content": "Yes, within 30 days."}]}',
    ),
    Goal(
        "tools",
        "Call tools",
        "wrench",
        "Give requests with the tools on offer and the calls to make. Choose a model that is marked Tools.",
        "calls.jsonl",
        '{"query": "Is it raining in Oslo?",\n'
        ' "tools": [{"name": "weather", "parameters": {"city": {"type": "string"}}}],\n'
        ' "answers": [{"name": "weather", "arguments": {"city": "Oslo"}}]}',
    ),
    Goal(
        "documents",
        "Learn from documents",
        "book-open",
        "Drop PDF, Word, HTML or Markdown files. A teacher model can turn them into questions and answers.",
        "manuals/",
        "kettle.pdf\nwarranty.docx\nreturns.md",
    ),
    Goal(
        "images",
        "Read images",
        "image",
        "Zip your pictures: in a folder for each label, or beside a CSV of image, question and answer.",
        "photos/",
        "ripe/001.jpg\nripe/002.jpg\nunripe/001.jpg",
    ),
    Goal(
        "rewards",
        "Reason with rewards",
        "trophy",
        "Give prompts and a way to score answers, then choose the task GRPO. The model learns from its best.",
        "sums.csv",
        "question,answer\nWhat is 17 times 3?,51\nA pen costs 4. What do 6 cost?,24",
    ),
)
_GOAL_OF_SAMPLE = {"support-tickets": "labels", "table-bookings": "json", "parts": "images"}
_SIZE_IN_A_NAME = re.compile(r"-(\d+(?:\.\d+)?)([bm])\b", re.IGNORECASE)


@dataclass(frozen=True)
class GoalExample:
    """A sample brings data. A preset is a whole recipe."""

    goal: str
    source: Sample | Preset
    # Why this machine cannot run it.
    obstacle: str | None

    @property
    def is_preset(self) -> bool:
        return isinstance(self.source, Preset)


def examples_for(device: Device) -> list[GoalExample]:
    on_cpu = "Needs a GPU" if device.kind == "cpu" else None
    found = [GoalExample(_goal_of(sample), sample, on_cpu if sample.rewards else None) for sample in SAMPLES]
    for preset in PRESETS.values():
        sample = find_sample(preset.recipe.dataset)
        if sample is None or sample.title != preset.title:
            goal = "rewards" if preset.recipe.rewards else _goal_of(sample)
            found.append(GoalExample(goal, preset, _obstacle_to(preset, device)))
    return found


def _goal_of(sample: Sample | None) -> str:
    return (
        "rewards"
        if sample and sample.rewards
        else _GOAL_OF_SAMPLE.get(sample.name if sample else "", "examples")
    )


def _obstacle_to(preset: Preset, device: Device) -> str | None:
    recipe = preset.recipe
    if recipe.cluster:
        return "Needs a cluster"
    if not (size := _SIZE_IN_A_NAME.search(recipe.model)):
        return None
    parameters = float(size[1]) * (1e9 if size[2] in "bB" else 1e6)
    if device.kind == "cpu" and parameters > QUICK_ON_A_CPU:
        return "Needs a GPU"
    method = "qlora" if recipe.method == "auto" else recipe.method
    return None if roughly_fits(parameters, method, device) else "Needs more memory"
