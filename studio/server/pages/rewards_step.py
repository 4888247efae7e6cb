"""The wizard's workbench, for GRPO's rewards and any task's graders: choosing, writing and trying them."""

import json
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Form, Request
from fastapi.responses import Response

from ...errors import InputError, NotFoundError
from ...grading.catalog import BUILT_INS
from ...grading.graders import GradedPrompt
from ...recipe import Recipe
from ...service import credentials, evaluations, records
from ...store import history
from ...store.database import Store
from ...store.tables import Trial
from ...tasks import task_named
from ..dependencies import TheStore
from . import recipe_form, reward_form
from .data_step import fitted
from .datasets import open_table
from .drafts import Draft, TheDraft, editing, refuse
from .proposals import preview_of
from .rendering import Posted, from_htmx, redirect, render
from .reward_form import NOUNS, Entry, Kind

router = APIRouter(prefix="/new")
PROMPTS_OFFERED = 10
TRY_FIELDS = ("position", "text", "other_text")
PRINTED_CHARACTERS = 4000


def _kind(request: Request, draft_id: str) -> Kind:
    return "graders" if f"/{draft_id}/graders" in request.url.path else "rewards"


TheKind = Annotated[Kind, Depends(_kind)]


@router.get("/{draft_id}/rewards")
@router.get("/{draft_id}/graders")
def rewards_step(request: Request, store: TheStore, draft: TheDraft, kind: TheKind = "rewards") -> Response:
    draft = fitted(store, draft)
    dataset = draft.dataset(store)
    if dataset is None or dataset.table is None or kind not in (*draft.steps, "graders"):
        return redirect(request, draft.address("data"))
    examples = preview_of(open_table(store, dataset), draft.values, PROMPTS_OFFERED).examples
    prompts = [GradedPrompt.of_example(example.row, example.data, {}) for example in examples]
    # The draft keeps one trial, which may be of the other kind.
    is_of_graders = (draft.tried_on or "").startswith("graders")
    trial = latest_trial(store, draft) if is_of_graders == (kind == "graders") else None
    context = _rewards_context(store, draft, kind)
    context["problems"] |= {key: text for key, text in draft.refused.items() if key.startswith("own-")}
    context["can_sample"] = task_named(draft.values.get("task")).has_prompts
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


def _rewards_context(store: Store, draft: Draft, kind: Kind) -> dict[str, Any]:
    entries = reward_form.entries_in(draft.values, kind)
    chosen, hosts = reward_form.by_key(entries), reward_form.hosts_in(entries)
    return {
        "kind": kind,
        "noun": NOUNS[kind],
        "hosts": hosts,
        "has_key": [
            key for key in hosts if hosts[key] and credentials.has_endpoint_key(store, chosen[key]["url"])
        ],
        "draft": draft,
        "built_ins": BUILT_INS,
        "chosen": chosen,
        "problems": reward_form.problems_in(entries, kind),
        "outdated": is_outdated(draft, kind),
    }


def _save_rewards(
    store: Store, draft: Draft, posted: dict[str, str], entries: list[Entry], kind: Kind
) -> Draft:
    with editing(store, draft) as draft:
        draft.enter({kind: json.dumps(entries)})
        draft.tried = {name: posted.get(name, "") for name in TRY_FIELDS}
    return draft


def _save_keys(store: Store, posted: dict[str, str]) -> dict[str, str]:
    """The problems with them. Not while typing, when the address may still be another's."""
    problems = {}
    for field, secret in posted.items():
        if (key := field.removesuffix("-key")) != field and secret.strip():
            try:
                credentials.save_endpoint_key(store, posted.get(f"{key}-url", ""), secret)
            except InputError as error:
                problems[key] = f"The key was not saved. {error}"
    return problems


@router.post("/{draft_id}/rewards")
@router.post("/{draft_id}/graders")
def change_rewards(
    request: Request, store: TheStore, draft: TheDraft, posted: Posted, kind: TheKind = "rewards"
) -> Response:
    draft = _save_rewards(store, draft, posted, reward_form.from_post(posted), kind)
    context = _rewards_context(store, draft, kind)
    if from_htmx(request):
        return render(request, "wizard/_rewards_feedback.html", **context)
    if problems := context["problems"] | _save_keys(store, posted):
        refuse(store, draft, problems)
        return redirect(request, draft.address(kind))
    return redirect(request, draft.address("settings"))


