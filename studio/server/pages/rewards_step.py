"""The wizard's Rewards step, for GRPO: choosing and writing rewards, and trying them."""

import json
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request
from fastapi.responses import Response

from ...errors import InputError, NotFoundError
from ...grading.catalog import BUILT_INS
from ...service import evaluations, records
from ...store import history
from ...store.database import Store
from ...store.tables import Trial
from ..dependencies import TheStore
from . import recipe_form, reward_form
from .data_step import fitted
from .datasets import open_table
from .drafts import Draft, TheDraft, editing, refuse
from .proposals import preview_of
from .rendering import Posted, from_htmx, redirect, render

router = APIRouter(prefix="/new")
PROMPTS_OFFERED = 10
TRY_FIELDS = ("position", "text", "other_text")
PRINTED_CHARACTERS = 4000


@router.get("/{draft_id}/rewards")
def rewards_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    draft = fitted(store, draft)
    dataset = draft.dataset(store)
    if dataset is None or dataset.table is None or "rewards" not in draft.steps:
        return redirect(request, draft.address("data"))
    prompts = preview_of(open_table(store, dataset), draft.values, PROMPTS_OFFERED).examples
    trial = latest_trial(store, draft)
    context = _rewards_context(draft)
    # Nothing is wrong yet with a form that has not been touched.
    if not draft.refused and not context["chosen"]:
        context["problems"] = {}
    return render(
        request,
        "wizard/rewards.html",
        prompts=prompts,
        trial=trial,
        printed=_printed(store, trial),
        **context,
    )


def _rewards_context(draft: Draft) -> dict[str, Any]:
    entries = reward_form.entries_in(draft.values)
    return {
        "draft": draft,
        "built_ins": BUILT_INS,
        "chosen": reward_form.by_key(entries),
        "problems": reward_form.problems_in(entries),
        "outdated": is_outdated(draft),
    }


def _save_rewards(
    store: Store, draft: Draft, posted: dict[str, str], entries: list[reward_form.Entry]
) -> Draft:
    with editing(store, draft) as draft:
        draft.enter({"rewards": json.dumps(entries)})
        draft.tried = {name: posted.get(name, "") for name in TRY_FIELDS}
    return draft


@router.post("/{draft_id}/rewards")
def change_rewards(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    context = _rewards_context(draft := _save_rewards(store, draft, posted, reward_form.from_post(posted)))
    if from_htmx(request):
        return render(request, "wizard/_rewards_feedback.html", **context)
    if context["problems"]:
        refuse(store, draft, context["problems"])
        return redirect(request, draft.address("rewards"))
    return redirect(request, draft.address("settings"))


@router.post("/{draft_id}/rewards/own")
def add_or_remove(
    request: Request, store: TheStore, draft: TheDraft, posted: Posted, remove: str = ""
) -> Response:
    entries = reward_form.from_post(posted)
    if remove:
        entries = [entry for key, entry in reward_form.by_key(entries).items() if key != remove]
    else:
        entries.append(reward_form.starter(entries))
    context = _rewards_context(_save_rewards(store, draft, posted, entries))
    return render(request, "wizard/_own_changed.html", added=not remove, **context)


@router.post("/{draft_id}/rewards/try")
def try_rewards(
    request: Request,
    store: TheStore,
    draft: TheDraft,
    posted: Posted,
    position: Annotated[int, Form(ge=0, lt=PROMPTS_OFFERED)] = 0,
    sample: bool = False,
) -> Response:
    entries = reward_form.from_post(posted)
    draft = _save_rewards(store, draft, posted, entries)
    texts = [] if sample else [text for name in TRY_FIELDS[1:] if (text := posted.get(name, "")).strip()]
    try:
        if problems := reward_form.problems_in(entries):
            raise InputError("\n".join(problems.values()))
        if not (texts or sample):
            raise InputError("Type an answer to score, or let the model write some.")
        tried_on = _what_is_tried(draft)
        trial = evaluations.start_trial(store, recipe_form.to_recipe(draft.values), texts, position)
    except InputError as error:
        return _show_trial(request, store, draft, None, str(error))
    with editing(store, draft) as draft:
        earlier, draft.trial, draft.tried_on = draft.trial, trial.id, tried_on
    # Nothing would show it any more, and it may be holding the device.
    with suppress(NotFoundError):
        records.stop(store, Trial, earlier or "")
    return _show_trial(request, store, draft, trial)


@router.get("/{draft_id}/rewards/trials/{id}")
def show_trial(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    return _show_trial(request, store, draft, records.get(store, Trial, id))


@router.post("/{draft_id}/rewards/trials/{id}/stop")
def stop_trial(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    return _show_trial(request, store, draft, records.stop(store, Trial, id))


def _show_trial(
    request: Request, store: Store, draft: Draft, trial: Trial | None, refusal: str | None = None
) -> Response:
    return render(
        request,
        "wizard/_trial.html",
        draft=draft,
        trial=trial,
        refusal=refusal,
        printed=_printed(store, trial),
        outdated=is_outdated(draft),
    )


def _printed(store: Store, trial: Trial | None) -> str:
    """By the user's functions. A try that crashed has no report, but its log has that too."""
    if trial is None or all(reward.code is None for reward in trial.recipe.rewards):
        return ""
    if trial.report:
        return trial.report.printed.strip()
    with store.read() as session:
        log = "".join(piece["text"] for piece in history.events_of(session, trial, "log"))
    return log.strip() if len(log) <= PRINTED_CHARACTERS else "…" + log[-PRINTED_CHARACTERS:]


def latest_trial(store: Store, draft: Draft) -> Trial | None:
    with suppress(NotFoundError):
        return records.get(store, Trial, draft.trial or "")
    return None


def is_outdated(draft: Draft) -> bool:
    """Whether the latest trial was of other rewards or other prompts than the draft has now."""
    return draft.tried_on != _what_is_tried(draft)


def _what_is_tried(draft: Draft) -> str:
    rewards = [reward_form.settings_of(entry) for entry in reward_form.entries_in(draft.values)]
    return json.dumps(
        [rewards, *(draft.values.get(name, "") for name in ("dataset", *recipe_form.TEMPLATES))]
    )
