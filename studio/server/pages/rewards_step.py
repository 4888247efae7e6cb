"""The wizard's Rewards step, for GRPO: choosing and writing rewards, and trying them before training."""

import json
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request
from fastapi.responses import Response

from ...errors import InputError, NotFoundError
from ...jobs import trials
from ...rewards.catalog import BUILT_INS
from ...store.database import Store
from ...store.tables import Trial
from ..dependencies import TheStore
from . import recipe_form, reward_form
from .data_step import preview_of
from .datasets import open_table
from .drafts import Draft, TheDraft, editing
from .rendering import Posted, from_htmx, redirect, render

router = APIRouter(prefix="/new/{draft_id}/rewards")

PROMPTS_OFFERED = 10
TRY_FIELDS = ("position", "text", "other_text")


@router.get("")
def rewards_step(request: Request, store: TheStore, draft: TheDraft) -> Response:
    return _show(request, store, draft, submitted=False)


def _show(request: Request, store: Store, draft: Draft, submitted: bool) -> Response:
    dataset = draft.dataset(store)
    if dataset is None or dataset.table is None or "rewards" not in draft.steps:
        return redirect(request, draft.address("data"))
    prompts = preview_of(open_table(store, dataset), draft.values, PROMPTS_OFFERED).examples
    trial = None
    with suppress(NotFoundError):
        trial = trials.get_trial(store, draft.trial or "")
    context = _context(draft)
    # Nothing is wrong yet with a form that has not been touched.
    if not submitted and not context["chosen"]:
        context["problems"] = {}
    return render(request, "wizard/rewards.html", prompts=prompts, trial=trial, **context)


def _context(draft: Draft) -> dict[str, Any]:
    entries = reward_form.entries_in(draft.values)
    return {
        "draft": draft,
        "built_ins": BUILT_INS,
        "chosen": reward_form.by_key(entries),
        "problems": reward_form.problems_in(entries),
    }


def _save(store: Store, draft: Draft, posted: dict[str, str], entries: list[reward_form.Entry]) -> Draft:
    with editing(store, draft) as draft:
        draft.values["rewards"] = json.dumps(entries)
        draft.tried = {name: posted.get(name, "") for name in TRY_FIELDS}
    return draft


@router.post("")
def change_rewards(request: Request, store: TheStore, draft: TheDraft, posted: Posted) -> Response:
    context = _context(draft := _save(store, draft, posted, reward_form.from_post(posted)))
    if from_htmx(request):
        return render(request, "wizard/_rewards_feedback.html", **context)
    if context["problems"]:
        return _show(request, store, draft, submitted=True)
    return redirect(request, draft.address("settings"))


@router.post("/own")
def add_or_remove(
    request: Request, store: TheStore, draft: TheDraft, posted: Posted, remove: str = ""
) -> Response:
    entries = reward_form.from_post(posted)
    if remove:
        entries = [entry for key, entry in reward_form.by_key(entries).items() if key != remove]
    else:
        entries.append(reward_form.starter(entries))
    context = _context(_save(store, draft, posted, entries))
    return render(request, "wizard/_own_changed.html", added=not remove, **context)


@router.post("/try")
def try_rewards(
    request: Request,
    store: TheStore,
    draft: TheDraft,
    posted: Posted,
    position: Annotated[int, Form(ge=0, lt=PROMPTS_OFFERED)] = 0,
    sample: bool = False,
) -> Response:
    entries = reward_form.from_post(posted)
    draft = _save(store, draft, posted, entries)
    texts = [] if sample else [text for name in TRY_FIELDS[1:] if (text := posted.get(name, "")).strip()]
    try:
        if problems := reward_form.problems_in(entries):
            raise InputError("\n".join(problems.values()))
        if not (texts or sample):
            raise InputError("Type an answer to score, or let the model write some.")
        trial = trials.start_trial(store, recipe_form.to_recipe(draft.values), texts, position)
    except InputError as error:
        return _show_trial(request, draft, None, str(error))
    with editing(store, draft) as draft:
        earlier, draft.trial = draft.trial, trial.id
    # Nothing would show it any more, and it may be holding the device.
    with suppress(NotFoundError):
        trials.stop_trial(store, earlier or "")
    return _show_trial(request, draft, trial)


@router.get("/trials/{id}")
def show_trial(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    return _show_trial(request, draft, trials.get_trial(store, id))


@router.post("/trials/{id}/stop")
def stop_trial(request: Request, store: TheStore, draft: TheDraft, id: str) -> Response:
    return _show_trial(request, draft, trials.stop_trial(store, id))


def _show_trial(request: Request, draft: Draft, trial: Trial | None, refusal: str | None = None) -> Response:
    return render(request, "wizard/_trial.html", draft=draft, trial=trial, refusal=refusal)