@router.post("/{draft_id}/rewards/own")
@router.post("/{draft_id}/graders/own")
def add_or_remove(
    request: Request,
    store: TheStore,
    draft: TheDraft,
    posted: Posted,
    remove: str = "",
    judge: bool = False,
    kind: TheKind = "rewards",
) -> Response:
    entries = reward_form.from_post(posted)
    _save_keys(store, posted)
    if remove:
        entries = [entry for key, entry in reward_form.by_key(entries).items() if key != remove]
    else:
        entries.append(reward_form.starter(entries, kind, judge))
    context = _rewards_context(store, _save_rewards(store, draft, posted, entries, kind), kind)
    return render(request, "wizard/_own_changed.html", added=not remove, **context)


@router.post("/{draft_id}/rewards/try")
@router.post("/{draft_id}/graders/try")
def try_rewards(
    request: Request,
    store: TheStore,
    draft: TheDraft,
    posted: Posted,
    position: Annotated[int, Form(ge=0, lt=PROMPTS_OFFERED)] = 0,
    sample: bool = False,
    kind: TheKind = "rewards",
) -> Response:
    entries = reward_form.from_post(posted)
    draft = _save_rewards(store, draft, posted, entries, kind)
    texts = [] if sample else [text for name in TRY_FIELDS[1:] if (text := posted.get(name, "")).strip()]
    try:
        if problems := reward_form.problems_in(entries, kind) | _save_keys(store, posted):
            raise InputError("\n".join(problems.values()))
        if not entries:
            raise InputError("Tick a grader, write your own or add a judge. Then try it.")
        if not (texts or sample):
            raise InputError("Type an answer to score, or let the model write some.")
        tried_on = _what_is_tried(draft, kind)
        trial = evaluations.start_trial(store, _recipe_to_try(draft, kind), texts, position)
    except InputError as error:
        return _show_trial(request, store, draft, kind, None, str(error))
    with editing(store, draft) as draft:
        earlier, draft.trial, draft.tried_on = draft.trial, trial.id, tried_on
    # Nothing would show it any more, and it may be holding the device.
    with suppress(NotFoundError):
        records.stop(store, Trial, earlier or "")
    return _show_trial(request, store, draft, kind, trial)


def _recipe_to_try(draft: Draft, kind: Kind) -> Recipe:
    """A trial is of a recipe's rewards if it has any, and else of its graders."""
    if kind == "graders" and task_named(draft.values.get("task")).writes_answers:
        entries = reward_form.entries_in(draft.values, kind)
        return recipe_form.to_recipe(draft.values | {"rewards": json.dumps(entries), "graders": ""})
    return recipe_form.to_recipe(draft.values | ({"graders": ""} if kind == "rewards" else {}))


@router.get("/{draft_id}/rewards/trials/{id}")
@router.get("/{draft_id}/graders/trials/{id}")
def show_trial(
    request: Request, store: TheStore, draft: TheDraft, id: str, kind: TheKind = "rewards"
) -> Response:
    return _show_trial(request, store, draft, kind, records.get(store, Trial, id))


@router.post("/{draft_id}/rewards/trials/{id}/stop")
@router.post("/{draft_id}/graders/trials/{id}/stop")
def stop_trial(
    request: Request, store: TheStore, draft: TheDraft, id: str, kind: TheKind = "rewards"
) -> Response:
    return _show_trial(request, store, draft, kind, records.stop(store, Trial, id))


def _show_trial(
    request: Request, store: Store, draft: Draft, kind: Kind, trial: Trial | None, refusal: str | None = None
) -> Response:
    return render(
        request,
        "wizard/_trial.html",
        draft=draft,
        trial=trial,
        refusal=refusal,
        kind=kind,
        printed=_printed(store, trial),
        outdated=is_outdated(draft, kind),
    )


def _printed(store: Store, trial: Trial | None) -> str:
    """By the user's functions. A try that crashed has no report, but its log has that too."""
    if trial is None or all(reward.code is None for reward in trial.recipe.rewards or trial.recipe.graders):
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


def is_outdated(draft: Draft, kind: Kind = "rewards") -> bool:
    """Whether the latest trial was of other rewards or other prompts than the draft has now."""
    return draft.tried_on != _what_is_tried(draft, kind)


def _what_is_tried(draft: Draft, kind: Kind) -> str:
    rewards = [reward_form.settings_of(entry) for entry in reward_form.entries_in(draft.values, kind)]
    return "graders" * (kind == "graders") + json.dumps(
        [rewards, *(draft.values.get(name, "") for name in ("dataset", *recipe_form.TEMPLATES))]
    )
