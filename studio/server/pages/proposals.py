"""What the studio fills in for a dataset, and takes out for the next. It never touches what was typed."""

import json
from collections.abc import Mapping

from ...data.examples import mapping, previews
from ...data.images.marks import images_of
from ...data.samples import Sample
from ...data.table import TableFolder
from ...errors import InputError
from ...tasks import REWARDED_TASK, task_named
from . import reward_form
from .drafts import Draft
from .recipe_form import ADVANCED, MAPPING, TASK_FIELDS, as_text, form_fields, to_form

EXAMPLES_SHOWN = 3
COLUMN_TEMPLATES = ("prompt", "answer")
# Of an example's settings, those that were chosen for its data. Its model and machine suit any.
FOR_THE_DATA = (
    *(*MAPPING, "rewards", *TASK_FIELDS, *ADVANCED["Tokens"], *ADVANCED["Verdict"]),
    *("name", "max_length", "learning_rate", "epochs", "max_steps", "batch_size"),
)


def preview_of(
    table: TableFolder, values: dict[str, str], shown: int = EXAMPLES_SHOWN
) -> previews.ExamplePreview:
    if values.get("task") and values["task"] not in form_fields()["task"].options:
        raise InputError("There is no such task. Choose one from the list.")
    settings = {name: values.get(name) for name in MAPPING}
    if values.get("train_on") in form_fields()["train_on"].options:
        settings["train_on"] = values["train_on"]
    chosen = mapping.Mapping.model_validate(settings)
    return previews.preview(table, chosen, shown)


def shows_images(table: TableFolder, values: dict[str, str]) -> bool:
    """By its first examples."""
    examples = preview_of(table, values, previews.PREVIEW_ROWS).examples if table.table.images else []
    return any(images_of(example.data.get("messages", ())) for example in examples)


def adopt_example(draft: Draft) -> None:
    """For a draft that an example has just filled."""
    draft.proposed = {name: text for name in FOR_THE_DATA if (text := draft.values.get(name))}


def fit_to(draft: Draft, dataset_id: str, table: TableFolder, sample: Sample | None) -> None:
    """Exchange the proposals for the earlier data with those for this."""
    before, earlier = dict(draft.values), draft.proposed
    kept = _typed(draft)
    proposed = _proposal(table, kept, earlier, sample)
    draft.values, draft.proposed, draft.mapped = kept | proposed, proposed, dataset_id
    # A guess at the columns is not worth a notice: the new one is in plain view.
    draft.dropped = {
        name: before[name]
        for name in earlier
        if name not in COLUMN_TEMPLATES
        and _meaning(before, name) not in ([], "", _meaning(draft.values, name))
    }


def guess(table: TableFolder) -> dict[str, str]:
    """The task and the templates for a table about which nothing was typed."""
    unaided = preview_of(table, {})
    # The form shows a task's own settings only if it is named.
    task = task_named(unaided.task)
    proposal = unaided.proposal or mapping.Mapping(task=task.name if task.settings else None)
    return {name: as_text(getattr(proposal, name)) for name in (*COLUMN_TEMPLATES, "task")}


def _typed(draft: Draft) -> dict[str, str]:
    """The draft's values without the proposals that the user has left as they were."""
    values = {name: "" if text == draft.proposed.get(name) else text for name, text in draft.values.items()}
    if "rewards" in draft.proposed:
        offered = _meaning(draft.proposed, "rewards")
        own = [
            one for one in reward_form.entries_in(draft.values) if reward_form.settings_of(one) not in offered
        ]
        values["rewards"] = json.dumps(own)
        if own:  # Whoever chose a reward has chosen the task that uses it.
            values["task"] = draft.values.get("task", "")
    return values


def _meaning(values: Mapping[str, str], name: str) -> str | list[dict[str, object]]:
    """The form spells the same rewards in several ways."""
    if name == "rewards":
        return [reward_form.settings_of(entry) for entry in reward_form.entries_in(values)]
    return values.get(name, "")


def _proposal(
    table: TableFolder, typed: dict[str, str], earlier: Mapping[str, str], sample: Sample | None
) -> dict[str, str]:
    def gaps(values: Mapping[str, str]) -> dict[str, str]:
        return {name: text for name, text in values.items() if text and not _meaning(typed, name)}

    if sample and sample.rewards:
        return gaps(to_form({"task": REWARDED_TASK, "rewards": sample.rewards}))
    guessed = gaps(guess(table))
    if not any(typed.get(name) for name in (*COLUMN_TEMPLATES, "task")):
        return guessed
    # One template was written to go with the other, which a corrected copy of the file still fits.
    wrote_one = any(typed.get(name) for name in COLUMN_TEMPLATES)
    companions = gaps({name: earlier.get(name, "") for name in (*COLUMN_TEMPLATES, "task") if wrote_one})
    if task_named(companions.get("task")).writes_answers:
        del companions["task"]
    fitting = (one for one in (companions, {}, guessed) if not preview_of(table, typed | one).error)
    return next(fitting, guessed)
